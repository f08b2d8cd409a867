"""What all the tools have in common: help, mistakes in the flags, and a reader that has gone."""

import re

import pytest

from harness import run, zurau
from harness.process import zurau_unread


@pytest.mark.parametrize(
    ("command", "saying"),
    [
        ("topic --list", "did you mean 'topics'?"),
        ("topics --zookeeper z --lst", "did you mean '--list'?"),
        ("topics --zookeeper z", "needs --create or --list or --describe"),
        ("topics --list", "needs --bootstrap-server <HOST:PORT> or --zookeeper"),
        ("topics --zookeeper z --create", "needs --topic"),
        ("topics --zookeeper z --list --describe", "'--list' cannot be used with '--describe'"),
        ("topics --zookeeper z --list --output jsn", "did you mean 'json'?"),
        ("topics --zookeeper z --alter --topic t --partitions 0", "'0' for '--partitions"),
        ("log-dirs --describe --bootstrap-server localhost", "HOST:PORT"),
    ],
)
def test_a_mistake_in_the_flags_is_one_sentence(command, saying):
    done = zurau(*command.split(), check=False)
    [sentence] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert saying in sentence and sentence.endswith(" --help`")


def test_each_tool_has_examples_and_is_completed():
    commands = zurau("--help").stdout.split("Commands:")[1]
    tools = set(re.findall(r"^  ([a-z][a-z-]+) ", commands, re.MULTILINE)) - {"help"}
    assert {"topics", "status", "console-consumer"} <= tools
    for tool in tools:
        assert f"zurau {tool}" in zurau(tool, "--help").stdout.partition("Example")[2], tool

    press_tab = "COMP_WORDS=(zurau topics --descr) COMP_CWORD=2; _zurau zurau --descr topics"
    script = f'{zurau("completions", "bash").stdout}\n{press_tab}; echo "${{COMPREPLY[@]}}"'
    assert run("bash", stdin=script).stdout == "--describe\n"


def test_a_flag_may_have_one_dash_as_in_kafkas_tools(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic()
    found = zurau("get-offsets", "-broker-list", cluster.bootstrap, f"-topic={topic}", "-time", -2)
    assert found.stdout == f"{topic}:0:0\n"


def test_a_change_is_finished_although_nobody_reads_the_output(new_cluster):
    cluster = new_cluster(size=1)
    topic = cluster.create_topic()
    # Each of the two changes is announced by a warning.
    changes = ["--alter", "--topic", topic, "--partitions", 2, "--config", "flush.ms=1"]
    zurau_unread("topics", "--zookeeper", cluster.zookeeper_connect, *changes)
    assert cluster.assignment(topic) == [[1], [1]]
    assert cluster.znode(f"/config/topics/{topic}")["config"] == {"flush.ms": "1"}
