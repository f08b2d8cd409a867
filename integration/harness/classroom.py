"""The demo and the console as processes, and a browser to look at them with."""

import base64
import contextlib
import gzip
import json
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from playwright.sync_api import Browser, Page, ViewportSize, expect, sync_playwright

from .process import ZURAU, Process, run
from .waiting import PATIENCE

LESSONS = [
    "partitioning",
    "batching",
    "storage",
    "retention",
    "write-path",
    "isr",
    "controller-failover",
    "split-brain",
    "zookeeper-quorum",
    "leader-epoch",
    "unclean-election",
    "lost-disk",
    "delivery",
    "rebalance",
    "offsets",
    "lag",
    "quota",
]


class Endpoint:
    """A console's HTTP interface, as one visitor uses it."""

    url: str
    headers: Mapping[str, str] = {}
    """Sent with every request."""

    def request(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> HTTPResponse:
        """A GET, or with a body a POST."""
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        usual = {"Content-Type": "application/json", "Connection": "close", **self.headers}
        connection.request(method, path, content, {**usual, **(headers or {})})
        return connection.getresponse()

    def get(self, name: str, /, **query: object) -> Any:
        return _json(self.request(f"/api/{name}?{urlencode(query)}"))

    def post(self, name: str, /, **body: object) -> Any:
        return _json(self.request(f"/api/{name}", body))

    def pushed(self, part: str) -> Any:
        """What a page that connects now is first told about one part of the state."""
        with self.request("/api/stream") as stream:
            while (line := stream.readline()) != f"event: {part}\n".encode():
                assert line, "the stream has ended"
            return json.loads(stream.readline().removeprefix(b"data:"))


class Console(Process, Endpoint):
    """A process that serves the console, with its log's folder as its temporary directory."""

    environment: Mapping[str, str] = {}

    def start(self, *arguments: object) -> None:
        self.spawn([ZURAU, *arguments], {"TMPDIR": str(self.log_file.parent), **self.environment})
        self.url, token = self.wait_for_log(r"^console=(http://[^/\s]+)(?:.*token=(.+))?").groups()
        if token:
            cookie = self.request("/api/session", {"token": token}).headers["Set-Cookie"]
            self.headers = {"Cookie": cookie.split(";")[0]}
            self.wait_for_log(r"(?s)^console=.*^console=")

    @property
    def link(self) -> str:
        """The address that lets the next browser in."""
        return str(re.findall(r"^console=(.+)", self.log(), re.MULTILINE)[-1])


def _json(response: HTTPResponse) -> Any:
    text = response.read().decode()
    assert response.status == 200, f"{response.status}: {text}"
    return json.loads(text or "null")


class Demo(Console):
    def start(self, *arguments: object) -> None:
        super().start("demo", *arguments)
        self.wait_for_log("Ctrl-C")
        self.bootstrap = self.wait_for_log(r"^bootstrap\.servers=(.+)")[1]
        self.directory = Path(self.wait_for_log(r"^(?:Starting a cluster in|.*目录为) (.+)")[1])
        self.suggestions = re.findall(r"^  (.+)", self.log(), re.MULTILINE)
        threads = Path(f"/proc/{self.pid}").glob("task/*/children")
        self.children = [int(pid) for each in threads for pid in each.read_text().split()]

    def beside(self, *command: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a command as in another terminal, from which no other test's demo can be seen."""
        return run("env", f"TMPDIR={self.log_file.parent}", *command, check=check)

    def kcat(self, *arguments: object, stdin: str = "") -> str:
        return run("kcat", "-b", self.bootstrap, *arguments, stdin=stdin).stdout


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium")
    assert program, "the tests of the page need the package chromium"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        # Without a graphics card, emulating one takes more time than the page does.
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


def press(page: Page, name: str) -> None:
    page.get_by_role("button", name=name, exact=True).click()


@contextlib.contextmanager
def visit(browser: Browser, url: str, locale: str = "en-US") -> Iterator[Page]:
    """A projector's screen. No script may fail, and nothing may be asked of another server."""
    context = browser.new_context(viewport={"width": 1280, "height": 720}, locale=locale)
    context.set_default_timeout(PATIENCE * 1000)
    page = context.new_page()
    mishaps: list[str] = []
    page.on("pageerror", lambda error: mishaps.append(error.stack or error.message))
    server = url.partition("#")[0]
    page.on("request", lambda it: None if it.url.startswith(server) else mishaps.append(it.url))
    try:
        page.goto(url)
        yield page
    finally:
        context.close()
        assert not mishaps, mishaps


@contextlib.contextmanager
def replay(browser: Browser, file: Path, locale: str = "en-US") -> Iterator[Page]:
    """A saved page on a machine with no network. It may ask for nothing but what it holds."""
    viewport: ViewportSize = {"width": 1280, "height": 720}
    context = browser.new_context(viewport=viewport, locale=locale, offline=True)
    context.set_default_timeout(PATIENCE * 1000)
    page = context.new_page()
    mishaps: list[str] = []
    page.on("pageerror", lambda error: mishaps.append(error.stack or error.message))
    # What the page's own policy blocks is reported here.
    page.on("console", lambda it: mishaps.append(it.text) if it.type == "error" else None)
    own = (file.as_uri(), "data:")
    page.on("request", lambda it: None if it.url.startswith(own) else mishaps.append(it.url))
    try:
        page.goto(file.as_uri())
        page.locator(".player").wait_for()
        yield page
    finally:
        context.close()
        assert not mishaps, mishaps


def recorded(html: str) -> str:
    """The data of a saved page as text: a line of words, a header, and a line for each frame."""
    (packed,) = re.findall(r'id="recording">([^<]*)<', html)
    return gzip.decompress(base64.b64decode(packed)).decode()


def drawn(page: Page) -> None:
    """Waits until the page has drawn whatever it was about to."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")


def misfits(page: Page) -> list[str]:
    """What is cut off, spills out of its box or lies on something else."""
    drawn(page)
    return list(page.evaluate(Path(__file__).with_name("boxes.js").read_text()))
