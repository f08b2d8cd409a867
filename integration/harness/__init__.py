"""Real processes and independent clients for the integration tests."""

from .batches import CODECS, Record, batch, batches_in, legacy_set, records_in, reseal
from .cluster import SHORT_SESSION, Broker, Cluster, PartitionState, Settings, fresh
from .load import Load
from .process import ZURAU, Process, free_port, run, zurau
from .relay import Relay
from .waiting import PATIENCE, wait_until
from .wire import EARLIEST, LATEST, Error, Wire, string
from .zookeeper import RestartableZooKeeper, ZooKeeper

__all__ = [
    "CODECS",
    "EARLIEST",
    "LATEST",
    "PATIENCE",
    "SHORT_SESSION",
    "ZURAU",
    "Broker",
    "Cluster",
    "Error",
    "Load",
    "PartitionState",
    "Process",
    "Record",
    "Relay",
    "RestartableZooKeeper",
    "Settings",
    "Wire",
    "ZooKeeper",
    "batch",
    "batches_in",
    "free_port",
    "fresh",
    "legacy_set",
    "records_in",
    "reseal",
    "run",
    "string",
    "wait_until",
    "zurau",
]
