"""An answer that claims more than it holds ends neither a tool nor a broker."""

import contextlib
import json
import socket
import struct
import threading

import pytest

from harness import Error, batch, wait_until, zurau

API_VERSIONS, METADATA = 18, 3
MOST = struct.pack(">i", 2**31 - 1)
SERVES_METADATA_9 = struct.pack(">hihhh", 0, 1, METADATA, 0, 9)


class Liar:
    """A server on loopback that gives a fixed answer to each API, and hangs up on the others."""

    def __init__(self, answers):
        self.answers = answers
        self.asked = []
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=self.socket.accept()[:1]).start()

    def serve(self, peer):
        with peer, peer.makefile("rb") as stream, contextlib.suppress(OSError, KeyError):
            while size := stream.read(4):
                request = stream.read(int.from_bytes(size, "big"))
                self.asked.append(key := int.from_bytes(request[:2], "big"))
                answer = request[4:8] + self.answers[key]
                peer.sendall(struct.pack(">i", len(answer)) + answer)

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


@pytest.mark.parametrize(
    ("api", "answers"),
    [
        ("ApiVersions", {API_VERSIONS: bytes(2) + MOST}),
        (
            "Metadata",
            {API_VERSIONS: SERVES_METADATA_9, METADATA: bytes(5) + b"\xff\xff\xff\xff\x0f"},
        ),
    ],
)
def test_a_tool_names_the_malformed_answer(api, answers, tmp_path):
    settings = tmp_path / "client.properties"
    settings.write_text("request.timeout.ms=2000\n")
    with contextlib.closing(Liar(answers)) as liar:
        server = ["--bootstrap-server", f"127.0.0.1:{liar.port}", "--command-config", settings]
        done = zurau("topics", *server, "--list", check=False)
    assert done.returncode == 1, done.stderr
    assert f"the answer to {api} is malformed" in done.stderr


def test_a_controller_outlives_a_peer_that_gives_malformed_answers(new_cluster):
    cluster = new_cluster(1)
    with contextlib.closing(Liar({API_VERSIONS: bytes(2) + MOST})) as liar:
        registration = cluster.znode("/brokers/ids/1")
        registration.update(port=liar.port, endpoints=[f"PLAINTEXT://127.0.0.1:{liar.port}"])
        cluster.zk.create("/brokers/ids/2", json.dumps(registration).encode(), ephemeral=True)
        wait_until(lambda: len(liar.asked) > 1 or not cluster[1].running, "a second attempt")
        assert cluster[1].running, cluster[1].tail()
        cluster.zk.delete("/brokers/ids/2")
    topic = cluster.create_topic()
    with cluster[1].wire() as wire:
        assert wire.produce(topic, batch([b"alive"])).error_code == Error.NONE
