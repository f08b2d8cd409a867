"""The recording: rewinding the live page, a lesson's pictures, and the page that is saved."""

import contextlib
import re
from http.client import HTTPConnection
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness import ZURAU, run, wait_until
from harness.classroom import Demo, drawn, misfits, press, replay, visit

PANELS = [".status", ".cluster", ".picture", ".timeline", "aside", ".player time", ".caption"]
VIEWS = ["lessons", "brokers", "topics", "topic?topic=wide", "messages?topic=prices", "groups"]
VIEWS += ["group?name=shop", "segments?topic=long&partition=0&offset=44", "znodes"]
PROJECTOR, PHONE = (1280, 720), (360, 740)
# The widest font that a reader is likely to have.
DEJAVU = "font-family: 'DejaVu Sans', sans-serif; --mono: 'DejaVu Sans Mono'"


@pytest.fixture(scope="module")
def demo(tmp_path_factory, zookeeper):
    process = Demo(tmp_path_factory.mktemp("demo") / "demo.log")
    flags = ["--brokers", 5, "--lesson", Path(__file__).with_name("pictures.toml")]
    process.start("--port", 0, "--zookeeper", f"{zookeeper.address}/recording", *flags)
    yield process
    process.kill()


def key(page, name):
    """Presses a key, and gives what each panel then holds."""
    page.keyboard.press(name)
    drawn(page)
    read = "all => all.map((it) => document.querySelector(it).textContent)"
    return dict(zip(PANELS, page.evaluate(read, PANELS), strict=True))


def steps_until(page, name, panel, pattern):
    """What the panels hold after each press of a key, until one of them matches."""
    seen = [key(page, name)]
    while not re.search(pattern, seen[-1][panel]):
        seen.append(key(page, name))
        assert len(seen) < 400, [it[".caption"] for it in seen]
    return seen


def misfits_on_any_screen(page):
    assert "DejaVu Sans" in run("fc-list", ":", "family").stdout
    found = []
    for (width, height), font in [(PHONE, DEJAVU), (PROJECTOR, DEJAVU), (PROJECTOR, "")]:
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("font => { document.body.style.cssText = font }", font)
        for language in ["中文", "EN"]:
            page.locator(".languages button", has_text=language).dispatch_event("click")
            found += [f"{width} px, {language}, {font[:24]}: {it}" for it in misfits(page)]
    return found


def test_a_recorded_failover_is_stepped_from_the_kill_to_the_first_write_and_back(
    browser, zookeeper, tmp_path
):
    file, connect = tmp_path / "failover.html", f"{zookeeper.address}/recorded"
    flags = ["--auto", "--record", file, "--zookeeper", connect]
    run("env", f"TMPDIR={tmp_path}", ZURAU, "lesson", "controller-failover", *flags, timeout=240)
    assert file.stat().st_size < 2_000_000

    with replay(browser, file) as page:
        steps_until(page, "PageDown", "aside", "Kill both in one")
        press(page, "Message flow")
        kill = steps_until(page, "Shift+ArrowRight", ".caption", "is killed")[-1]
        victim, epoch = re.search(r"(\d) · controller epoch (\d+)", kill[".status"]).groups()
        assert f"Broker {victim} is killed" in kill[".caption"]
        stops = [kill, *steps_until(page, "ArrowRight", ".caption", "✓ wins")]
        stops += steps_until(page, "ArrowRight", ".caption", "Produce answer.*✓ acknowledged")

        def first(pattern, after):
            captions = [it[".caption"] for it in stops]
            places = [n for n, it in enumerate(captions) if n > after and re.search(pattern, it)]
            assert places, "\n".join([pattern, *captions])
            return places[0]

        elected = rf"stock-\d: leader (?!{victim})\d, leader epoch 1"
        expired = first(f"The session of broker {victim} ends", after=0)
        won = first("create /controller.*✓ wins", after=expired)
        written = first(f"write state.*{elected}", after=won)
        first(f"LeaderAndIsr controller epoch.*{elected}", after=written)
        updated = first(f"UpdateMetadata controller epoch.*{elected}", after=written)
        first(f"traffic · Metadata answer.*{elected}", after=updated)
        assert any(re.search("/controller.*✕ (loses|already)", it[".caption"]) for it in stops)
        # No panel tells of the winner before the race is won.
        successor = f"controller epoch {int(epoch) + 1}"
        assert not any(successor in it[".status"] for it in stops[:won])
        assert any("No controller" in it[".status"] for it in stops[:won])
        assert successor in stops[written][".status"]

        assert [key(page, "ArrowLeft") for _ in stops[1:]] == stops[-2::-1]
        press(page, "Replicas")
        before = key(page, "Shift")
        after = steps_until(page, "ArrowRight", ".picture", "Leader epoch 1")
        assert "Leader epoch 0" in before[".picture"]
        assert [key(page, "ArrowLeft") for _ in after][-1] == before

        assert not misfits_on_any_screen(page)
        press(page, "中文")
        expect(page.locator(".caption")).to_have_text(f"broker {victim} 被杀掉。")
        expect(page.locator(".lesson")).to_contain_text("杀掉身兼二职的 broker")


