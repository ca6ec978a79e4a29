"""Hosts on one machine: network namespaces, joined by a bridge in a namespace of its own.

It needs root, iproute2 and nftables. Nothing in the namespaces has a route to anywhere else.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOKEN = "a token for these tests alone"
# Short, so that a slowed host computes evenly and still answers the network promptly.
QUOTA_PERIOD_MICROSECONDS = 6000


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
        self.cores = {}
        self.cgroups = {}
        self.disks = []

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
        for host in ["switch", *range(len(self.names))]:
            for process in self.processes(host):
                self.signal(process, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", self.namespace(host)], check=False)
        for process in self.started:
            process.communicate()
        for cgroup in self.cgroups.values():
            while (cgroup / "cgroup.procs").read_text():
                time.sleep(0.01)
            cgroup.rmdir()
        for disk in self.disks:
            subprocess.run(["umount", disk], check=False)
        self.scratch.cleanup()

    def entry(self, host):
        """The words that run a command on `host`."""
        table = shlex.quote(str(self.folder / f"hosts{host}"))
        setup = f'hostname {self.names[host]} && mount --bind {table} /etc/hosts && exec "$@"'
        words = [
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
        if host in self.cores:
            words = ["taskset", "--cpu-list", str(self.cores[host]), *words]
        if host in self.cgroups:
            join = f'echo $$ > {self.cgroups[host] / "cgroup.procs"} && exec "$@"'
            words = ["sh", "-c", join, "-", *words]
        return words

    def start(self, host, words, log=None, **variables):
        """A long job needs a `log`, an open file for all of its output, since pipes fill up."""
        variables = (
            os.environ | {"GRADMESH_TOKEN": TOKEN} | {k: str(v) for k, v in variables.items()}
        )
        process = subprocess.Popen(
            [*self.entry(host), *map(str, words)],
            cwd=self.folder,
            env=variables | {"GRADMESH_CACHE_DIR": str(self.folder / f"cache{host}")},
            stdin=subprocess.DEVNULL,
            stdout=log or subprocess.PIPE,
            stderr=log or subprocess.PIPE,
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

    def reconnect(self, host):
        """Undoes `unplug` and `drop`."""
        shell(f"""set -e; ip -n {self.namespace("switch")} link set port{host} master bridge0
            ip netns exec {self.namespace(host)} nft flush ruleset""")

    def signal_all(self, host, number):
        for process in self.processes(host):
            self.signal(process, number)

    def mount_disk(self, name, size="64m"):
        """A folder that is a small file system of its own."""
        (disk := self.folder / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], check=True)
        self.disks.append(disk)
        return disk

    def shape(self, rate):
        """Limits what each host sends to `rate`, in tc's words: `100mbit`."""
        for host in range(len(self.names)):
            # A large burst would let short messages through at once. Segments must fit the burst.
            shell(f"""set -e; ip -n {self.namespace(host)} link set lan gso_max_size 30000
                tc -n {self.namespace(host)} qdisc replace dev lan root \
                    tbf rate {rate} burst 32kb latency 50ms""")

    def delay(self, seconds):
        """Delays each packet between hosts by `seconds`, each way. `unplug` then has no effect."""
        ports = [f"port{host}" for host in range(len(self.names))]
        for host in range(len(self.names)):
            self.unplug(host)
        # At real-time priority, since a real switch does not wait for a host's core.
        words = ["ip", "netns", "exec", self.namespace("switch"), "chrt", "--fifo", "1"]
        words += [sys.executable, Path(__file__).with_name("slow_switch.py"), str(seconds), *ports]
        self.started.append(switch := subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
        if not switch.stdout.readline():
            raise RuntimeError("the switch that delays packets did not start")

    def give_one_core_each(self):
        """Pins what is started from now on."""
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < len(self.names):
            raise RuntimeError(f"{len(self.names)} hosts need a core each; there are {len(cores)}")
        self.cores = dict(enumerate(cores))

    def slow_down(self, host, fraction):
        """Lets what is started on `host` from now on use only `fraction` of one core's time."""
        root, period = Path("/sys/fs/cgroup"), QUOTA_PERIOD_MICROSECONDS
        quota = round(fraction * period)
        if (root / "cgroup.controllers").exists():
            limits = {"cpu.max": f"{quota} {period}"}
        else:
            root, limits = root / "cpu", {"cpu.cfs_period_us": period, "cpu.cfs_quota_us": quota}
        (cgroup := root / self.namespace(host)).mkdir(exist_ok=True)
        self.cgroups[host] = cgroup
        for name, value in limits.items():
            (cgroup / name).write_text(str(value))
