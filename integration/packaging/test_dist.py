"""The release folder, used through the names of Kafka's scripts."""

import contextlib
import os
import re
import shutil
import signal

import pytest

from harness import ZURAU, Process, free_port, run, wait_until
from harness.process import ROOT


class Installation:
    def __init__(self, home):
        self.home = home
        self.daemons = []

    def __call__(self, script, *arguments, **options):
        return run("env", "-u", "LOG_DIR", self.home / "bin" / script, *arguments, **options)

    def start_daemon(self, script, *arguments):
        """Gives the file that it logs to."""
        told = self(script, "-daemon", *arguments).stdout
        pid, log = re.fullmatch(r"Started process (\d+), which logs to (.+)\n", told).groups()
        self.daemons.append(os.pidfd_open(int(pid)))
        return self.home / log

    def close(self):
        for daemon in self.daemons:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(daemon, signal.SIGKILL)
            os.close(daemon)


@pytest.fixture
def installed(tmp_path):
    run("make", "-C", ROOT, "dist-folder", f"BINARY={ZURAU}", f"DIST={tmp_path}/dist")
    [folder] = (tmp_path / "dist").iterdir()
    with contextlib.closing(Installation(folder.rename(tmp_path / "our 集群"))) as installation:
        yield installation


def test_every_script_is_a_tool(installed):
    scripts = {each.name for each in installed.home.glob("bin/*.sh")} - {"kafka-run-class.sh"}
    assert {"kafka-topics.sh", "kafka-server-stop.sh"} < scripts
    assert {"kafka-cluster.sh", "kafka-features.sh"} < scripts
    for script in scripts:
        assert re.search(r"^Usage: zurau [a-z]", installed(script, "--help").stdout, re.MULTILINE)
    assert "--bootstrap-server" in (installed.home / "completions/zurau.bash").read_text()


def test_the_scripts_start_daemons_on_the_shipped_settings_and_stop_only_their_own(
    installed, new_cluster, tmp_path
):
    stranger = new_cluster(1)
    zookeeper_port, server = free_port(), f"127.0.0.1:{free_port()}"
    config = installed.home / "config"
    with (config / "zookeeper.properties").open("a") as file:
        file.write(f"clientPort={zookeeper_port}\ndataDir={tmp_path}/zookeeper\n")
    with (config / "server.properties").open("a") as file:
        file.write(f"zookeeper.connect=127.0.0.1:{zookeeper_port}\n")
    start = ["kafka-server-start.sh", config / "server.properties"]
    start += ["--override", f"listeners=PLAINTEXT://{server}"]
    start += ["--override", f"log.dirs={tmp_path}/data"]
    place = ["--bootstrap-server", server, "--topic", "test"]

    refused = installed(start[0], "-daemon", *start[1:], "--override", "broker.id=x", check=False)
    assert (refused.returncode, "broker.id" in refused.stderr) == (1, True)

    installed.start_daemon("zookeeper-server-start.sh", config / "zookeeper.properties")
    log = installed.start_daemon(*start)
    assert log == installed.home / "logs/server.log"
    wait_until(lambda: "serving as broker 0" in log.read_text(), "the daemon to serve")
    installed("kafka-topics.sh", *place, "--create", "--partitions=1", "--replication-factor=1")
    installed("kafka-console-producer.sh", *place, stdin="kept\n")

    # An upgrade replaces the binary under the running broker.
    binary = installed.home / "bin/zurau"
    binary.unlink()
    shutil.copy(ZURAU, binary)
    assert installed("kafka-server-stop.sh").stdout.count("Stopped") == 1
    assert log.read_text().endswith("stopped\n")

    foreground = Process(tmp_path / "foreground.log")
    try:
        foreground.spawn([installed.home / "bin" / start[0], *start[1:]])
        foreground.wait_for_log("serving as broker 0")
        read = installed(
            "kafka-console-consumer.sh", *place, "--from-beginning", "--max-messages=1"
        )
        assert read.stdout == "kept\n"
        installed("kafka-server-stop.sh")
        assert foreground.wait() == 0
    finally:
        foreground.kill()

    assert installed("zookeeper-server-stop.sh").stdout.count("Stopped") == 1
    for script in ("kafka-server-stop.sh", "zookeeper-server-stop.sh"):
        nothing = installed(script, check=False)
        assert (nothing.returncode, "of this installation" in nothing.stderr) == (1, True)
    assert stranger[1].running and stranger.zookeeper.running
