"""The console's views of a cluster of Java brokers, in a browser."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from harness import batch, free_port, run, wait_until
from harness.classroom import Console, press, visit

from .java import Kind

ONLY_ZURAU = re.compile(r"only (a )?zurau brokers?", re.IGNORECASE)


@pytest.fixture(scope="module")
def cluster(mixed_cluster):
    # A frozen follower must stay in the ISR, and a leader stay where an election put it.
    settings = {"replica.lag.time.max.ms": 600_000, "auto.leader.rebalance.enable": False}
    return mixed_cluster([Kind.KAFKA] * 3, settings)


@contextlib.contextmanager
def console_of(cluster):
    process = Console(cluster.directory / "console.log")
    process.start("console", "--zookeeper", cluster.zookeeper_connect, "--listen", "127.0.0.1:0")
    try:
        yield process
    finally:
        process.kill()


@pytest.fixture(scope="module")
def console(cluster):
    with console_of(cluster) as process:
        yield process


@pytest.fixture
def page(browser, cluster, console):
    cluster.start()
    link = console.link
    with visit(browser, link) as page:
        expect(page.locator(".broker.good")).to_have_count(3)
        wait_until(lambda: console.link != link, "the next link")
        yield page


def show(page, view):
    page.goto(f"{page.url.partition('#')[0]}#{view}")


def confirm(page, name):
    press(page.locator("dialog"), name)
    expect(page.locator("dialog")).to_be_hidden()


def watch(page, topic):
    show(page, "live")
    page.get_by_label("Topic", exact=True).select_option(topic)


def test_the_live_view_shows_each_replicas_records_and_what_lies_above_the_watermark(page, cluster):
    topic = cluster.create_topic(assignment=[[1, 2, 3]])
    cluster.write(topic, [b"a", b"b", b"c"])
    watch(page, topic)
    expect(page.locator(".holder")).to_have_text(["1leader", "2in sync", "3in sync"])
    expect(page.locator("button.cell:not(.uncommitted)")).to_have_text(list("abc") * 3)
    expect(page.get_by_label("Broker 1", exact=True)).to_contain_text("controller")

    cluster[3].freeze()
    try:
        with cluster[1].wire() as wire:
            assert wire.produce(topic, batch([b"d", b"e"]), acks=1).base_offset == 3
        expect(page.locator(".strip .end")).to_have_text(["5", "5", "3"])
        expect(page.locator(".marker.watermark")).to_have_text("HW 3")
        expect(page.get_by_label("Broker 3", exact=True)).to_contain_text("silent")
        # Kafka gives these records to its followers alone, but they are known to be there.
        expect(page.locator(".strip .cell.uncommitted")).to_have_count(4)
        expect(page.locator(".replicas")).to_contain_text(ONLY_ZURAU)
    finally:
        cluster[3].thaw()
    expect(page.locator("button.cell:not(.uncommitted)")).to_have_text(list("abcde") * 3)
    page.get_by_label("Offset 4").last.click()
    expect(page.locator(".inspector")).to_contain_text(re.compile(r"Leader epoch0.*Valuee"))


def test_a_failover_is_told_from_zookeeper_and_leaders_are_moved_back(page, cluster):
    victim = cluster.controller()
    heir, third = (broker.id for broker in cluster.running() if broker is not victim)
    topic = cluster.create_topic(assignment=[[victim.id, heir, third]])
    watch(page, topic)
    expect(page.locator(".holder.leads b")).to_have_text(str(victim.id))

    victim.crash()
    story = page.locator(".story")
    expect(story).to_contain_text(f"The session of broker {victim.id} ends")
    # Kafka's new controller first writes that there is no leader, which the page may miss.
    expect(story).to_contain_text(re.compile(f"broker {heir} as leader|{victim.id} to {heir}"))
    expect(story).to_contain_text(f"names broker {cluster.controller().id}, in controller epoch 2")
    expect(page.locator(".holder.leads b")).to_have_text(str(heir))
    expect(page.get_by_label(f"Broker {victim.id}", exact=True)).to_contain_text("down")
    expect(page.locator(".broker .role:not(:empty)")).to_have_text("★ controller")
    expect(story.locator(".without-http")).to_contain_text(ONLY_ZURAU)

    def steps_back_to_the_victim():
        press(page, "One event back")
        return page.locator(".holder.leads b").all_inner_texts() == [str(victim.id)]

    wait_until(steps_back_to_the_victim, "the page to be rewound to before the failover")
    expect(story).not_to_contain_text(re.compile(f"broker {heir} as leader|{victim.id} to {heir}"))
    press(page, "Now")

    victim.start()
    cluster.wait_for_isr(topic, [1, 2, 3])
    # Kafka's controller hears of a leader's change to the ISR some seconds later.
    with cluster.controller().wire() as wire:
        wait_until(lambda: len(wire.topic_metadata(topic).partitions[0].isr_nodes) == 3, "the ISR")
    show(page, f"topic?topic={topic}")
    expect(page.locator("main")).to_contain_text("not preferred")
    press(page, "Preferred leaders")
    confirm(page, "Elect")
    expect(page.locator("main")).not_to_contain_text("not preferred")
    assert cluster.leader(topic) is victim


def test_a_topic_is_created_grown_configured_and_deleted(page, cluster):
    show(page, "topics")
    press(page, "New topic")
    page.get_by_label("Name", exact=True).fill("from-the-page")
    confirm(page, "Create")
    expect(page.locator("h1")).to_contain_text("from-the-page ● healthy")
    press(page, "Add partitions")
    confirm(page, "Change")
    expect(page.get_by_role("link", name="Segments")).to_have_count(4)
    assert len(cluster.assignment("from-the-page")) == 4

    cluster.write("from-the-page", [b"x"] * 7, partition=3)
    expect(page.locator("tr", has_text="7 · 7 · 7")).to_have_count(1)

    row = page.locator("tr", has=page.get_by_text("cleanup.policy", exact=True))
    row.get_by_role("button").click()
    page.locator("dialog input").fill("compact")
    confirm(page, "Change")
    expect(row).to_contain_text("compactits own")
    assert cluster.znode("/config/topics/from-the-page")["config"] == {"cleanup.policy": "compact"}

    press(page, "Delete")
    confirm(page, "Delete")
    expect(page.locator("h1")).to_have_text("Topics")
    expect(page.locator("main")).not_to_contain_text("from-the-page")
    assert cluster.znode("/brokers/topics/from-the-page") is None


def test_messages_are_sent_and_found_by_text_and_offset(page, cluster):
    topic = cluster.create_topic()
    run("kcat", "-b", cluster.bootstrap, "-P", "-z", "gzip", "-t", topic, stdin="hay\n" * 5)
    show(page, f"messages?topic={topic}")
    expect(page.locator("tbody tr")).to_have_count(5)
    press(page, "Send a message")
    page.get_by_label("Value").fill("the 针 in it")
    confirm(page, "Send")
    expect(page.locator("tbody tr")).to_have_count(6)
    assert cluster.values(topic)[-1] == "the 针 in it".encode()
    for search, found in {
        "filter=针": 1,
        "partition=0&offset=2": 4,
        "time=2020-01-01T00:00": 6,
    }.items():
        show(page, f"messages?topic={topic}&{search}")
        expect(page.locator("tbody tr")).to_have_count(found)


def test_a_groups_commits_and_lag_are_shown(page, cluster):
    topic = cluster.create_topic()
    cluster.write(topic, [b"x"] * 2)
    run("kcat", "-b", cluster.bootstrap, "-G", "readers", "-o", "beginning", "-e", topic)
    cluster.write(topic, [b"x"] * 9)
    show(page, "groups")
    page.get_by_role("link", name="readers").click()
    expect(page.locator(".figure", has_text="Lag").locator("b")).to_have_text("9")
    expect(page.locator("tr", has_text=f"{topic}-0").locator("td.number")).to_have_text(["2", "11"])
    watch(page, topic)
    expect(page.locator(".marker.group")).to_have_text("readers 2")


def test_the_znodes_of_java_brokers_are_shown(page, cluster):
    show(page, "znodes?path=/brokers/ids/2")
    expect(page.locator(".znode")).to_contain_text(f'"port":{cluster[2].port}')
    expect(page.locator(".znode")).to_contain_text("ephemeral")


def test_what_only_zurau_supplies_is_named(page, cluster):
    topic = cluster.create_topic()
    show(page, "brokers")
    expect(page.locator("tbody tr", has_text="● up")).to_have_count(3)
    expect(page.locator(".without-http")).to_contain_text("Brokers [1, 2, 3] do not")
    expect(page.locator(".panel", has_text="Bytes in")).to_contain_text(ONLY_ZURAU)
    watch(page, topic)
    press(page, "Message flow")
    expect(page.locator(".sequence")).to_contain_text(ONLY_ZURAU)
    show(page, f"segments?topic={topic}&partition=0&offset=0")
    expect(page.locator("main")).to_contain_text(ONLY_ZURAU)


def test_in_a_mixed_cluster_the_java_broker_is_named(browser, mixed_cluster):
    cluster = mixed_cluster([Kind.ZURAU, Kind.KAFKA], {"zurau.trace.enable": True}, start=False)
    cluster[1].settings["zurau.http.listener"] = f"127.0.0.1:{free_port()}"
    cluster.start(controller=1)
    topic = cluster.create_topic(assignment=[[1, 2]])
    with console_of(cluster) as console, visit(browser, console.link) as page:
        expect(page.locator(".story .without-http")).to_contain_text("Of brokers [2],")
        watch(page, topic)
        press(page, "Message flow")
        expect(page.locator(".sequence")).to_contain_text("What brokers [2] receive is missing")
        cluster.write(topic, [b"x"])
        expect(page.locator(".sequence")).to_contain_text("Produce")
        show(page, f"segments?topic={topic}&partition=0&broker=1")
        expect(page.locator("main")).to_contain_text(f"{0:020}.log")
        show(page, f"segments?topic={topic}&partition=0&broker=2")
        expect(page.locator("main")).to_contain_text(ONLY_ZURAU)