@pytest.fixture(scope="module")
def saved(browser, demo, tmp_path_factory):
    """The lesson of all pictures is given in the page, which is then saved by its button."""
    demo.post("topic/create", topic="earlier", partitions=1, replicas=1)
    demo.post("topic/delete", topic="earlier")
    wait_until(lambda: "topic_gone" in str(demo.pushed("events")), "an event before the lesson")
    file = tmp_path_factory.mktemp("saved") / "pictures.html"
    with visit(browser, demo.url) as page:
        expect(page.locator(".timeline")).to_contain_text("topic deleted")
        demo.post("demo/lesson", action="begin", name="pictures.toml")
        press(page, "Run this step")
        expect(page.locator(".caption")).to_contain_text("stays until the next step")
        expect(page.locator(".timeline")).not_to_contain_text("topic deleted")

        # The step's moment stays although the log grows, until the present is asked for.
        with visit(browser, demo.url) as other:
            press(other, "Now")
            demo.kcat("-P", "-t", "wide", "-p", 0, stdin="104\n")
            expect(other.locator("button.cell", has_text="104")).to_have_count(3)
        expect(page.locator("button.cell", has_text="101")).to_have_count(3)
        expect(page.locator("button.cell", has_text="104")).to_have_count(0)

        for _ in range(8):
            press(page, "Next step")
            expect(page.get_by_role("button", name="Run this step")).to_be_visible()
            if page.get_by_role("heading", name="Keys").count():
                expect(page.locator(".picture")).to_contain_text("old")
            press(page, "Run this step")
        expect(page.locator(".diagram")).to_contain_text("acknowledged")
        press(page, "Recap")
        with page.expect_download() as download:
            page.get_by_role("link", name="Save").click()
        assert download.value.suggested_filename == "pictures.html"
        download.value.save_as(file)
    demo.post("demo/lesson", action="end")
    return file


def answers(page):
    """Goes to the moment of each step's answer, from the first step's question."""
    for _ in range(9):
        key(page, "PageDown")
        yield page.locator(".picture")
        key(page, "PageDown")


def test_each_step_of_a_saved_lesson_shows_its_own_picture(browser, saved):
    with replay(browser, saved) as page:
        expect(page.locator(".lesson h2")).to_have_text("Every picture </script><!--")
        step = answers(page)

        picture = next(step)
        expect(picture.locator(".name")).to_have_text(["wide-0", "wide-1", "wide-2"])
        cells = ["101", "102", "WWW"] * 3 + ["301"] * 3
        expect(picture.locator("button.cell")).to_have_text(cells)

        expect(next(step).locator(".sought")).to_have_text("44")
        offsets = picture.locator("button.cell").evaluate_all("all => all.map(it => it.ariaLabel)")
        assert offsets == [f"Offset {offset}" for offset in range(38, 50)]

        expect(next(step).locator("li.found")).to_contain_text("00000000000000000030.log30–59")
        expect(picture.locator("tr.found").last).to_contain_text("44")
        expect(picture.locator(".unflushed")).to_contain_text("KiB")

        expect(next(step).locator("h3")).to_have_text([".timeindex", ".index", ".log"])
        found = picture.locator("tr.found")
        assert 30 < int(found.first.locator("td").last.inner_text()) < 44
        expect(found.last.locator("td").first).to_have_text("44")

        markup = "</script><img src=x onerror=alert(1)>"
        rows = ["0teaoldcompacted away", f"1<!--{markup}", "2teanew", "3egglast"]
        expect(next(step).locator("tbody tr")).to_have_text(rows)
        expect(page.locator("main img")).to_have_count(0)

        expect(next(step).locator(".members li")).to_have_text(["C1 wide-0 wide-1", "C2 wide-2"])
        expect(picture.locator("tr", has_text="wide-0")).to_have_text("wide-0C1440")
        expect(picture.locator("tr", has_text="prices-0")).to_have_text("prices-0––44")

        expect(next(step)).to_contain_text("shop, wide-0committed offset 4")
        expect(next(step).locator("figcaption").last).to_have_text("left for shop1,000")
        expect(next(step)).to_contain_text("The way of wide-2, offset 1")


def test_a_saved_page_describes_whatever_is_clicked(browser, saved):
    with replay(browser, saved) as page:
        next(answers(page))
        press(page, "Broker 2")
        expect(page.locator("aside")).to_contain_text("Broker epoch")
        for things in ["button.zookeeper", "button.cell", "button.chip"]:
            before = key(page, "Shift")["aside"]
            page.locator(things).last.click()
            assert key(page, "Shift")["aside"] != before


