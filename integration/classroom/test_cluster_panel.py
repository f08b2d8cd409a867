"""The cluster's panel in a browser: the ensemble, slow links, emptied disks and five brokers."""

import pytest
from playwright.sync_api import expect

from harness.classroom import Demo, chromium, press, visit

# The texts of the panel that reach out of the box that is drawn around them.
OVERFLOWING = """() => [...document.querySelectorAll(".cluster :is(.broker, .server, .zookeeper)")]
    .filter((box) => {
        const text = new Range();
        text.selectNodeContents(box);
        const [inner, outer] = [text.getBoundingClientRect(), box.getBoundingClientRect()];
        const isWider = (it) => it.scrollWidth > it.clientWidth + 1;
        return [box, ...box.children].some(isWider) || inner.bottom > outer.bottom + 1;
    })
    .map((box) => box.textContent)"""


@pytest.fixture
def page(tmp_path):
    demo = Demo(tmp_path / "demo.log")
    try:
        demo.start("--port", 0, "--ensemble")
        with chromium() as browser, visit(browser, demo.url) as page:
            yield page
    finally:
        demo.kill()


def test_the_new_faults_are_injected_from_the_page_and_shown_legibly(page):
    def servers(word):
        return page.locator(".server", has_text=word)

    def node(broker):
        return page.locator(".node", has=page.get_by_label(f"Broker {broker}", exact=True))

    expect(servers("follower")).to_have_count(2)
    for count in (4, 5):
        press(page, "Add a broker")
        expect(page.locator(".broker.good")).to_have_count(count)

    press(page, "Broker 4")
    press(page, "Slow to peers")
    expect(node(4).locator(".wire")).to_have_text(["", "+300 ms"])
    expect(page.get_by_role("button", name="Empty disk")).to_be_disabled()
    press(page, "Kill")
    press(page, "Empty disk")
    expect(node(4)).to_contain_text("emptied")

    page.locator("button.zookeeper").click()
    leader = servers("leader").inner_text()[0]
    press(page, "Kill the leader")
    expect(servers("down")).to_contain_text(leader)
    expect(servers("leader")).to_have_count(1)
    press(page, "Kill the quorum")
    expect(servers("no quorum")).to_have_count(1)
    expect(page.get_by_role("button", name="Kill the leader")).to_be_disabled()

    expect(page.get_by_label("Broker 5", exact=True)).to_be_in_viewport(ratio=1)
    for width, height in [(360, 740), (1280, 720)]:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(OVERFLOWING) == []

    press(page, "Start those that are down")
    expect(servers("follower")).to_have_count(2)
    press(page, "Broker 4")
    press(page, "Heal")
    press(page, "Start")
    expect(node(4)).to_have_text("4● up")
