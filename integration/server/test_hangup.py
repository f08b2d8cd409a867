"""SIGHUP stops a broker cleanly, unless it was started to outlive its terminal."""

import contextlib
import os
import re
import signal
from pathlib import Path

from harness import ZURAU, run, wait_until


def test_a_hangup_is_a_clean_shutdown(new_cluster):
    cluster = new_cluster(size=2, start=False)
    cluster[2].start()
    # The tests themselves may be running under nohup.
    cluster[1].launch(wrapper=["env", "--default-signal=HUP"])
    cluster[1].wait_until_serving()
    topic = cluster.create_topic(assignment=[[1, 2]])

    cluster[1].signal(signal.SIGHUP)
    cluster[1].wait_for_log("stopping, because of SIGHUP")
    # A closing terminal sends a second one.
    cluster[1].signal(signal.SIGHUP)

    assert cluster[1].wait() == 0
    assert "has moved every leader" in cluster[1].log()
    assert (cluster[1].log_dir / ".kafka_cleanshutdown").exists()
    assert cluster.state(topic).leader == 2


def ignores_hangup(pid):
    ignored = re.search(r"SigIgn:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(ignored, 16) >> (signal.SIGHUP - 1) & 1


def test_under_nohup_it_stays_ignored(new_cluster):
    broker = new_cluster(size=1, start=False)[1]
    broker.launch(wrapper=["nohup"])
    broker.wait_until_serving()
    assert ignores_hangup(broker.pid)
    broker.signal(signal.SIGHUP)
    broker.stop()
    assert "stopping, because of SIGTERM" in broker.log()


def test_a_daemon_ignores_it(new_cluster, tmp_path):
    settings = new_cluster(size=1, start=False)[1].write_settings()
    environment = ["env", "--default-signal=HUP", f"LOG_DIR={tmp_path}"]
    started = run(*environment, ZURAU, "server", "--daemon", settings).stdout
    pid = int(re.search(r"process (\d+)", started)[1])
    with contextlib.ExitStack() as stack:
        stack.callback(os.kill, pid, signal.SIGKILL)
        wait_until(lambda: "serving as" in (tmp_path / "server.log").read_text(), "the start")
        assert ignores_hangup(pid)
