"""A mapping rule never names another user than it would in Java."""

import ssl

import pytest

from harness import Wire, free_port, run
from harness.certificates import Workshop


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Self-signed certificates, which are all trusted. One has the Kelvin sign for its K."""
    keys = Workshop(tmp_path_factory.mktemp("keys"))
    for file, name in {"ascii": "Kim", "kelvin": "\u212aim"}.items():
        files = ["-keyout", keys / f"{file}.key", "-out", keys / f"{file}.crt"]
        key = ["-newkey", "rsa:2048", "-nodes"]
        run("openssl", "req", "-x509", *key, "-utf8", "-subj", f"/CN={name}", *files)
    for store, parts in {"own": "ascii.key ascii.crt", "all": "ascii.crt kelvin.crt"}.items():
        (keys / f"{store}.pem").write_text("".join((keys / it).read_text() for it in parts.split()))
    return keys


def broker_with(new_cluster, keys, port, rules):
    broker = new_cluster(size=1, start=False)[1]
    broker.settings |= {
        "listeners": f"PLAINTEXT://{broker.address},SSL://127.0.0.1:{port}",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keys / "own.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": keys / "all.pem",
        "ssl.client.auth": "required",
        "ssl.principal.mapping.rules": rules,
    }
    return broker


@pytest.mark.parametrize(
    ("rules", "cause"),
    [("RULE:(?U)CN=(.*),.*/$1/", "the flag U"), ("RULE:(?i)CN=é/admin/", "needs (?iu)")],
)
def test_a_flag_that_differs_from_javas_stops_the_start(new_cluster, keys, rules, cause):
    assert cause in broker_with(new_cluster, keys, free_port(), rules).fail_to_start()


def test_ignoring_case_takes_no_other_letter_for_an_ascii_one(new_cluster, keys):
    port = free_port()
    broker_with(new_cluster, keys, port, "RULE:(?i)cn=kim/admin/").cluster.start()

    def is_served(file):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.load_cert_chain(keys / f"{file}.crt", keys / f"{file}.key")
        with Wire(port) as wire:
            wire.socket = context.wrap_socket(wire.socket)
            try:
                return wire.is_served()
            except ssl.SSLError:
                return False

    assert (is_served("ascii"), is_served("kelvin")) == (True, False)
