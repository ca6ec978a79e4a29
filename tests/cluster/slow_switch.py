"""An Ethernet switch that holds each frame for a while, for kernels that have no netem.

python slow_switch.py SECONDS PORT...
"""

import heapq
import select
import socket
import struct
import sys
import time

# From linux/socket.h, linux/if_ether.h, linux/if_packet.h and asm-generic/socket.h.
SOL_PACKET, ETH_P_ALL, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING = 263, 3, 15, 23
SO_RCVBUFFORCE, SO_TIMESTAMPNS, TIMESPEC = 33, 35, struct.Struct("ll")
# Each frame follows a virtio header of 10 bytes, so TCP's large segments pass uncut, and cost little.
DESTINATION, SOURCE = slice(10, 16), slice(16, 22)
LARGEST_FRAME = 1 << 17
# Waking costs more than forwarding does, so a stream of frames leaves in batches.
SHORTEST_SLEEP = 0.001


def open_port(name: str) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
    port.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    port.bind((name, ETH_P_ALL))
    return port


def receive(port: socket.socket) -> tuple[float, bytes]:
    """The next frame, with the time at which it reached the port."""
    frame, ((_, _, stamp),), _, _ = port.recvmsg(LARGEST_FRAME, socket.CMSG_SPACE(TIMESPEC.size))
    seconds, nanoseconds = TIMESPEC.unpack(stamp)
    return seconds + nanoseconds / 1e9, frame


def forward(ports: list[socket.socket], delay: float) -> None:
    port_of: dict[bytes, socket.socket] = {}
    held: list[tuple[float, int, bytes]] = []
    count = 0
    while True:
        while readable := select.select(ports, [], [], 0 if held else None)[0]:
            for port in readable:
                arrival, frame = receive(port)
                port_of[frame[SOURCE]] = port
                heapq.heappush(held, (arrival + delay, count := count + 1, frame))
        time.sleep(max(held[0][0] - time.time(), SHORTEST_SLEEP))
        while held and held[0][0] <= time.time():
            *_, frame = heapq.heappop(held)
            known = port_of.get(frame[DESTINATION])
            for port in [known] if known else ports:
                if port is not port_of[frame[SOURCE]]:
                    port.send(frame)


if __name__ == "__main__":
    opened = [open_port(name) for name in sys.argv[2:]]
    print("ready", flush=True)
    forward(opened, float(sys.argv[1]))
