"""Child processes that cannot outlive the test run, and ports for them to listen on."""

import os
import re
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .waiting import PATIENCE, wait_until

ROOT = Path(__file__).resolve().parents[2]
ZURAU = Path(os.environ.get("ZURAU_BIN", ROOT / "target/debug/zurau")).resolve()

_DIE_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL", "--"]
# The kernel sends that signal when the forking *thread* ends, so one lasting thread forks.
_forker = ThreadPoolExecutor(max_workers=1)
_reservations: list[socket.socket] = []


def free_port() -> int:
    """A loopback port that stays ours for the whole run, also while its server is down.

    A socket that is bound but does not listen keeps the kernel from handing the port out, yet
    lets a server with SO_REUSEADDR listen on it.
    """
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _reservations.append(reservation)
    return int(reservation.getsockname()[1])


def run(
    *command: object, stdin: str = "", check: bool = True, timeout: float = PATIENCE
) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end. With `check`, it must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        _DIE_WITH_PARENT + words,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=timeout,
    )
    if check:
        assert done.returncode == 0, f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def zurau(
    *arguments: object, stdin: str = "", check: bool = True
) -> subprocess.CompletedProcess[str]:
    """Runs one of the product's tools."""
    return run(ZURAU, *arguments, stdin=stdin, check=check)


def zurau_unread(*arguments: object) -> None:
    """Runs a tool whose reader has gone, as after `| head`. It must succeed."""
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with open(writing_end, "wb") as pipe:
        words = [*_DIE_WITH_PARENT, str(ZURAU), *map(str, arguments)]
        subprocess.run(words, stdout=pipe, timeout=PATIENCE, check=True)


class Process:
    """A background program whose output, both streams, is appended to a file."""

    def __init__(self, log_file: Path) -> None:
        self.log_file = log_file
        self._child: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def spawn(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        assert not self.running, "already running"
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self._child = _forker.submit(
                lambda: subprocess.Popen(
                    _DIE_WITH_PARENT + [str(word) for word in command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, **(env or {})},
                )
            ).result()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def pid(self) -> int:
        assert self._child, "never started"
        return self._child.pid

    def signal(self, number: int) -> None:
        assert self._child, "never started"
        self._child.send_signal(number)

    def wait(self) -> int:
        """Waits for the program's end, and returns its exit code."""
        assert self._child, "never started"
        return self._child.wait(PATIENCE)

    def stop(self) -> None:
        """Asks for a clean stop, which must succeed."""
        self.signal(signal.SIGTERM)
        code = self.wait()
        assert code == 0, f"exit code {code} after SIGTERM:\n{self.tail()}"

    def kill(self) -> None:
        if self.running:
            self.signal(signal.SIGKILL)
            self.wait()

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def log(self) -> str:
        """The output since the latest start."""
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def tail(self, lines: int = 40) -> str:
        """The end of the output of all starts."""
        return "\n".join(self.log_file.read_text(errors="replace").splitlines()[-lines:])

    def wait_for_log(self, pattern: str, timeout: float = PATIENCE) -> re.Match[str]:
        """Waits until the output since the latest start matches a regular expression."""

        def found() -> re.Match[str] | None:
            running = self.running
            match = re.search(pattern, self.log(), re.MULTILINE)
            assert match or running, f"ended without printing {pattern!r}:\n{self.tail()}"
            return match

        return wait_until(found, f"{pattern!r} in {self.log_file}", timeout)
