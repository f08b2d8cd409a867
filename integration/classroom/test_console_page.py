"""The console's page, in a browser."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from harness import wait_until
from harness.classroom import Console, Demo, press, recorded, visit

MARKUP = "<img src=x onerror=\"document.title='ran'\"> '$(id)"
VIEWS = ["live", "lessons", "brokers", "topics", "messages", "groups", "znodes"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory, zookeeper):
    process = Demo(tmp_path_factory.mktemp("demo") / "demo.log")
    process.start("--port", 0, "--zookeeper", f"{zookeeper.address}/page")
    yield process
    process.kill()


@pytest.fixture
def page(browser, demo):
    with visit(browser, demo.url) as page:
        yield page
    demo.post("demo/lesson", action="end")


def test_the_controller_is_killed_from_the_page_and_another_takes_over(page):
    press(page, "Write")
    status = page.locator(".status")
    expect(status).to_contain_text(re.compile(r"acked [1-9]"))
    victim, epoch = re.search(r"(\d) · controller epoch (\d+)", status.inner_text()).groups()
    press(page, f"Broker {victim}")
    press(page, "Kill")

    expect(status).to_contain_text(re.compile(rf"(?!{victim})\d · controller epoch (?!{epoch}\D)"))
    expect(page.get_by_label(f"Broker {victim}", exact=True)).to_contain_text("down")
    expect(page.locator(".strip.silent")).to_contain_text(re.compile(r"out of sync\d+ s ago"))
    page.locator(".chip", has_text="wins controller epoch").last.click()
    expect(page.locator(".inspector")).to_contain_text("is first, and so the controller")
    expect(status).to_contain_text("lost 0")


def test_a_topic_is_created_and_a_message_with_markup_is_sent_and_found_as_text(page, demo):
    page.get_by_role("link", name="Topics").click()
    press(page, "New topic")
    page.get_by_label("Name", exact=True).fill("bad name")
    press(page, "Create")
    expect(page.locator("dialog")).to_contain_text("illegal")
    page.get_by_label("Name", exact=True).fill("constructor")
    press(page, "Create")
    expect(page.locator("h1")).to_contain_text("constructor ● healthy")

    demo.kcat("-P", "-t", "constructor", stdin="hay\n" * 5)
    page.locator("main").get_by_role("link", name="Messages").click()
    press(page, "Send a message")
    page.get_by_label("Key").fill(MARKUP)
    page.get_by_label("Value").fill("the 针 in it")
    page.get_by_label("Headers").fill("<b>from</b>=a=b")
    press(page, "Send")
    expect(page.locator("tbody tr")).to_have_count(6)
    page.get_by_label("Containing").fill("针")
    press(page, "Find")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("td.payload")).to_have_text([MARKUP, "the 针 in it", "<b>from</b> = a=b"])
    expect(page.locator("main img, td b")).to_have_count(0)
    assert f"{MARKUP}|the 针 in it" in demo.kcat("-C", "-t", "constructor", "-e", "-f", "%k|%s\n")


def test_lag_grows_and_drains(page, demo):
    demo.post("topic/create", topic="lagging", partitions=1, replicas=3)
    page.get_by_label("Topic", exact=True).select_option("lagging")
    press(page, "Write")
    press(page, "Add a consumer")
    expect(page.locator(".marker.group")).to_contain_text("readers")
    press(page, "Remove a consumer")
    page.get_by_role("link", name="Groups").click()
    expect(page.locator("tr", has_text="readers")).to_contain_text("lag keeps growing")
    page.get_by_role("link", name="readers").click()
    lag = page.locator(".figure", has_text="Lag").locator("b")
    expect(lag).to_have_text(re.compile(r"^\d\d+$"))
    expect(page.locator(".chart polyline")).to_have_attribute("points", re.compile(r"(\S+ ){9}"))

    demo.post("demo/clients", action="stop_traffic")
    demo.post("demo/clients", action="add_reader", topic="lagging")
    expect(lag).to_have_text("0")
    expect(page.locator("h1")).not_to_contain_text("growing")


def test_markup_in_the_name_of_a_group_stays_text_and_is_quoted_for_the_shell(page, demo):
    demo.kcat("-P", "-t", "notes", stdin="one\n")
    demo.kcat("-G", MARKUP, "-o", "beginning", "-c", 1, "notes")
    expect(page.locator(".story")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Groups").click()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_contain_text(MARKUP)
    assert f"--group={MARKUP}" in shlex.split(page.locator(".command code").inner_text())
    expect(page.locator("main img")).to_have_count(0)
    assert page.title() == "zurau"


def test_a_lesson_is_given_in_the_page_and_shows_what_was_truncated(page):
    page.get_by_role("link", name="Lessons").click()
    page.locator("[data-lesson=unclean-election] button").click()
    for step, verdict in enumerate(["right", "wrong", "wrong", "right"], 1):
        expect(page.locator(".progress")).to_have_text(f"Step {step} of 4")
        page.locator(".choice").first.press("Enter")
        expect(page.locator(".choice").first).to_have_class(f"choice {verdict} chosen")
        if step == 1:  # The page can show as truncated only what it has shown as held.
            expect(page.locator("button.cell", has_text="9")).to_be_visible()
        press(page, "Next step" if step < 4 else "Recap")
    expect(page.locator(".lesson")).to_contain_text("Every claim was observed.")
    expect(page.locator("button.discarded")).to_have_text(["6", "7", "8", "9"])


def test_every_view_is_drawn_in_chinese(browser, demo):
    demo.kcat("-P", "-t", "notes", stdin="one\n")
    details = ["topic?topic=notes", "segments?topic=notes&partition=0&offset=0"]
    with visit(browser, demo.url, locale="zh-CN") as page:
        for view in VIEWS + details:
            page.goto(f"{demo.url}/#{view}")
            main = page.locator(f"main.view-{view.split('?')[0]}")
            expect(main).to_contain_text(re.compile("([\u4e00-\u9fff][^\u4e00-\u9fff]*){12}"))
        press(page, "EN")
        expect(main).to_contain_text("Its sparse index")


def test_the_printed_link_logs_one_browser_in(browser, demo, tmp_path):
    connect = demo.wait_for_log(r"^zookeeper\.connect=(.+)")[1]
    console = Console(tmp_path / "console.log")
    console.start("console", "--zookeeper", connect, "--listen", "127.0.0.1:0")
    link = console.link
    try:
        with visit(browser, link) as first:
            expect(first.locator(".broker")).to_have_count(3)
            assert "token" not in first.url
            first.reload()
            expect(first.locator(".broker")).to_have_count(3)

        with visit(browser, link) as second:
            expect(second.locator("main")).to_contain_text("This link has been used")
            expect(second.locator(".broker")).to_have_count(0)
            press(second, "中文")
            expect(second.locator("main")).to_contain_text("每个链接只能使用一次")
            # Pasted into the open tab, the next link does not load the page again.
            second.goto(wait_until(lambda: console.link != link and console.link, "the next link"))
            expect(second.locator(".broker")).to_have_count(3)
    finally:
        console.kill()


def test_logging_in_to_a_read_only_console(browser, demo, tmp_path):
    (password := tmp_path / "password").write_text("sesame\n")
    connect = demo.wait_for_log(r"^zookeeper\.connect=(.+)")[1]
    console = Console(tmp_path / "console.log")
    flags = ["--listen", "127.0.0.1:0", "--password-file", password, "--read-only"]
    console.start("console", "--zookeeper", connect, *flags)
    try:
        with visit(browser, console.url) as page:
            page.get_by_label("Password").fill("guess")
            press(page, "Log in")
            expect(page.locator("main")).to_contain_text("That is not the password.")
            page.get_by_label("Password").fill("sesame")
            press(page, "Log in")
            press(page, "Broker 1")
            expect(page.locator(".inspector")).to_contain_text("Broker epoch")
            expect(page.get_by_role("button", name="Kill")).to_have_count(0)

            saved = page.request.get(f"{console.url}/api/recording").text()
            (cookie,) = page.context.cookies()
            assert '"layout"' in recorded(saved)
            assert not re.search(f"sesame|{cookie['value']}", saved + recorded(saved))

            console.kill()
            expect(page.locator(".banners")).to_contain_text("The console does not answer")
            expect(page.locator(".broker")).to_have_count(3)
    finally:
        console.kill()
