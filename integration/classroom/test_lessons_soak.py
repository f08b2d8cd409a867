"""`make test-lessons`: every lesson passes many times in a row, and at a slow teacher's pace."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.classroom import LESSONS
from harness.lessons import PASSED, give, left_behind, needs_ensemble

pytestmark = [pytest.mark.apart, pytest.mark.timeout(0)]

NAMES = os.environ.get("LESSON_NAMES", "").replace(",", " ").split() or LESSONS
ROUNDS = int(os.environ.get("LESSON_ROUNDS", 20))
PAUSE_S = int(os.environ.get("LESSON_PAUSE_S", 120))
JOBS = int(os.environ.get("LESSON_JOBS", 3))


@pytest.fixture
def attempt(tmp_path, zookeeper):
    def run_once(name, label, language, pause_s=0):
        """Prints how one run went, and says whether it passed."""
        folder, began = tmp_path / name, time.monotonic()
        folder.mkdir(exist_ok=True)
        shared = None if needs_ensemble(name) else zookeeper
        arguments = [name, "--auto", "--lang", language, "--pause-ms", pause_s * 1000]
        given = give(folder, shared, *arguments, timeout=600 + 10 * pause_s)
        left = left_behind(folder)
        passed = given.returncode == 0 and given.stdout.endswith(PASSED[language]) and not left
        verdict = "ok" if passed else f"FAILED\n{given.stdout}{given.stderr}Left behind: {left}"
        print(
            f"{name:21}{language} {label:9}{time.monotonic() - began:6.1f} s  {verdict}", flush=True
        )
        return passed

    print()
    return run_once


def test_every_lesson_passes_many_times_in_a_row_in_each_language(attempt):
    def failures(name):
        runs = [(language, nth) for language in PASSED for nth in range(1, ROUNDS + 1)]
        return [(name, *run) for run in runs if not attempt(name, f"{run[1]}/{ROUNDS}", run[0])]

    with ThreadPoolExecutor(JOBS) as pool:
        assert not [failure for each in pool.map(failures, NAMES) for failure in each]


def test_every_lesson_passes_at_a_slow_pace(attempt):
    def passes(nth):
        # They mostly wait, so all run side by side, but they should not all act at once.
        time.sleep(nth * PAUSE_S / len(NAMES))
        return attempt(NAMES[nth], "slowly", "en", PAUSE_S)

    with ThreadPoolExecutor(len(NAMES)) as pool:
        passed = list(pool.map(passes, range(len(NAMES))))
    assert not [name for name, ok in zip(NAMES, passed) if not ok]
