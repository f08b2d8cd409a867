"""The sequence view: real messages in their true order, in a saved page and in the live one."""

import json
import re

import pytest
from playwright.sync_api import expect

from harness import run, wait_until, zurau
from harness.classroom import Console, Demo, drawn, misfits, recorded, replay, visit

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def demo(tmp_path, zookeeper):
    process = Demo(tmp_path / "demo.log")
    process.start("--port", 0, "--zookeeper", f"{zookeeper.address}/{tmp_path.name}")
    yield process
    process.kill()


def create_topic(demo, replicas):
    assignment = ":".join(map(str, replicas))
    create = ["--create", "--topic", "orders", "--replica-assignment", assignment]
    zurau("topics", "--bootstrap-server", demo.bootstrap, *create)


def save(demo):
    return demo.request("/api/recording").read().decode()


def items(html, part):
    frames = (json.loads(line) for line in recorded(html).splitlines()[2:] if line)
    return [payload for _, _, name, _, payload in frames if name == part]


def save_when(demo, what, holds):
    """The saved page, once its messages have something."""
    return wait_until(lambda: holds(items(html := save(demo), "messages")) and html, what)


def acknowledgements(messages):
    answers = (it for it in messages if (it["kind"], it["name"]) == ("answer", "Produce"))
    return [it for it in answers if it["fields"]["partitions"][0]["error"] == "NONE"]


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def assert_in_order(lines, patterns):
    rest = iter(lines)
    for pattern in patterns:
        assert any(re.search(pattern, line) for line in rest), f"{pattern}\n" + "\n".join(lines)


def test_a_saved_failover_is_stepped_from_the_kill_to_the_first_acknowledged_write(
    browser, demo, tmp_path
):
    victim = demo.pushed("layout")["controller"]["broker"]
    leader, other = sorted({1, 2, 3} - {victim})
    create_topic(demo, [victim, leader, other])
    demo.post("demo/clients", action="start_traffic", topic="orders", acks_all=True)
    save_when(demo, "a first write", acknowledgements)
    demo.post("demo/fault", fault="kill", broker=victim)
    html = save_when(
        demo,
        "a write to the new leader",
        lambda all: any(it["from"] == f"broker:{leader}" for it in acknowledgements(all)),
    )
    (file := tmp_path / "failover.html").write_text(html)

    messages = items(html, "messages")
    assert all(it.get("cause", 0) < it["id"] for it in messages)
    assert not [it for it in messages if it["from"] == "client:zurau-console"]
    by_id = {it["id"]: it for it in messages}
    effect, chain = next(it for it in reversed(messages) if it["name"] == "leading"), []
    while effect := by_id.get(effect.get("cause")):
        chain.append(effect["name"])
    assert chain == ["LeaderAndIsr", "set", "read", "create", "deleted", "controller_vacant"]

    # The timeline, too, has the write to ZooKeeper before the broker that acts on it.
    time_of = {it["event"]["kind"]: it["event"]["time_ms"] for it in items(html, "events")}
    story = [
        "controller_vacant",
        "controller_chosen",
        "became_controller",
        "leader_moved",
        "leading",
    ]
    assert sorted(story, key=time_of.get) == story

    with replay(browser, file) as page:
        press(page, "Message flow")
        page.keyboard.press("Home")
        stops = []
        while not (stops and re.search(f"^Broker {leader} → .*acknowledged", stops[-1][0])):
            assert len(stops) < len(messages)
            page.keyboard.press("ArrowRight")
            drawn(page)
            stops.append((page.inner_text(".player .caption"), page.text_content(".top .status")))
        assert_in_order(
            [f"{caption} | {status}" for caption, status in stops],
            [
                f"Broker {victim} is killed.*Controller {victim}",
                f"session of broker {victim} ends",
                r"ZooKeeper → Broker \d · Watch /controller was deleted \|.*No controller",
                rf"create /controller.*controller epoch 2, ✓ wins \|.*Controller (?!{victim})",
                f"ZooKeeper · write state orders-0: leader {leader}, leader epoch 1",
                f"→ Broker {leader} · LeaderAndIsr.*orders-0: leader {leader}",
                f"Broker {leader} is told to lead orders-0",
                f"Broker {leader} · Leader appends.*leader epoch 1",
                f"Broker {other} · Follower appends",
                "High watermark",
                "acknowledged",
            ],
        )
        captions = [caption for caption, _ in stops]
        assert_in_order(captions, ["✓ wins", "/controller.*✕ (loses|already taken)"])
        # A new controller sends UpdateMetadata first, so the client may hear before the leader.
        client = [
            f"write state orders-0: leader {leader}",
            f"UpdateMetadata.*orders-0: leader {leader}",
            f"→ traffic · Metadata answer.*orders-0: leader {leader}",
            f"traffic → Broker {leader} · Produce acks=all",
            "acknowledged",
        ]
        assert_in_order(captions, client)
        heads = "(all) => all.map((it) => getComputedStyle(it, '::after').backgroundColor)"
        colours = page.locator(".lifelines i:not(.to-self)").evaluate_all(heads)
        assert colours
        assert "rgba(0, 0, 0, 0)" not in colours
        assert not misfits(page)


