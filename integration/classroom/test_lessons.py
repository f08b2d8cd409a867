"""`zurau lesson`: every claim is observed on a real cluster, or the lesson fails."""

import pytest

from harness import ZURAU, run, zurau
from harness.classroom import LESSONS


@pytest.fixture
def lesson(tmp_path):
    def give(*arguments, stdin=""):
        command = ["env", f"TMPDIR={tmp_path}", ZURAU, "lesson", *arguments]
        return run(*command, stdin=stdin, check=False, timeout=240)

    yield give
    assert not list(tmp_path.glob("zurau-*")), "the lesson has left its cluster behind"


@pytest.mark.parametrize("name", LESSONS)
def test_a_lesson_observes_what_it_claims(lesson, name):
    given = lesson(name, "--auto")
    assert given.returncode == 0, given.stdout + given.stderr
    assert given.stdout.count("✓") >= 3
    assert given.stdout.endswith("Every claim of this lesson was observed.\n")


def test_a_lesson_fails_when_its_claim_does_not_hold(lesson):
    unclean = "unclean.leader.election.enable=true"
    given = lesson("unclean-election", "--auto", "--override", unclean)
    assert given.returncode == 1
    assert "✗ Leader: " in given.stdout
    assert "not what the lesson claims" in given.stderr
    assert "only a member of the ISR may lead" not in given.stdout


def test_predictions_are_asked_for_and_judged_in_chinese(lesson):
    given = lesson("partitioning", "--lang", "zh", stdin="7\r\n 2 \r\n1\n\n")
    assert given.returncode == 0, given.stdout + given.stderr
    assert given.stdout.count("你的预测") == 5
    verdicts = [given.stdout.count(each) for each in ("答对了", "不对，", "答案是")]
    assert verdicts == [1, 1, 2]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_lessons_are_listed(language):
    lines = zurau("lesson", "--lang", language).stdout.splitlines()
    assert [line.split()[0] for line in lines] == LESSONS
    assert {line.isascii() for line in lines} == {language == "en"}


def test_an_unknown_lesson_is_answered_with_the_known_ones():
    refused = zurau("lesson", "isrr", check=False)
    assert (refused.returncode, "split-brain" in refused.stderr) == (1, True)
