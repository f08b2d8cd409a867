"""The console and the demo speak the reader's language, in their errors and events too."""

import re
import sys

import pytest
from playwright.sync_api import expect

from harness import ZURAU, run
from harness.classroom import Demo, chromium, visit
from harness.process import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    # pytest installs it there.
    import tomli as tomllib

TOOLS = ROOT / "src/tools"
SOURCES = sorted([*ROOT.glob("src/**/*.rs"), *ROOT.glob("zk/src/**/*.rs")])
CLASSROOM_SOURCES = [
    path
    for path in SOURCES
    if re.search(r"tools/(console/|demo/|cli/(class|console|demo|fault|lesson)\.rs)", str(path))
]
CHINESE = ["env", "LANGUAGE=", "LC_ALL=", "LC_MESSAGES=", "LANG=zh_CN.UTF-8"]

STRING = r'"((?:[^"\\]|\\.)*)"'
MAKES_AN_ERROR = re.compile(
    r"(?:\b(?:bail!|ensure!|anyhow!|refuse|wait_for|context|with_context|mistake|Error::other)"
    r"|#\[error|\bErr(?=\(format!))\("
)


def words(name):
    return tomllib.loads((TOOLS / f"console/words/{name}.toml").read_text())


def code(path):
    """A source file without its tests and its comments."""
    text = "" if path.name == "tests.rs" else path.read_text()
    text = re.split(r"#\[cfg\(test\)\]\nmod tests \{", text)[0]
    return re.sub(r"(?m)^\s*//.*\n", "", text)


def shape(message):
    """A message with its placeholders emptied."""
    message = message.replace("{{", "(").replace("}}", ")")
    return re.sub(r"\{[^{}]*\}", "{}", message)


def unescape(literal):
    return re.sub(r"\\(.)", r"\1", re.sub(r"\\\n\s*", "", literal))


def errors_in(text):
    """The messages of the errors that some code makes."""
    for call in MAKES_AN_ERROR.finditer(text):
        nesting, is_format = 0, False
        for token in re.finditer(
            rf"(?s){STRING}|'\\?.'|format!\(|[(\[{{)\]}}]", text[call.end() :]
        ):
            if token[1] is not None and nesting == is_format:
                yield shape(unescape(token[1]))
                break
            if token[0][0] not in "\"'":
                nesting += -1 if token[0] in ")]}" else 1
                is_format = is_format or (nesting == 1 and token[0] == "format!(")
            if nesting < 0:
                break


def test_every_error_of_the_console_and_the_demo_has_its_translation():
    known = {shape(english) for pairs in words("errors").values() for english, _ in pairs}
    made = {it for path in CLASSROOM_SOURCES for it in errors_in(code(path))}
    assert len(made) > 80
    assert sorted(it for it in made - known if re.search("[a-z]{2}", it)) == []


def test_every_translated_error_is_one_that_the_code_makes():
    text = "".join(map(code, SOURCES))
    pieces = unescape(text)
    stale = [
        english
        for section, pairs in words("errors").items()
        for english, _ in pairs
        if section != "foreign" and not all(it in pieces for it in shape(english).split("{}"))
    ]
    assert stale == []


def snake(name):
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


def variants(text, enum):
    """The variants of an enum by their names in JSON, each with its declaration."""
    body = re.search(rf"(?s)\benum {enum}\b[^{{]*\{{\n(.*?)\n\}}", text)[1]
    parts = re.split(r"(?m)^    ([A-Z]\w*)", body)
    return {snake(name): fields for name, fields in zip(parts[1::2], parts[2::2], strict=True)}


def kinds_of_event():
    """Each kind that a `Decision` can have, with the names of its facts."""
    for text in map(code, SOURCES):
        for name in re.findall(r"(?m)^impl (?:\S+::)?Decision for (\w+)", text):
            # A struct that is a decision holds the kind in a flattened enum.
            holder = re.search(rf"(?s)\bstruct {name}\b[^{{]*\{{(.*?)\}}", text)
            enum = re.search(r"event: (\w+)", holder[1])[1] if holder else name
            for kind, fields in variants(text, enum).items():
                for part in re.findall(r"[A-Z]\w+", fields):
                    struct = re.search(rf"(?s)\bstruct {part} \{{(.*?)\}}", text)
                    fields += struct[1] if struct else ""
                yield kind, set(re.findall(r"(\w+): ", fields + (holder[1] if holder else "")))


