"""Uses a group's Service as another pod would. Arguments: its address, its token, its authority."""

import sys

import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

address, token, authority = sys.argv[1:]
credential = [("digest", f"understudy:{token}")]

stranger = KazooClient(address)
stranger.start(timeout=60)
with pytest.raises(NoAuthError):
    stranger.get_children("/")
stranger.stop()

secure = KazooClient(address, auth_data=credential, use_ssl=True, ca=authority)
secure.start(timeout=60)
secure.create("/from-kazoo", b"hello")
secure.stop()

plain = KazooClient(address, auth_data=credential)
plain.start(timeout=60)
assert plain.get("/from-kazoo")[0] == b"hello"
plain.stop()