def test_one_record_of_another_client_is_followed_and_many_clients_share_a_lane(browser, demo):
    create_topic(demo, [1, 2, 3])
    for number in range(6):
        demo.kcat("-P", "-t", "orders", "-X", f"client.id=writer-{number}", stdin="first\n")
    demo.kcat("-P", "-t", "orders", "-X", f"client.id={MARKUP}", "-X", "acks=all", stdin="last\n")
    read = ["-C", "-t", "orders", "-o", 6, "-c", 1, "-X", "client.id=reader"]
    assert run("kcat", "-b", demo.bootstrap, *read).stdout == "last\n"

    with visit(browser, demo.url) as page:
        press(page, "Message flow")
        press(page, "All traffic")
        rows = page.locator(".diagram li")
        expect(rows.last).to_be_visible()
        expect(page.get_by_label("Broker 1 → reader").last).to_be_attached()
        expect(page.locator(".parties .is-client")).to_have_count(4)
        append = rows.filter(has_text="Leader appends orders-0: offset 6")
        append.get_by_role("button", name="Follow").click()

        expect(page.locator(".sequence h3")).to_have_text("The way of orders-0, offset 6")
        expect(rows).to_have_count(11)
        way = rows.evaluate_all(
            "(all) => all.map((it) => `${it.children[1].ariaLabel} ${it.children[2].innerText}`)"
        )
        for follower in ("Broker 2", "Broker 3"):
            steps = [
                f"{re.escape(MARKUP)} → Broker 1 Produce acks=all",
                "Broker 1 Leader appends",
                f"Broker 1 → {follower} Fetch answer orders-0: offset 6",
                f"{follower} Follower appends",
                f"{follower} → Broker 1 Fetch orders-0: from offset 7",
                "High watermark orders-0: 6 → 7",
                "Produce answer orders-0: offset 6, ✓ acknowledged",
                "Broker 1 → reader Fetch answer orders-0: offset 6",
            ]
            assert_in_order(way, steps)
        expect(page.locator(".sequence img")).to_have_count(0)

        press(page, "中文")
        expect(rows.filter(has_text="✓ 已确认")).to_have_count(1)
        assert not misfits(page)
        page.set_viewport_size({"width": 360, "height": 740})
        assert not misfits(page)


def test_without_tracing_the_view_says_what_it_needs(browser, new_cluster, tmp_path):
    cluster = new_cluster(size=1, settings={"zurau.http.listener": "127.0.0.1:0"})
    console = Console(tmp_path / "console.log")
    console.start("console", "--zookeeper", cluster.zookeeper_connect, "--listen", "127.0.0.1:0")
    try:
        with visit(browser, console.link) as page:
            press(page, "Message flow")
            expect(page.locator(".sequence")).to_contain_text(
                "Only zurau brokers can supply this view, and only with zurau.trace.enable=true"
            )
    finally:
        console.kill()
