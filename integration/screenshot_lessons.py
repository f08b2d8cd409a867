"""Gives lessons in the console, and saves a screenshot of each step's question and answer."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect

from harness.classroom import LESSONS, Demo, chromium, visit
from harness.lessons import needs_ensemble
from harness.process import ROOT

# A picture is drawn from what the console pushes, a moment after the lesson's text.
DRAWING_MS = 700


def photograph(page: Page, demo: Demo, name: str, folder: Path) -> None:
    def save(moment: str) -> None:
        page.wait_for_timeout(DRAWING_MS)
        page.screenshot(path=folder / f"{name}-{moment}.png")

    demo.post("demo/lesson", action="begin", name=name)
    onward = page.locator(".lesson > footer > button:enabled")
    for step in range(1, demo.pushed("lesson")["steps"] + 1):
        for moment, is_primary in [("asked", False), ("told", True)]:
            shown = page.locator(".lesson .why" if is_primary else ".lesson .choice:enabled")
            failure = page.locator(".lesson .problem")
            expect(shown.or_(failure).first).to_be_attached()
            save(f"{step}-{moment}")
            assert not failure.count(), f"{name}, step {step}: {failure.inner_text()}"
            onward.click()
            expect(shown).to_have_count(0)
    save("recap")
    demo.post("demo/lesson", action="end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="built-in lessons or files; by default all")
    parser.add_argument("--lang", choices=["en", "zh"], default="en")
    parser.add_argument("--into", type=Path, default=ROOT / "target/screenshots")
    args = parser.parse_args()
    names: list[str] = args.names or LESSONS
    flags = [word for name in names if name not in LESSONS for word in ("--lesson", name)]
    if any(needs_ensemble(name) for name in names):
        flags.append("--ensemble")

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        demo = Demo(Path(scratch) / "demo.log")
        cleanup.callback(demo.stop)
        demo.start("--port", 0, *flags)
        with chromium() as browser, visit(browser, demo.url, args.lang) as page:
            for name in names:
                photograph(page, demo, Path(name).name, args.into)
                print(args.into / f"{Path(name).name}-*.png", flush=True)


if __name__ == "__main__":
    main()
