"""Measures the slow link and the slow host that benchmarks rely on.

As root, on an idle machine: python tests/cluster/check_hosts.py
"""

import os
import socket
import statistics
import sys
import time
from pathlib import Path

from hosts import Hosts

PORT, PINGS, STREAM_BYTES = 5001, 50, 40_000_000


def serve():
    peer, _ = socket.create_server(("", PORT)).accept()
    for _ in range(PINGS):
        peer.sendall(peer.recv(1))
    while peer.recv(1 << 20):
        pass


def measure_link(address):
    peer, round_trips = socket.create_connection((address, PORT)), []
    for _ in range(PINGS):
        started = time.monotonic()
        peer.sendall(b"?")
        peer.recv(1)
        round_trips.append(time.monotonic() - started)
    started = time.monotonic()
    peer.sendall(bytes(STREAM_BYTES))
    peer.shutdown(socket.SHUT_WR)
    peer.recv(1)
    rate = 8 * STREAM_BYTES / (time.monotonic() - started)
    print(f"round trip {1e3 * statistics.median(round_trips):.1f} ms, {rate / 1e6:.1f} Mbit/s")


def measure_core():
    end = time.monotonic() + 2
    before = time.process_time()
    while time.monotonic() < end:
        pass
    print(f"{(time.process_time() - before) / 2:.2f} of core {os.sched_getaffinity(0)}")


def main():
    with Hosts(2) as hosts:
        hosts.shape("100mbit")
        hosts.delay(0.005)
        hosts.give_one_core_each()

        def call(host, function, *arguments):
            return hosts.start(host, [sys.executable, __file__, function.__name__, *arguments])

        call(1, serve)
        time.sleep(0.5)
        switch = Path(f"/proc/{hosts.processes('switch')[0]}/schedstat")
        before = int(switch.read_text().split()[0])
        print(*call(0, measure_link, hosts.addresses[1]).communicate(), sep="", end="")
        nanoseconds = int(switch.read_text().split()[0]) - before
        print(f"the switch computes for {nanoseconds / STREAM_BYTES:.1f} ms for each MB")
        hosts.slow_down(1, 1 / 3)
        for process in call(0, measure_core), call(1, measure_core):
            print(*process.communicate(), sep="", end="")


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        main()
