"""A client that has seen more than the group now holds must lose its session, not loop for ever."""

import queue

from group_plugin import GROUP, direct
from kazoo.client import KazooClient

states: queue.Queue[str] = queue.Queue()
client = KazooClient(GROUP[1].address)
client.add_listener(states.put)
client.start()
for _ in range(20):
    client.create("/key", sequence=True)

direct("wipe 0")
seen = [states.get(timeout=60) for _ in range(4)]
assert seen == ["CONNECTED", "SUSPENDED", "LOST", "CONNECTED"], seen
assert client.get_children("/") == ["zookeeper"]
client.stop()
