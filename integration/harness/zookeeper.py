"""A real ZooKeeper server."""

import os
import socket
from pathlib import Path

from kazoo.client import KazooClient

from .process import Process, free_port
from .relay import Relay
from .waiting import PATIENCE, wait_until

_LIGHT_JVM = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]


class ZooKeeper(Process):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "zookeeper.log")
        self.port = self._own_port = free_port()
        self.data_dir = directory / "data"
        self._settings_file = directory / "zoo.cfg"
        self._settings_file.write_text(
            f"dataDir={self.data_dir}\n"
            f"clientPort={self.port}\n"
            "clientPortAddress=127.0.0.1\n"
            "tickTime=100\n"
            "maxSessionTimeout=120000\n"
            "maxClientCnxns=0\n"
            "forceSync=no\n"
            "preAllocSize=1024\n"
            "admin.enableServer=false\n"
        )

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def start(self) -> None:
        home = os.environ.get("ZOOKEEPER_HOME")
        jars = f"{home}/lib/*" if home else "/usr/share/java/zookeeper.jar"
        main = "org.apache.zookeeper.server.quorum.QuorumPeerMain"
        self.spawn(["java", *_LIGHT_JVM, "-cp", jars, main, self._settings_file])
        wait_until(self._serving, "ZooKeeper to serve")

    def client(self, chroot: str = "") -> KazooClient:
        """A started client that reconnects at once; the caller stops it."""
        retry = {"max_tries": -1, "delay": 0.05, "max_delay": 0.2}
        client = KazooClient(
            self.address + chroot, timeout=PATIENCE, connection_retry=retry, command_retry=retry
        )
        client.start(PATIENCE)
        return client

    def close(self) -> None:
        self.kill()

    def _serving(self) -> bool:
        assert self.running, f"ZooKeeper ended:\n{self.tail()}"
        try:
            with socket.create_connection(("127.0.0.1", self._own_port), timeout=1) as connection:
                connection.sendall(b"srvr")
                return connection.recv(64).startswith(b"Zookeeper version")
        except OSError:
            return False


class RestartableZooKeeper(ZooKeeper):
    """Keeps its address and data across `kill()` and `start()`.

    ZooKeeper 3.8.0 may neither answer nor close a connection made while it starts, which would
    stall a client for much of its long session. A relay keeps them away until it serves.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._gate = Relay(self._own_port)
        self.port = self._gate.port

    def start(self) -> None:
        self._gate.cut()
        super().start()
        self._gate.heal()

    def close(self) -> None:
        super().close()
        self._gate.close()
