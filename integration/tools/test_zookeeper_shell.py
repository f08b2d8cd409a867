"""The commands of `zookeeper-shell` that write."""

import json

import pytest

from harness import zurau


@pytest.fixture
def cluster(new_cluster):
    """Only a chroot, without brokers."""
    cluster = new_cluster(size=0)
    cluster.zk.ensure_path("/")
    return cluster


@pytest.fixture
def shell(cluster):
    def run(*words: str, stdin: str = "", check: bool = True):
        return zurau("zookeeper-shell", cluster.zookeeper_connect, *words, stdin=stdin, check=check)

    return run


def test_znodes_are_created_set_and_deleted(cluster, shell):
    assert shell("create", "/a", "数据").stderr == "Created /a\n"
    assert shell("create", "-s", "/a/n-").stderr == "Created /a/n-0000000000\n"
    assert cluster.zk.get("/a")[0] == "数据".encode()
    assert "dataVersion = 1\n" in shell("set", "-s", "-v", "0", "/a", "-1").stdout
    assert cluster.zk.get("/a")[0] == b"-1"
    assert shell("ls", "-s", "/a").stdout.startswith("[n-0000000000]\ncZxid = ")
    shell("delete", "/a/n-0000000000")
    shell("delete", "-v", "1", "/a")
    assert cluster.zk.get_children("/") == []


@pytest.mark.parametrize("command", ["deleteall", "rmr"])
def test_a_tree_is_deleted_whole(cluster, shell, command):
    for path in ["/tree/a/b/c", "/tree/d", "/tree2"]:
        cluster.zk.ensure_path(path)
    assert shell("getAllChildrenNumber", "/tree").stdout == "4\n"
    shell(command, "/tree")
    assert cluster.zk.get_children("/") == ["tree2"]


def test_a_script_quotes_as_in_zookeepers_shell(cluster, shell):
    script = [
        'create /bare {"a":"b"}',
        """create /quoted '{"a": "b c"}'""",
        "create /emptied x",
        'set /emptied ""',
        'create -e /brief "for now"',
        "get /brief",
    ]
    assert shell(stdin="\r\n".join(script)).stdout == "for now\n"
    assert {name: cluster.zk.get(name)[0] for name in cluster.zk.get_children("/")} == {
        "bare": b'{"a":"b"}',
        "quoted": b'{"a": "b c"}',
        "emptied": b"",
    }


def test_access_lists_are_set_and_shown(cluster, shell):
    shell("create", "/a", "x", "world:anyone:ra,digest:ann:hash=:cdrwa")
    shown = "'world,'anyone\n: ra\n'digest,'ann:hash=\n: cdrwa\n"
    assert shell("getAcl", "/a").stdout == shown
    assert "access lists forbid" in shell("set", "/a", "y", check=False).stderr
    shell("setAcl", "/a", "world:anyone:cdrwa")
    shell("set", "/a", "y")
    assert cluster.zk.get("/a")[0] == b"y"


def test_a_write_that_fails_says_why_and_changes_nothing(cluster, shell):
    cluster.zk.create("/a/b", b"x", makepath=True)
    for command, saying in [
        ("create /a", "Node already exists: /a"),
        ("create /no/b", "Node does not exist: /no/b"),
        ("set /no x", "Node does not exist: /no"),
        ("set -v 5 /a/b y", "version No is not valid : /a/b"),
        ("set /a/b two words", "'words'"),
        ("delete /a", "Node not empty: /a"),
        ("delete -v 5 /a/b", "version No is not valid : /a/b"),
        ("deleteall /no", "Node does not exist: /no"),
        ("deleteall /", "The root cannot be deleted"),
        ("deleteall /a/", "path"),
        ("deleteall a", "must start with /"),
        ("create /c x everyone", "SCHEME:ID:PERMISSIONS"),
    ]:
        done = shell(*command.split(), check=False)
        [sentence] = done.stderr.splitlines()
        assert done.returncode == 1 and saying in sentence, command
    assert (cluster.zk.get_children("/"), cluster.zk.get("/a/b")[0]) == (["a"], b"x")


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("SCRAM-SHA-256", "salt=YQ==,stored_key=Yg==,server_key=Yw==,iterations=4096"),
        ("listener.name.tls.ssl.key.password", "hunter2"),
    ],
)
def test_what_get_shows_of_a_secret_is_not_written_back(cluster, shell, name, secret):
    data = json.dumps({"version": 1, "config": {name: secret, "producer_byte_rate": "100"}})
    shell("create", "/a", data)
    edited = shell("get", "/a").stdout.strip().replace("100", "200")
    for command in ["set", "/a"], ["create", "/copy"]:
        done = shell(*command, edited, check=False)
        assert done.returncode == 1 and f"{name} has only the part that `get` shows" in done.stderr
    assert (cluster.zk.get_children("/"), cluster.zk.get("/a")[0]) == (["a"], data.encode())
