"""Takes turns at a job with the other pods of the group. An argument limits the turns."""

import os
import sys
import time

from kazoo.client import KazooClient

client = KazooClient(os.environ.get("ZOOKEEPER", "127.0.0.1:2181"))
client.start(timeout=300)
lock = client.Lock("/locks/report")

for _ in range(int(sys.argv[1]) if len(sys.argv) > 1 else sys.maxsize):
    with lock:
        # Send the token with each write, so that the receiver can refuse a former holder's.
        token = client.exists(f"{lock.path}/{lock.node}").czxid
        print("working with fencing token", token, flush=True)
        time.sleep(1)
client.stop()
