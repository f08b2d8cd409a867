"""A real ZooKeeper server."""

import os
import socket
from pathlib import Path

from kazoo.client import KazooClient

from .process import Process, free_port
from .waiting import PATIENCE, wait_until

_LIGHT_JVM = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]


class ZooKeeper(Process):
    """Keeps its port and data across `kill()` and `start()`."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / "zookeeper.log")
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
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

    def _serving(self) -> bool:
        assert self.running, f"ZooKeeper ended:\n{self.tail()}"
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=1) as connection:
                connection.sendall(b"srvr")
                return connection.recv(64).startswith(b"Zookeeper version")
        except OSError:
            return False
