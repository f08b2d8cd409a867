"""A broker's trace: what it tells of a record's way, and what it never tells."""

import json
import urllib.error
import urllib.request

import pytest

from harness import PATIENCE, Error, Record, batch
from harness.access import guarded_cluster, logged_in

HTTP = {"zurau.http.listener": "127.0.0.1:0"}
TRACING = HTTP | {"zurau.trace.enable": True}


def open_trace(broker):
    published, _ = broker.cluster.zk.get(f"/zurau/http/{broker.id}")
    return urllib.request.urlopen(f"http://{published.decode()}/trace", timeout=PATIENCE)


def batches(stream):
    return (json.loads(line[5:]) for line in stream if line.startswith(b"data:"))


def reports_so_far(broker):
    """All that the broker has kept, up to a request that marks the end."""
    with broker.wire("the-end") as wire:
        wire.call("Metadata", 1, topics=[])
    reports = []
    with open_trace(broker) as stream:
        for each in batches(stream):
            reports += [it["report"] | {"id": it["id"]} for it in each["reports"]]
            if any(it.get("peer") == "client:the-end" for it in reports):
                return reports
    raise AssertionError("the trace has ended")


def only(reports, kind, name):
    (found,) = (it for it in reports if (it["kind"], it["name"]) == (kind, name))
    return found


def test_there_is_no_trace_unless_it_is_asked_for(new_cluster):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        open_trace(new_cluster(size=1, settings=HTTP)[1])
    assert (refusal.value.code, b"zurau.trace.enable" in refusal.value.read()) == (404, True)


def test_a_write_is_traced_from_its_request_to_its_answer_at_both_replicas(new_cluster):
    cluster = new_cluster(size=2, settings=TRACING, controller=2)
    topic = cluster.create_topic(assignment=[[1, 2]])
    with cluster[1].wire("writer") as wire:
        assert wire.produce(topic, batch([b"a", b"b", b"c"])).error_code == Error.NONE
    leader, follower = reports_so_far(cluster[1]), reports_so_far(cluster[2])

    produce, append = only(leader, "request", "Produce"), only(leader, "log", "append")
    assert (produce["peer"], produce["fields"]["acks"]) == ("client:writer", -1)
    assert append["cause"] == {"report": produce["id"]}
    place = {"topic": topic, "partition": 0, "offset": 0, "last_offset": 2}
    assert append["fields"]["partitions"] == [place | {"leader_epoch": 0}]

    copy = only(follower, "log", "copy")
    assert copy["fields"]["partitions"] == [place]
    answers = (it for it in leader if it["kind"] == "answer")
    fetched = next(it for it in answers if it.get("correlation_id") == copy["cause"]["answer"])
    assert fetched["fields"]["partitions"][0].items() >= place.items()

    watermark, answer = only(leader, "log", "watermark"), only(leader, "answer", "Produce")
    proof = next(it for it in leader if it["id"] == watermark["cause"]["report"])
    assert (proof["peer"], proof["fields"]["partitions"][0]["offset"]) == ("broker:2", 3)
    order = [it["id"] for it in (produce, append, fetched, proof, watermark, answer)]
    assert order == sorted(order)

    # The controller's end of LeaderAndIsr names the write to ZooKeeper that came before it.
    told = only(leader, "request", "LeaderAndIsr")
    assert only(leader, "event", "leading")["cause"] == {"report": told["id"]}
    sent = (it for it in follower if it["kind"] == "sent")
    cause = next(it for it in sent if it["correlation_id"] == told["correlation_id"])["cause"]
    write = next(it for it in follower if it["id"] == cause["report"])
    assert (write["kind"], write["fields"]["partitions"][0]["leader"]) == ("znode", 1)


def test_records_logins_and_the_consoles_polls_are_left_out(new_cluster):
    cluster = guarded_cluster(new_cluster, 1, **TRACING, **{"zurau.http.allow.anonymous": True})
    cluster.start()
    topic = cluster.create_topic()
    credential = ["--entity-type", "users", "--entity-name", "carol"]
    cluster.tool("configs", "--alter", *credential, "--add-config", "SCRAM-SHA-256=[password=pw1]")
    with logged_in(cluster[1]) as wire:
        wire.call("Metadata", 1, topics=[])
    with cluster[1].wire() as wire:
        wire.produce(topic, batch([Record(key=b"the-key", value=b"the-value")]))
        wire.fetch(topic)
    with cluster[1].wire("zurau-console") as wire:
        wire.fetch(topic)

    reports = reports_so_far(cluster[1])

    text = json.dumps([it for it in reports if it["kind"] != "event"])
    assert only(reports, "answer", "Fetch")["fields"]["partitions"][0]["last_offset"] == 0
    for word in ("the-key", "the-value", "Sasl", "alice", "carol", "zurau-console", "127.0.0.1"):
        assert word not in text
    for word in ("alice-secret", "pw1", "stored_key", "salt="):
        assert word not in json.dumps(reports)
