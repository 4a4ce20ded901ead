"""Points kazoo's test suite at an Understudy group, in place of the ZooKeeper that it would start."""

import os
import socket
import sys
from unittest.mock import MagicMock

import pytest

# The harness imports these only to make certificates for the servers that it starts.
sys.modules["jks"] = sys.modules["OpenSSL"] = MagicMock()

from kazoo.testing import harness

NOT_SERVED = {
    "test_sasl.py": "SASL is not served",
    "::TestReconfig::": "reconfig is not served",
    "::TestReadOnlyMode::": "read-only mode is not served",
    "::TestSSLClient::": "client certificates are not served",
}


def direct(command: str) -> None:
    host, port = os.environ["DIRECTOR"].split(":")
    with socket.create_connection((host, int(port))) as director:
        director.sendall(f"{command}\n".encode())
        if director.recv(1) != b".":
            raise RuntimeError(f"cannot {command}")


class Member:
    def __init__(self, number: int, address: str) -> None:
        self.number = number
        self.address = address
        self.running = True

    def run(self) -> None:
        if not self.running:
            direct(f"start {self.number}")
            self.running = True

    def stop(self) -> None:
        direct(f"stop {self.number}")
        self.running = False


class Group(list[Member]):
    def start(self) -> None:
        for member in self:
            member.run()

    def terminate(self) -> None:
        """The group outlives each class of tests, whose keys lie under roots of their own."""


GROUP = Group(Member(*member) for member in enumerate(os.environ["SERVERS"].split(",")))
harness.get_global_cluster = lambda: GROUP


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keeps this run's share of the tests that use a server. The others say nothing about ours."""
    share, shares = map(int, os.environ["SHARE"].split("/"))
    served = [
        item
        for item in items
        if issubclass(getattr(item, "cls", None) or object, harness.KazooTestHarness)
    ]
    items[:] = served[share::shares]
    for item in items:
        for name, reason in NOT_SERVED.items():
            if name in item.nodeid:
                item.add_marker(pytest.mark.skip(reason))
