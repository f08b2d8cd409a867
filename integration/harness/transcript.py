"""Replays the transcripts that were recorded from Kafka's own tools against zurau's.

    transcript = Transcript(kafka_fixtures / "cli/kafka-log-dirs.txt", cluster, tmp_path)
    transcript.replay()                  # the next command; output and exit code must match
    transcript.replay(exit_code=1)       # ... where Kafka's tool fails but exits 0
    transcript.replay_until("Broker 3")  # every command before the comment that says so
    transcript.assert_finished()

Each command runs through a link named like Kafka's script. A failure's wording is not compared:
Kafka prints Java exceptions, some on standard output, and zurau one sentence on standard error.
"""

import re
import shlex
import subprocess
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from .cluster import Cluster
from .process import ZURAU

Normalise = Callable[[str], object]

JAVA_FAILURE = re.compile(
    r"^(Error while executing |Partitions reassignment failed due to |kafka\.\S+Exception).*\n+",
    re.MULTILINE,
)
JAVA_EXCEPTION = re.compile(r"org\.apache\.kafka\.common\.errors\.(\w+)Exception.*")


@dataclass
class Step:
    """One recorded command. `comments` are those between it and the command before."""

    command: str
    comments: str
    files: dict[str, str] = field(default_factory=dict)
    stdin: str = ""
    stdout: str = ""
    stderr: str = ""
    exit_code: int = 0


def parse(text: str) -> list[Step]:
    steps = []
    pattern = r"(.*?)^\$ ([^\n]*)\n(.*?)^--- exit (\d+)$"
    for comments, command, body, code in re.findall(pattern, text, re.MULTILINE | re.DOTALL):
        step = Step(command, comments, exit_code=int(code))
        body = body.replace("\n--- (no final newline)\n", "\0\n")
        parts = re.split(r"^--- (.*)\n", body, flags=re.MULTILINE)[1:]
        for heading, content in zip(parts[::2], parts[1::2], strict=True):
            if heading.startswith("file "):
                step.files[heading.removeprefix("file ")] = content
            else:
                setattr(step, heading, content.replace("\0\n", ""))
        steps.append(step)
    return steps


def sorted_lines(text: str) -> list[str]:
    """For output whose order Kafka leaves to a hash table."""
    return sorted(text.splitlines())


def without_java(stdout: str) -> str:
    """Kafka's output less its reports of failure, and with exceptions cut to their error's name."""
    return JAVA_EXCEPTION.sub(r"\1", JAVA_FAILURE.sub("", stdout))


class Transcript:
    def __init__(
        self, path: Path, cluster: Cluster, directory: Path, normalise: Normalise = str
    ) -> None:
        """Commands run in `directory`. Both outputs go through `normalise` to be compared."""
        self.steps = deque(parse(path.read_text(encoding="utf-8")))
        self.cluster = cluster
        self.directory = directory
        self.normalise = normalise

    def take(self, containing: str = "") -> Step:
        """Removes the next command, which must be the one meant, for the caller to judge."""
        step = self.steps.popleft()
        assert containing in step.command, f"the next command is {step.command}"
        return step

    def run(self, step: Step) -> subprocess.CompletedProcess[str]:
        """Runs a command against the cluster, and compares nothing."""
        for name, content in step.files.items():
            (self.directory / name).write_text(content, encoding="utf-8")
        address = r"127\.0\.0\.1:\d+"
        script, *arguments = shlex.split(
            re.sub(rf"(--zookeeper |zookeeper\.connect=){address}", r"\1ZOOKEEPER", step.command)
        )
        arguments = [
            word.replace("ZOOKEEPER", self.cluster.zookeeper_connect)
            for word in (re.sub(address, self.cluster.bootstrap, each) for each in arguments)
        ]
        link = self.directory / script
        if not link.exists():
            link.symlink_to(ZURAU)
        return subprocess.run(
            [link, *arguments],
            cwd=self.directory,
            input=step.stdin,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
            check=False,
        )

    def replay(
        self,
        containing: str = "",
        *,
        exit_code: int | None = None,
        normalise: Normalise | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Runs the next command, and compares its exit code and standard output with Kafka's."""
        step = self.take(containing)
        result = self.run(step)
        normalise = normalise or self.normalise
        context = f"$ {step.command}\n{result.stdout}{result.stderr}"
        assert result.returncode == (step.exit_code if exit_code is None else exit_code), context
        expected = without_java(step.stdout)
        assert normalise(result.stdout) == normalise(expected), f"{context}Kafka:\n{expected}"
        if result.returncode != 0:
            assert result.stderr.strip(), f"{context}failed without saying why"
            assert "panicked" not in result.stderr, context
        return result

    def replay_until(self, text: str) -> None:
        """Replays up to the first command that holds `text`, or follows a comment that does."""
        while text not in self.steps[0].comments + self.steps[0].command:
            self.replay()

    def replay_rest(self) -> None:
        while self.steps:
            self.replay()

    def assert_finished(self) -> None:
        assert not self.steps, f"not replayed: {self.steps[0].command}"
