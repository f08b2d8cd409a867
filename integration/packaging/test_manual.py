"""The README's commands work, and what the manual points to exists."""

import re
import shlex

import pytest

from harness import ZURAU, run, zurau
from harness.classroom import Demo
from harness.process import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def scripts(page):
    return [text for language, text in BLOCK.findall(page.read_text()) if language == "sh"]


def found_in_prose(pattern):
    for page in PAGES:
        for found in re.findall(pattern, BLOCK.sub("", page.read_text())):
            yield page, found


@pytest.mark.parametrize(
    ("page", "read_back"),
    [("README.md", [str(n) for n in range(1, 11)]), ("docs/quick-start.zh.md", ["你好"])],
)
def test_the_commands_for_a_running_demo_read_back_what_they_wrote(page, read_back, tmp_path):
    [script] = [each for each in scripts(ROOT / page) if "zurau topics" in each]
    (tmp_path / "target/release").mkdir(parents=True)
    (tmp_path / "target/release/zurau").symlink_to(ZURAU)
    demo = Demo(tmp_path / "demo.log")
    try:
        demo.start("--port", 0)
        brokers = demo.bootstrap.split(",")
        script = re.sub(r"127\.0\.0\.1:(\d+)", lambda it: brokers[int(it[1]) - 9092], script)
        printed = demo.beside("env", "-C", tmp_path, "bash", "-e", "-o", "pipefail", "-c", script)
        assert set(read_back) <= {line.lstrip(">") for line in printed.stdout.splitlines()}
        demo.wait_for_log("process has ended")
    finally:
        demo.kill()


def test_every_zurau_command_has_only_flags_that_exist():
    lines = [each.replace("\\\n", " ") for page in PAGES for each in scripts(page)]
    calls = re.findall(r"(?:^ *|\| )zurau ([^|<>\n]+)", "\n".join(lines), re.MULTILINE)
    assert len(calls) > 20
    for call in calls:
        words = shlex.split(call.replace("$id", "1"), comments=True)
        # The shell would take --help for a word of its own command.
        if words[0] != "zookeeper-shell":
            assert "Usage: zurau" in zurau(*words, "--help").stdout


def test_every_make_target_exists():
    targets = {
        it for page in PAGES for it in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", page.read_text())
    }
    assert {"demo", "test"} < targets
    run("make", "-C", ROOT, "--dry-run", *targets)


def test_every_link_leads_to_a_file_and_its_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = list(found_in_prose(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)"))
    assert links
    for page, (path, anchor) in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)


def test_every_source_file_that_is_named_exists():
    folders = ("src", "zk", "integration")
    paths = [str(each) for folder in folders for each in (ROOT / folder).rglob("*")]
    named = list(found_in_prose(r"`([\w/]+\.(?:rs|py)|(?:src|zk|integration)/[\w/]*)`"))
    assert named
    for page, name in named:
        ending = f"/{name}".rstrip("/")
        assert (ROOT / name).exists() or any(it.endswith(ending) for it in paths), (page, name)
