"""Who may read the metrics and the HTTP listener's other pages, with and without TLS."""

import base64
import json
import re
import ssl
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness import PATIENCE, Error, free_port, wait_until, zurau
from harness.access import AUTHORIZER, Acl, guarded_cluster, login_address, login_settings, set_acls
from harness.certificates import Authority
from harness.classroom import Console
from harness.coordinators import started_producer
from harness.monitoring import HTTP, http_address, metrics, samples

PAGES = ["/decisions", "/partitions/secret-topic/0", "/partitions/secret-topic/0/segments"]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def tls(authority):
    return {
        "zurau.http.listener": "https://127.0.0.1:0",
        "ssl.keystore.location": authority.issue("broker").pem(),
        "ssl.keystore.type": "PEM",
    }


@pytest.fixture(scope="module")
def guarded(new_module_cluster, tls):
    """Has TLS, SASL and ACLs. Alice may describe the cluster, and Bob only a topic."""
    cluster = guarded_cluster(new_module_cluster, 1, **tls)
    cluster.start()
    cluster.write(cluster.create_topic("secret-topic"), [b"x"])
    topics = [Acl("All", "Topic", "*", user) for user in ("alice", "bob")]
    set_acls(cluster[1], Acl("Describe"), *topics)
    return cluster


def ask(broker, path, login=None, authority=None, holder=None):
    """The status and, unless it is a stream, the text. With an authority it uses TLS."""
    context = authority and ssl.create_default_context(cafile=authority.certificate)
    if context:
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if holder:
        context.load_cert_chain(holder.pem())
    headers = {"Authorization": b"Basic " + base64.b64encode(login.encode())} if login else {}
    url = f"{'https' if context else 'http'}://{http_address(broker)}{path}"
    try:
        request = urllib.request.Request(url, headers=headers)
        with urllib.request.urlopen(request, timeout=PATIENCE, context=context) as answer:
            return answer.status, "" if path == "/decisions" else answer.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def settings_file(directory, authority, user):
    trust = {"ssl.truststore.location": authority.certificate, "ssl.truststore.type": "PEM"}
    file = directory / f"{user}.properties"
    file.write_text("".join(f"{k}={v}\n" for k, v in (login_settings(user) | trust).items()))
    return file


@pytest.mark.parametrize("guard", ["acls", "sasl", "certificates"])
def test_by_default_a_guarded_cluster_shows_no_name_without_a_login(
    new_cluster, authority, tls, guard
):
    settings, protocol = {
        "acls": ({"authorizer.class.name": AUTHORIZER, "super.users": "User:ANONYMOUS"}, None),
        "sasl": ({"sasl.enabled.mechanisms": "SCRAM-SHA-256"}, "SASL_PLAINTEXT"),
        "certificates": (
            {"ssl.client.auth": "required", "ssl.truststore.type": "PEM"}
            | {"ssl.truststore.location": authority.certificate, **tls},
            "SSL",
        ),
    }[guard]
    cluster = new_cluster(1, settings | HTTP, start=False)
    broker = cluster[1]
    broker.settings["listeners"] += f",{protocol}://127.0.0.1:{free_port()}" if protocol else ""
    cluster.start()
    cluster.write(cluster.create_topic("secret-topic"), [b"x"])

    status, page = ask(broker, "/metrics")
    assert (status, samples(page)["names_withheld"], samples(page)["leaders"]) == (200, 1, 1)
    labels = {label for series in samples(page) for label in re.findall(r'(\w+)="', series)}
    assert labels <= {"api", "error", "phase", "le", "broker", "version", "follower", "outcome"}
    assert [ask(broker, path)[0] for path in [*PAGES, "/live", "/ready"]] == [401] * 3 + [200] * 2

    broker.settings["zurau.http.allow.anonymous"] = True
    broker.restart()
    wait_until(lambda: "secret-topic" in ask(broker, "/metrics")[1], "the names")


def test_a_login_needs_the_right_password_and_the_right_to_describe(guarded, authority):
    broker = guarded[1]
    for path in ["/metrics", *PAGES]:
        assert ask(broker, path, "alice:alice-secret", authority)[0] == 200
        assert ask(broker, path, "bob:bob-secret", authority)[0] == 403
        assert ask(broker, path, "alice:bob-secret", authority)[0] == 401
    for login in ["ANONYMOUS:", "alice:", "alice"]:
        assert ask(broker, "/metrics", login, authority)[0] == 401
    counted = samples(ask(broker, "/metrics", "alice:alice-secret", authority)[1])
    assert counted['topic_produced_records_total{topic="secret-topic"}'] == 1
    assert counted['user_failed_logins_total{listener="HTTP",user="alice"}'] == 5


def test_a_listener_with_tls_answers_only_health_checks_without_it(guarded):
    statuses = [ask(guarded[1], it, "alice:alice-secret")[0] for it in ["/metrics", *PAGES]]
    assert statuses == [426] * 4
    assert ask(guarded[1], "/ready") == (200, "ready\n")


