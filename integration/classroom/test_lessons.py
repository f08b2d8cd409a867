"""`zurau lesson`: every claim is observed on a real cluster, or the lesson fails."""

import os
import pty
import re
import subprocess

import pytest

from harness import PATIENCE, ZURAU, wait_until, zurau
from harness.classroom import LESSONS, recorded
from harness.lessons import PASSED, give, left_behind, needs_ensemble, processes_in
from harness.process import ROOT

EXAMPLE = re.search(r"```toml\n(.*?)```", (ROOT / "docs/lesson-files.md").read_text(), re.S)[1]


@pytest.fixture
def lesson(tmp_path, zookeeper):
    def give_here(*arguments, stdin="", zookeeper=zookeeper):
        return give(tmp_path, zookeeper, *arguments, stdin=stdin)

    yield give_here
    assert not left_behind(tmp_path)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_text(text)
        return tmp_path / "mine.toml"

    return write


def line_of(text, words):
    return text[: text.index(words)].count("\n") + 1


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_observes_what_it_claims(lesson, zookeeper, name):
    given = lesson(name, "--auto", zookeeper=None if needs_ensemble(name) else zookeeper)
    assert given.returncode == 0, given.stdout + given.stderr
    assert given.stdout.count("✓") >= given.stdout.count("\nStep ") >= 3
    assert re.search(r"\nRecap\n(  - .+\n){2,}\nFor discussion\n(  - .+\n){2,}", given.stdout)
    assert given.stdout.endswith(PASSED["en"])


def test_a_lesson_fails_when_its_claim_does_not_hold(lesson):
    unclean = "unclean.leader.election.enable=true"
    given = lesson("unclean-election", "--auto", "--override", unclean)
    assert given.returncode == 1
    assert "✗ Leader: " in given.stdout
    assert "not what the lesson claims" in given.stderr
    assert "only a member of the ISR may lead" not in given.stdout


def test_the_example_of_the_reference_runs_on_its_own_zookeeper(lesson, file):
    given = lesson("--file", file(EXAMPLE), "--lang", "zh", stdin="2\n", zookeeper=None)
    assert given.returncode == 0, given.stdout + given.stderr
    assert "✓ It holds [1, 2, 3].\n\n  答对了，是 2。The controller picks" in given.stdout


def test_a_false_claim_fails_again_when_it_is_retried_and_is_recorded(lesson, file, tmp_path):
    text = EXAMPLE.replace('leader = "b"', 'leader = "c"')
    given = lesson("--file", file(text), "--record", tmp_path / "run.html", stdin="1\nr\n")
    assert given.returncode == 1
    assert given.stdout.count("✗ After ") == 2
    assert "orders2-0 holds" in given.stdout, "the second attempt has a topic of its own"
    line = line_of(text, '[[step.action]]\ndo = "partition"')
    claim = rf"This is not what the lesson claims in line {line}: leader = (\d), but it is (?!\1)\d"
    assert re.fullmatch(claim, given.stderr.strip())
    assert "The controller picks" not in given.stdout
    assert "not what the lesson claims" in recorded((tmp_path / "run.html").read_text())


def test_waiting_for_what_never_comes_fails(lesson, file):
    text = EXAMPLE.replace('{ not = "a" } }', '"none" }\nwithin_ms = 300')
    given = lesson("--file", file(text), "--auto")
    assert (given.returncode, "leader = –, but it is " in given.stderr) == (1, True)


def test_a_mistake_is_told_with_its_line_before_anything_starts(lesson, file):
    text = EXAMPLE.replace("{values}.", "{value}.")
    path = file(text)
    expected = f"{path}, line {line_of(text, '{value}.')}: {{value}} is not known here: "
    for refused in [lesson("--file", path), zurau("demo", "--lesson", path, check=False)]:
        assert (refused.returncode, refused.stdout) == (1, "")
        assert refused.stderr == expected + "did you mean values?\n"


def test_a_file_that_cannot_be_used_is_named(lesson, file, tmp_path):
    for arguments, cause in [
        (["--file", tmp_path / "missing.toml"], "Cannot read .*missing.toml: No such file"),
        (["--file", file("# more\n" * 40_000)], "mine.toml is over 256 KiB"),
        (["isr", "--record", tmp_path / "no/run.html"], "Cannot write .*run.html: No such file"),
    ]:
        refused = lesson(*arguments)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert re.search(cause, refused.stderr)


def test_a_printed_lesson_is_a_file_to_start_from(file):
    for name in LESSONS:
        printed = zurau("lesson", "--print", name).stdout
        assert printed == (ROOT / f"src/tools/console/words/lessons/{name}.toml").read_text()
    zurau("lesson", "--file", file(printed), "--check")


@pytest.mark.parametrize("ending", ["ctrl-c", "ctrl-c while starting", "closed terminal"])
def test_an_interrupted_lesson_leaves_nothing_behind(tmp_path, file, ending):
    second_step = '[[step]]\ntitle = "Wait"\nabout = "Broker {a} is frozen."\n'
    frozen = file(EXAMPLE.replace('do = "kill"', 'do = "freeze"') + second_step)
    keyboard, terminal = pty.openpty()
    # It gets the terminal as its own, so the kernel sends it the signals that a user would cause.
    command = ["setpriv", "--pdeathsig", "KILL", "setsid", "--ctty", ZURAU, "lesson", "--file"]
    process = subprocess.Popen(
        [*command, frozen],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    )
    os.close(terminal)
    if ending == "ctrl-c while starting":
        wait_until(lambda: processes_in(tmp_path), "ZooKeeper's process")
    else:
        os.write(keyboard, b"\n")
        shown = b""
        while b"Press Enter" not in shown:
            shown += os.read(keyboard, 4096)
        assert len(processes_in(tmp_path)) == 4
    if ending == "closed terminal":
        os.close(keyboard)
    else:
        os.write(keyboard, b"\x03")
    assert process.wait(PATIENCE) == 1
    wait_until(lambda: not left_behind(tmp_path), "the lesson's processes and files to go")
    if ending != "closed terminal":
        os.close(keyboard)


def test_predictions_are_asked_for_and_judged_in_chinese(lesson):
    given = lesson("partitioning", "--lang", "zh", stdin="7\r\n 2 \r\n3\n\n")
    assert given.returncode == 0, given.stdout + given.stderr
    assert given.stdout.count("你的预测") == 5
    verdicts = [given.stdout.count(each) for each in ("答对了", "不对，", "答案是")]
    assert verdicts == [1, 1, 2]
    assert "\n讨论题\n" in given.stdout


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_lessons_are_listed(language):
    lines = zurau("lesson", "--lang", language).stdout.splitlines()
    assert [line.split()[0] for line in lines] == LESSONS
    assert {line.isascii() for line in lines} == {language == "en"}


def test_an_unknown_lesson_is_answered_with_the_known_ones():
    refused = zurau("lesson", "isrr", check=False)
    assert (refused.returncode, "split-brain" in refused.stderr) == (1, True)
