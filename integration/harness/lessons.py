"""`zurau lesson` as a process, and the search for whatever it leaves behind."""

import contextlib
import os
import subprocess
from pathlib import Path

from .cluster import fresh
from .process import ZURAU, run, zurau
from .zookeeper import ZooKeeper

PASSED = {
    "en": "Every claim of this lesson was observed.\n",
    "zh": "本课的每个论断都已实际观测到。\n",
}


def needs_ensemble(name: str) -> bool:
    """`name` is that of a built-in lesson, or a file's path."""
    is_file = name.endswith(".toml")
    text = Path(name).read_text() if is_file else zurau("lesson", "--print", name).stdout
    return "\nensemble = true" in text


def give(
    folder: Path,
    zookeeper: ZooKeeper | None,
    *arguments: object,
    stdin: str = "",
    timeout: float = 240,
) -> subprocess.CompletedProcess[str]:
    """Gives a lesson, with its cluster in `folder`. Sharing a ZooKeeper saves a JVM's start."""
    shared = ["--zookeeper", f"{zookeeper.address}/{fresh('lesson')}"] if zookeeper else []
    command = ["env", f"TMPDIR={folder}", ZURAU, "lesson", *arguments, *shared]
    return run(*command, stdin=stdin, check=False, timeout=timeout)


def processes_in(folder: Path) -> list[int]:
    """A broker names its folder on its command line, and ZooKeeper works in its own."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            places = (process / "cmdline").read_text(errors="replace")
            if f"{folder}/zurau-" in places + os.readlink(process / "cwd"):
                found.append(int(process.name))
    return found


def left_behind(folder: Path) -> list[object]:
    return [*processes_in(folder), *folder.glob("zurau-*")]
