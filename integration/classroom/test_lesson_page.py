"""A lesson in the console waits for its teacher, whatever else happens in the room."""

import re

import pytest
from playwright.sync_api import expect

from harness import wait_until
from harness.classroom import Demo, press, visit

MARKUP = "<img src=x onerror=document.title='ran'>"
OWN = f"""
title = "{MARKUP}"
recap = ["That was all."]

[[step]]
title = "Write"
about = "{MARKUP} goes to `{{notes}}`, on broker {{a}}."
why = "It is stored."
prepare = [
    {{ do = "create-topic", name = "notes", replicas = [["a", "b"]] }},
    {{ do = "create-topic", name = "busy", replicas = [["a", "b"]] }},
]
action = [
    {{ do = "write", partition = "notes-0", values = ["{MARKUP}"] }},
    {{ do = "start-traffic", topic = "busy" }},
    {{ do = "traffic", more = 1 }},
]

[[step]]
title = "Look"
about = "The topic is `{{notes}}`."
question = "How many records has it?"
choices = ["One", "Two"]
answer = 1
why = "Nobody else writes there."
action = [
    {{ do = "traffic", more = 2, expect = {{ lost = 0 }}, say = "The traffic flows." }},
    {{ do = "controller", expect = {{ broker = "c" }} }},
    {{ do = "replica", partition = "notes-0", expect = {{ log_end = 1 }}, say = "Has {{values}}" }},
]
"""
STUCK = """
title = "Stuck"
[[step]]
title = "Wait"
about = "Nothing happens."
action = [{ do = "controller", say = "Begun." }, { do = "wait", for_ms = 50000 }]
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory, zookeeper):
    folder = tmp_path_factory.mktemp("demo")
    (folder / "own.toml").write_text(OWN)
    (folder / "stuck.toml").write_text(STUCK)
    files = ["--lesson", folder / "own.toml", "--lesson", folder / "stuck.toml"]
    process = Demo(folder / "demo.log")
    process.start("--port", 0, "--zookeeper", f"{zookeeper.address}/own-lessons", *files)
    yield process
    process.kill()


@pytest.fixture
def page(browser, demo):
    with visit(browser, demo.url) as page:
        yield page
        assert page.title() != "ran"
    demo.post("demo/lesson", action="end")


def reach_the_question(page):
    """Gives the topic's name."""
    page.get_by_role("link", name="Lessons").click()
    card = page.locator("[data-lesson='own.toml']")
    expect(card).to_contain_text(MARKUP)
    card.get_by_role("button").click()
    press(page, "Run this step")
    press(page, "Next step")
    expect(page.locator(".choice")).to_have_count(2)
    return topic_in(page)


def topic_in(page):
    return re.search(r"The topic is (\w+)", page.locator(".lesson").inner_text())[1]


def expect_the_answer(page):
    expect(page.locator(".lesson .why")).to_have_text("Nobody else writes there.")
    expect(page.locator(".findings .held")).to_have_text(["The traffic flows.", f"Has [{MARKUP}]"])
    expect(page.locator(".choice.right")).to_contain_text("One")


def beats(demo):
    return [each["beat"] for each in demo.pushed("lesson")["beats"]]


def test_pause_a_second_browser_and_a_stray_click_change_nothing(page, demo, browser):
    topic = reach_the_question(page)
    press(page, "Pause")
    wait_until(lambda: not demo.pushed("scene")["producing"], "the traffic to stop")
    press(page, "Leave the lesson and mend the cluster")
    press(page, "Cancel")
    with visit(browser, f"{demo.url}/#lessons") as second:
        expect(second.locator("[data-lesson='own.toml'] button")).to_have_text("Resume")
        expect(second.locator("[data-lesson=isr] button")).to_be_disabled()
    refusal = demo.request("/api/demo/lesson", {"action": "begin", "name": "isr"})
    assert (refusal.status, b"under way" in refusal.read()) == (422, True)
    demo.post("demo/lesson", action="cue", prediction=2, after=1)

    page.locator(".choice").first.dblclick()
    expect_the_answer(page)
    assert topic_in(page) == topic
    assert beats(demo).count("cued") == 2
    press(page, "Recap")
    expect(page.locator(".lesson .points")).to_have_text("That was all.")
    press(page, "Finish")
    expect(page.locator(".lesson")).to_have_count(0)


def test_after_an_extra_kill_the_lesson_sets_its_scene_again_and_goes_on(page, demo):
    topic = reach_the_question(page)
    demo.post("demo/fault", fault="kill", broker=demo.pushed("layout")["controller"]["broker"])
    page.locator(".choice").first.click()
    expect_the_answer(page)
    assert topic_in(page) != topic
    assert "failed" not in beats(demo)


def test_a_failed_step_is_tried_again(page, demo):
    demo.kcat("-P", "-t", reach_the_question(page), stdin="a student's record\n")
    page.locator(".choice").first.click()
    expect(page.locator(".findings .broken")).to_contain_text("a student's record")
    expect(page.locator(".lesson .problem")).to_contain_text("log_end = 1, but it is 2")
    expect(page.locator(".lesson .why")).to_have_count(0)
    press(page, "Try this step again")
    expect_the_answer(page)


def test_a_fault_by_hand_interrupts_a_step_and_leaving_mends_it(page, demo):
    demo.post("demo/lesson", action="begin", name="stuck.toml")
    press(page, "Run this step")
    expect(page.locator(".working")).to_have_text("Measuring…")
    # A fault before the step's first action would be mended, and the step would then go on.
    expect(page.locator(".findings")).to_have_text("Begun.")
    demo.post("demo/fault", fault="cut-peers", broker=1)
    expect(page.locator(".lesson .problem")).to_contain_text("changed by hand")
    press(page, "Leave the lesson and mend the cluster")
    press(page, "Leave")
    expect(page.locator(".lesson")).to_have_count(0)
    wait_until(lambda: not demo.pushed("conditions")["1"]["cut_from_peers"], "the cut to heal")
