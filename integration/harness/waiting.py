"""Waiting for a condition, so that no test depends on the machine's speed."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 60.0
"""Seconds after which something that should happen at once counts as never happening."""


def wait_until(probe: Callable[[], T | None], what: str = "", timeout: float = PATIENCE) -> T:
    """Returns the first true result of `probe`."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what or probe}; last saw {result!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return result
