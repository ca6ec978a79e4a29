"""Hosts on one machine: network namespaces, joined by a bridge in a namespace of its own.

It needs root, iproute2 and nftables. Nothing in the namespaces has a route to anywhere else.
"""

import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

TOKEN = "a token for these tests alone"


def shell(line):
    subprocess.run(line, shell=True, check=True)


class Hosts:
    """Each host's own name maps to 127.0.1.1, as on Debian, and it has a second interface."""

    def __init__(self, count):
        self.prefix = f"gradmesh{os.getpid()}"
        self.names = [f"node{number:02}" for number in range(1, count + 1)]
        self.addresses = [f"10.77.0.{number}" for number in range(1, count + 1)]
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.started = []

    def namespace(self, host):
        return f"{self.prefix}-{host}"

    def __enter__(self):
        try:
            self.build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def build(self):
        switch = self.namespace("switch")
        shell(f"ip netns add {switch} && ip -n {switch} link add bridge0 up type bridge")
        for host, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
            namespace = self.namespace(host)
            shell(f"""set -e; ip netns add {namespace}; ip -n {namespace} link set lo up
                ip -n {namespace} link add decoy up type veth peer name decoy-peer
                ip -n {namespace} address add 10.78.{host}.1/24 dev decoy
                ip -n {namespace} link add lan up type veth peer name port{host} netns {switch}
                ip -n {namespace} address add {address}/24 dev lan
                ip -n {switch} link set port{host} up master bridge0""")
            known = zip(self.addresses, self.names, strict=True)
            lines = [f"{'127.0.1.1' if other == name else at} {other}\n" for at, other in known]
            (self.folder / f"hosts{host}").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def __exit__(self, *_):
        for host in [*range(len(self.names)), "switch"]:
            for process in self.processes(host):
                self.signal(process, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", self.namespace(host)], check=False)
        for process in self.started:
            process.communicate()
        self.scratch.cleanup()

    def entry(self, host):
        """The words that run a command on `host`."""
        table = shlex.quote(str(self.folder / f"hosts{host}"))
        setup = f'hostname {self.names[host]} && mount --bind {table} /etc/hosts && exec "$@"'
        return [
            "ip",
            "netns",
            "exec",
            self.namespace(host),
            "unshare",
            "-u",
            "sh",
            "-c",
            setup,
            "-",
        ]

    def start(self, host, words, **variables):
        variables = (
            os.environ | {"GRADMESH_TOKEN": TOKEN} | {k: str(v) for k, v in variables.items()}
        )
        process = subprocess.Popen(
            [*self.entry(host), *map(str, words)],
            cwd=self.folder,
            env=variables | {"GRADMESH_CACHE_DIR": str(self.folder / f"cache{host}")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def processes(self, host):
        """The ids of those on `host`, all of which were started through `start`."""
        words = ["ip", "netns", "pids", self.namespace(host)]
        listed = subprocess.run(words, capture_output=True, check=False)
        return list(map(int, listed.stdout.split()))

    @staticmethod
    def signal(process, number):
        try:
            os.kill(process, number)
        except ProcessLookupError:
            pass

    def process_of(self, host, rank):
        for process in self.processes(host):
            if f"RANK={rank}".encode() in Path(f"/proc/{process}/environ").read_bytes().split(
                b"\0"
            ):
                return process
        raise LookupError(f"rank {rank} is not on host {host}")

    def drop(self, host, match='iifname "lan"'):
        """Makes `host` silently lose the packets that reach it and fit `match`."""
        rules = f"table inet cut {{\nchain in {{\ntype filter hook input priority 0\n{match} drop\n}}\n}}"
        words = ["ip", "netns", "exec", self.namespace(host), "nft", "-f", "-"]
        subprocess.run(words, input=rules + "\n", text=True, check=True)

    def unplug(self, host):
        shell(f"ip -n {self.namespace('switch')} link set port{host} nomaster")

    def shape(self, rate):
        for host in range(len(self.names)):
            limit = f"tbf rate {rate} burst 128kb latency 10ms"
            shell(f"tc -n {self.namespace(host)} qdisc add dev lan root {limit}")