def test_every_kind_of_event_has_a_label_and_a_sentence_that_names_only_its_facts():
    phrases = words("events")
    kinds = dict(kinds_of_event())
    assert len(kinds) > 90
    del kinds["fault"]
    faults = variants("".join(map(code, TOOLS.glob("demo/*.rs"))), "Fault")
    names = {*kinds, *(fault.replace("_", "-") for fault in faults)}
    labels = phrases["label"] | phrases["routine"]
    assert (sorted(names - labels.keys()), sorted(names - phrases["event"].keys())) == ([], [])

    for kind, facts in kinds.items():
        given = facts | {"me"} | ({"file", "position", "reason"} if "damage" in facts else set())
        asked = re.findall(r"\{(\w+)\}", labels[kind][0] + phrases["event"][kind][0])
        assert set(asked) <= given, kind


def test_every_cause_of_a_decision_has_its_words():
    causes = set()
    for text in (code(path) for path in SOURCES if path.stem.startswith("decision")):
        for enum in re.findall(r"\benum (\w*Cause) ", text):
            causes.update(variants(text, enum))
        for listed in re.findall(r"(?s)\ncauses!\((.*?)\n\}\)", text):
            causes.update(map(snake, re.findall(r"(\w+) =>", listed)))
    assert len(causes) > 35
    assert sorted(causes - words("events")["cause"].keys()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "kill", 1], "没有你启动的演示在运行"),
        (["demo", "--port", 0, "--dir", "/dev/null/a"], "无法使用 /dev/null/a：不是目录"),
        (["console", "--zookeeper", "a", "--password-file", "/none"], "的密码：没有这个文件或目录"),
        (["lesson", "--file", "/none"], "没有这个文件或目录"),
        (["demo", "kill", 1, "--lang", "en"], "No demo of yours is running"),
    ],
)
def test_an_error_in_the_terminal_follows_the_locale(tmp_path, arguments, message):
    refused = run(*CHINESE, f"TMPDIR={tmp_path}", ZURAU, *arguments, check=False)
    assert (refused.returncode, message in refused.stderr) == (1, True), refused.stderr


def test_the_lessons_are_listed_in_the_language_of_the_locale():
    assert "控制器" in run(*CHINESE, ZURAU, "lesson").stdout


def test_the_demo_and_its_page_tell_events_and_errors_in_chinese(tmp_path, zookeeper):
    demo = Demo(tmp_path / "demo.log")
    demo.environment = dict(variable.split("=") for variable in CHINESE[1:])
    try:
        demo.start("--port", 0, "--brokers", 1, "--zookeeper", f"{zookeeper.address}/chinese")
        with chromium() as browser, visit(browser, demo.url, locale="zh-CN") as page:
            page.get_by_role("link", name="主题").click()
            page.get_by_role("button", name="新建主题").click()
            page.locator("dialog [name=topic]").fill("notes")
            page.locator("dialog [name=settings]").fill("log.retention.hours=1")
            page.get_by_role("button", name="创建").click()
            expect(page.locator("dialog .problem")).to_have_text(
                "未知的主题配置：log.retention.hours"
                "（这是 broker 的配置；对主题请设置 retention.ms，单位为毫秒）"
            )
            page.locator("dialog [name=settings]").fill("")
            page.get_by_role("button", name="创建").click()
            demo.wait_for_log("notes-0 的 leader 是 broker 1")

        refused = demo.beside(
            *CHINESE, ZURAU, "demo", "kill", 9, "--dir", demo.directory, check=False
        )
        assert refused.stderr == "这个演示没有 broker 9\n"
        killed = demo.beside(*CHINESE, ZURAU, "demo", "kill", 1, "--dir", demo.directory)
        assert killed.stdout == "broker 1 被杀掉。\n"
        demo.wait_for_log("broker 1 的进程已结束")
        demo.wait_for_log("broker 1 的会话结束")
        english = demo.request("/api/topic?topic=none", headers={"Accept-Language": "fr, en, zh"})
        assert english.read() == b"There is no such topic"
        assert not re.search(r"(?m)^[^ ].*\b(the|is|has)\b", demo.log())
    finally:
        demo.kill()