def test_invented_users_cannot_crowd_out_one_that_keeps_failing(new_cluster):
    settings = HTTP | {"connection.failed.authentication.delay.ms": 0}
    cluster = guarded_cluster(
        new_cluster, 1, **settings, **{"super.users": "User:ANONYMOUS;User:bob"}
    )
    cluster.start()
    for login in ["alice:wrong"] * 2 + [f"user-{each}:wrong" for each in range(150)]:
        assert ask(cluster[1], "/metrics", login)[0] == 401
    counted = samples(ask(cluster[1], "/metrics", "bob:bob-secret")[1])
    assert sum(name.startswith("user_failed_logins") for name in counted) == 100
    assert counted['user_failed_logins_total{listener="HTTP",user="alice"}'] == 2
    assert counted["failed_logins_total"] == 152


def test_a_client_certificate_is_a_login(new_cluster, authority, tls):
    own = {"client.auth": "requested", "truststore.type": "PEM"}
    own["truststore.location"] = authority.certificate
    broker = new_cluster(1, tls | {f"listener.name.http.ssl.{k}": v for k, v in own.items()})[1]
    assert ask(broker, "/decisions", authority=authority)[0] == 401
    assert ask(broker, "/decisions", None, authority, authority.issue("prometheus"))[0] == 200


def test_an_open_cluster_can_give_the_listener_users_of_its_own(new_cluster):
    module = "org.apache.kafka.common.security.plain.PlainLoginModule required"
    own = {
        "sasl.enabled.mechanisms": "PLAIN",
        "plain.sasl.jaas.config": f'{module} user_eve="e:1";',
    }
    broker = new_cluster(1, HTTP | {f"listener.name.http.{k}": v for k, v in own.items()})[1]
    assert [ask(broker, "/decisions", it)[0] for it in (None, "eve:e", "eve:e:1")] == [
        401,
        401,
        200,
    ]


def test_the_tools_log_in_as_their_settings_say(guarded, authority, tmp_path):
    def tool(user, *arguments):
        file = settings_file(tmp_path, authority, user)
        target = ["--bootstrap-server", login_address(guarded[1]), "--command-config", file]
        return zurau(*arguments, *target, check=False)

    assert "secret-topic" in tool("alice", "top", "--count", 1, "--interval", 1).stdout
    assert "in the keystore of HTTP on broker 1 expires" in tool("alice", "status").stdout
    refused = tool("bob", "top", "--count", 1)
    assert (refused.returncode, refused.stdout) == (1, "") and "needs an ACL" in refused.stderr
    assert "no warnings without an ACL" in tool("bob", "status").stdout

    producer = started_producer(guarded)
    producer.add("secret-topic")
    assert producer.produce("secret-topic", b"undecided") == Error.NONE
    flags = ["--command-config", settings_file(tmp_path, authority, "alice"), "--output", "json"]
    [explained] = json.loads(guarded.zookeeper_tool("explain", "secret-topic", *flags).stdout)
    # Only the HTTP listener knows the producer.
    assert explained["open_transactions"][0]["producer_id"] == producer.producer_id


def test_the_console_reads_a_listener_with_tls_and_a_login(guarded, authority, tmp_path):
    console, file = Console(tmp_path / "console.log"), settings_file(tmp_path, authority, "alice")
    try:
        target = ["--zookeeper", guarded.zookeeper_connect, "--command-config", file]
        console.start("console", *target, "--listen", "127.0.0.1:0")
        wait_until(lambda: console.pushed("vitals")["brokers"].get("1", {}).get("metrics"))
        assert console.get("topic/segments", topic="secret-topic", partition=0, broker=1)[
            "segments"
        ]
    finally:
        console.kill()


def open_transaction(cluster):
    topic, producer = cluster.create_topic(), started_producer(cluster, timeout_ms=600_000)
    producer.add(topic)
    assert producer.produce(topic, b"undecided") == Error.NONE
    return topic


def test_a_transaction_that_a_user_may_not_see_hangs_only_past_the_longest_timeout(
    new_cluster, authority, tmp_path
):
    cluster = guarded_cluster(new_cluster, 1, **HTTP, **{"zurau.http.allow.anonymous": True})
    cluster.start()
    open_transaction(cluster)
    file = settings_file(tmp_path, authority, "alice")

    def warned():
        wait_until(lambda: metrics(cluster[1])["oldest_transaction_seconds"] >= 5, "it to age")
        target = ["--bootstrap-server", login_address(cluster[1]), "--command-config", file]
        status = json.loads(zurau("status", *target, "--max-lag", 1, "--output", "json").stdout)
        return [it["kind"] for it in status["warnings"] if "transaction" in it["kind"]]

    set_acls(cluster[1], Acl("Describe"), Acl("DescribeConfigs"), Acl("All", "Topic", "*"))
    assert warned() == ["long_transaction"]
    set_acls(cluster[1], Acl("Describe"))
    cluster[1].settings["transaction.max.timeout.ms"] = 1000
    cluster[1].restart()
    assert warned() == ["hanging_transaction"]


def test_the_password_goes_to_no_listener_that_has_not_asked_for_it(
    new_cluster, authority, tmp_path
):
    cluster, logins = guarded_cluster(new_cluster, 1, **HTTP), []
    cluster.start()
    set_acls(cluster[1], Acl("All"), Acl("All", "Topic", "*"))
    topic = open_transaction(cluster)

    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Stranger) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster.zk.set("/zurau/http/1", f"127.0.0.1:{server.server_port}".encode())
        file = settings_file(tmp_path, authority, "alice")
        cluster.zookeeper_tool("explain", topic, "--command-config", file)
        server.shutdown()
    assert logins == [None]
