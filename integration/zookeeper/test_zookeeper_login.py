"""Logging in to a real ZooKeeper with DIGEST-MD5, and the access lists of `zookeeper.set.acl`."""

import contextlib

import pytest
from kazoo.exceptions import NoAuthError
from zookeeper_steps import wait_until_copied

from harness import RestartableZooKeeper, ZooKeeper, zurau
from harness.access import AUTHORIZER

DIGEST = "org.apache.zookeeper.server.auth.DigestLoginModule required"
OWNER, READERS, EVERYBODY = ("sasl", "kafka", 31), ("world", "anyone", 1), ("world", "anyone", 31)


def start_secured(server, password="zk-secret"):
    users = server.log_file.with_name("server.jaas")
    users.write_text(f'Server {{ {DIGEST} user_kafka="{password}"; }};')
    provider = (
        "zookeeper.authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", f"-Djava.security.auth.login.config={users} -D{provider}")
        server.start()


@pytest.fixture(scope="module")
def secured_zookeeper(tmp_path_factory):
    with contextlib.closing(ZooKeeper(tmp_path_factory.mktemp("zookeeper"))) as server:
        start_secured(server)
        yield server


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """Gives the brokers and tools that start from now on this module in their JAAS file."""

    def write(module=f'{DIGEST} username="kafka" password="zk-secret"', section="Client", more=""):
        (tmp_path / "client.jaas").write_text(f"{section} {{\r\n {module};\r\n}};")
        option = f"-Djava.security.auth.login.config={tmp_path / 'client.jaas'}"
        monkeypatch.setenv("KAFKA_OPTS", f"{option} {more}")

    return write


def access_list(cluster, path):
    return {(it.id.scheme, it.id.id, it.perms) for it in cluster.zk.get_acls(path)[0]}


def test_only_brokers_and_tools_with_the_login_write_and_read_secrets(
    new_cluster, secured_zookeeper, log_in, monkeypatch
):
    log_in()
    settings = {
        "zookeeper.set.acl": True,
        "authorizer.class.name": AUTHORIZER,
        "super.users": "User:ANONYMOUS",
    }
    cluster = new_cluster(2, settings, zookeeper=secured_zookeeper)
    topic = cluster.create_topic()
    cluster.write(topic, [b"x"])
    cluster.tool("acls", "--add", "--allow-principal", "User:a", "--topic", topic)
    target = ["--zookeeper", cluster.zookeeper_connect]
    alice = ["configs", *target, "--entity-type", "users", "--entity-name", "alice"]
    zurau(*alice, "--alter", "--add-config", "SCRAM-SHA-256=[password=x]")
    assert "SCRAM-SHA-256=iterations=4096" in zurau(*alice, "--describe").stdout

    def walk(path):
        yield path or "/"
        if path not in ("/config/users", "/config/brokers"):
            for child in cluster.zk.get_children(path or "/"):
                yield from walk(f"{path}/{child}")

    readable = set(walk("")) - {"/consumers", "/config/users", "/config/brokers"}
    assert {"/controller", "/brokers/ids/1", f"/kafka-acl/Topic/{topic}"} < readable
    for path in readable:
        assert access_list(cluster, path) == {OWNER, READERS}, path
    assert access_list(cluster, "/consumers") == {EVERYBODY}
    for path in ("/config/users", "/config/users/alice", "/config/brokers"):
        with pytest.raises(NoAuthError):
            cluster.zk.get(path)
    with pytest.raises(NoAuthError):
        cluster.zk.delete("/controller")
    assert "zk-secret" not in cluster[1].log()

    monkeypatch.delenv("KAFKA_OPTS")
    assert topic in zurau("topics", *target, "--list").stdout
    for command in [*alice, "--describe"], ["topics", *target, "--delete", "--topic", topic]:
        assert "Client section" in zurau(*command, check=False).stderr
    stranger = cluster.add_broker({"zookeeper.set.acl": False})
    assert "Client section" in stranger.fail_to_start()

    # A restore protects every znode as it was, and so needs the login too.
    wait_until_copied(cluster[1], "/config/users/alice")
    restored = new_cluster(0, start=False, zookeeper=secured_zookeeper)
    restore = ["metadata", "--restore", cluster[1].log_dir]
    assert "Client section" in restored.zookeeper_tool(*restore, check=False).stderr
    assert restored.zk.get_children("/") == []
    log_in()
    restored.zookeeper_tool(*restore)
    public = {"/", "/zurau", "/cluster/id", f"/brokers/topics/{topic}/partitions/0/state"}
    for path in public | set(filter(restored.zk.exists, readable)):
        assert access_list(restored, path) == {OWNER, READERS}, path
    assert access_list(restored, "/consumers") == {EVERYBODY}
    for path in ("/config/users", "/config/users/alice", "/config/brokers"):
        with pytest.raises(NoAuthError):
            restored.zk.get(path)


def test_a_login_alone_leaves_the_znodes_open(new_cluster, secured_zookeeper, log_in):
    log_in(section="Ensemble", more="-Dzookeeper.sasl.clientconfig=Ensemble")
    cluster = new_cluster(1, zookeeper=secured_zookeeper)
    assert access_list(cluster, "/config/users") == {EVERYBODY}
    target = ["--zookeeper", cluster.zookeeper_connect, "--topic", "by-a-tool"]
    zurau("topics", *target, "--create", "--partitions", 1, "--replication-factor", 1)
    assert access_list(cluster, "/brokers/topics/by-a-tool") == {OWNER, READERS}


def test_a_login_that_is_refused_for_a_while_is_not_final(new_cluster, tmp_path, log_in):
    log_in()
    with contextlib.closing(RestartableZooKeeper(tmp_path)) as server:
        start_secured(server)
        cluster = new_cluster(1, {"zookeeper.session.timeout.ms": 4000}, zookeeper=server)
        server.kill()
        start_secured(server, "another-secret")
        cluster[1].wait_for_log("refused the login")
        server.kill()
        start_secured(server)

        # Its session may have outlasted the two restarts, or it may have had to register anew.
        cluster[1].wait_for_log("(?s)refused the login.*is the controller of epoch.*is live")
        cluster.zk.retry(cluster.zk.exists, "/controller")
        assert cluster.leader(cluster.create_topic()) is cluster[1]


def test_a_new_password_is_used_once_zookeeper_has_it(new_cluster, tmp_path, log_in):
    log_in()
    with contextlib.closing(RestartableZooKeeper(tmp_path)) as server:
        start_secured(server)
        settings = {"zookeeper.set.acl": True, "zookeeper.session.timeout.ms": 4000}
        cluster = new_cluster(1, settings, zookeeper=server)
        log_in(f'{DIGEST} username="another" password="zk-secret"')
        cluster[1].wait_for_log("keeps its stores and login: .*belong to the earlier user")
        log_in(f'{DIGEST} username="kafka" password="new-secret"')
        cluster[1].wait_for_log("keeps its stores and login: .*refused the login")
        server.kill()
        start_secured(server, "new-secret")

        cluster[1].wait_for_log("ZooKeeper now uses its new stores and login")
        cluster.zk.retry(cluster.zk.exists, "/controller")
        assert cluster.leader(cluster.create_topic()) is cluster[1]
        assert "-secret" not in cluster[1].log()


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (f'{DIGEST} username="kafka" password="wrong"', "refused the login"),
        ("com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true", "no Kerberos"),
    ],
)
def test_a_login_that_cannot_work_stops_the_start(
    new_cluster, secured_zookeeper, log_in, module, cause
):
    log_in(module)
    assert cause in new_cluster(1, start=False, zookeeper=secured_zookeeper)[1].fail_to_start()