def test_nothing_clips_or_overlaps_in_any_picture(browser, saved):
    with replay(browser, saved) as page:
        found = {step: misfits_on_any_screen(page) for step, _ in enumerate(answers(page), 1)}
        assert not any(found.values()), found
        # The measuring can fail.
        page.evaluate("document.querySelector('#app').style.cssText = 'letter-spacing: 30rem'")
        assert misfits(page)


@pytest.mark.usefixtures("saved")
def test_nothing_clips_or_overlaps_in_any_view(browser, demo):
    with visit(browser, demo.url) as page:
        page.get_by_label("Topic", exact=True).select_option("wide")
        demo.post("demo/clients", action="add_reader", topic="wide")
        demo.post("demo/fault", fault="kill", broker=2)
        expect(page.locator(".strip.silent")).to_contain_text("out of sync")
        press(page, "Broker 2")
        found = {"live": misfits_on_any_screen(page)}
        press(page, "Message flow")
        found["messages"] = misfits_on_any_screen(page)
        press(page, "Replicas")
        press(page, "Start")
        expect(page.get_by_role("button", name="Broker 2", exact=True)).to_contain_text("up")
        for view in VIEWS:
            page.goto(f"{demo.url}/#{view}")
            expect(page.locator(f"main.view-{view.split('?')[0]} .panel").first).to_be_visible()
            expect(page.locator("main")).not_to_contain_text("Loading")
            found[view] = misfits_on_any_screen(page)
    demo.post("demo/clients", action="remove_reader")
    assert not any(found.values()), found


def test_a_live_page_stops_time_steps_scrubs_and_plays(browser, demo):
    demo.post("topic/create", topic="__proto__", partitions=1, replicas=3)
    with visit(browser, demo.url) as page:
        page.get_by_label("Topic", exact=True).select_option("__proto__")
        press(page, "Write")
        expect(page.locator("button.cell").nth(6)).to_be_visible()
        leader = page.locator(".holder.leads b").inner_text()
        page.locator("button.zookeeper").click()
        demo.post("demo/fault", fault="kill", broker=int(leader))
        expect(page.locator(".picture")).to_contain_text("Leader epoch 1")
        page.locator(".brand").focus()
        paused = key(page, " ")

        # While time stands, the page asks for nothing, and neither ages nor counts move on.
        asked = []
        page.on("request", lambda it: asked.append(it.url))
        start = demo.pushed("vitals")["now_ms"]
        wait_until(lambda: demo.pushed("vitals")["now_ms"] > start + 1500, "time to pass")
        assert key(page, "Shift") == paused
        assert [url for url in asked if "/api/stream" not in url] == []
        expect(page.get_by_role("button", name="Pause")).to_have_count(0)

        back = steps_until(page, "ArrowLeft", ".caption", f"Broker {leader} is killed")
        expect(page.locator(".holder.leads b")).to_have_text(leader)
        expect(page.locator(".picture")).not_to_contain_text("Leader epoch 1")
        # A page that opens only now has the same past.
        with visit(browser, demo.url) as late:
            late.locator("button.zookeeper").click()
            late.locator(".brand").focus()
            assert steps_until(late, "ArrowLeft", ".caption", "is killed")[-1] == back[-1]

        def seconds():
            return float(page.locator(".player time").inner_text().split()[0])

        killed = seconds()
        page.get_by_label("Speed").select_option("0.01")
        press(page, "Play")
        wait_until(lambda: seconds() > killed, "the recording to play")
        press(page, "Stop time")
        assert seconds() < killed + 1
        page.get_by_label("Position in the recording").fill(str(round(killed * 1000) - 1))
        expect(page.get_by_label(f"Broker {leader}", exact=True)).to_contain_text("up")

        key(page, "End")
        press(page, "Pause")
    demo.post("demo/fault", fault="start", broker=int(leader))


def test_many_streams_cause_no_more_polling_than_one(demo):
    demo.post("topic/create", topic="watched", partitions=1, replicas=1)

    def leader():
        return demo.pushed("layout")["topics"].get("watched", {}).get("0", {}).get("leader")

    broker = str(wait_until(leader, "the topic to have a leader"))
    address = demo.pushed("layout")["brokers"][broker]["http"]

    def asked():
        with contextlib.closing(HTTPConnection(address["host"], address["port"])) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
        return int(re.search(r'_count\{api="ListOffsets"\} (\d+)', page)[1])

    with contextlib.ExitStack() as streams:
        for _ in range(100):
            stream = streams.enter_context(demo.request("/api/stream?topic=watched"))
            while not stream.readline().startswith(b"event: replica"):
                pass
        before, start = asked(), demo.pushed("vitals")["now_ms"]
        wait_until(lambda: demo.pushed("vitals")["now_ms"] > start + 1000, "time to pass")
        count, elapsed = asked() - before, demo.pushed("vitals")["now_ms"] + 2000 - start
    # One poller asks twice in 120 ms, and a hundred would ask two hundred times.
    assert 0 < count < 5 * elapsed / 120
    assert demo.request("/api/stream?recording=soon").status == 422
