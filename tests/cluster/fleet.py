"""A job on a range of machines, whose hosts can be lost and brought back."""

import json
import shutil
import signal
import time

from harness import PATIENCE, TRAIN

# Every step has the same rate, so a run that is stopped early has the losses of any longer one.
SCHEDULE = "--schedule constant --warmup 0 --lr 1e-5".split()
LOSS_TOLERANCE = 2e-5


class Fleet:
    """Each host has a disk of its own, unless `is_shared`."""

    def __init__(self, hosts, flags, nnodes="2:3", is_shared=False):
        self.hosts, self.flags, self.nnodes = hosts, [*SCHEDULE, *flags], nnodes
        count = len(hosts.names)
        disks = [hosts.mount_disk(f"disk{host}") for host in range(1 if is_shared else count)]
        self.disks = disks * count if is_shared else disks
        self.launchers = {}

    def start(self, host, *flags, **variables):
        words = [*TRAIN, *self.flags, "--nnodes", self.nnodes, "--master-addr", self.hosts.names[0]]
        words += ["--nproc", 1, "--out", self.out(host), *flags]
        with open(self.hosts.folder / f"log{host}", "a") as log:
            self.launchers[host] = self.hosts.start(host, words, log=log, **variables)

    def out(self, host):
        return self.disks[host] / "out"

    def log(self, host):
        return (self.hosts.folder / f"log{host}").read_text()

    def logs(self):
        return "".join(f"\n== host {host}\n{self.log(host)[-5000:]}" for host in self.launchers)

    def power_off(self, host):
        """Nothing leaves the host any more, not even the end of its connections."""
        self.hosts.unplug(host)
        self.hosts.signal_all(host, signal.SIGKILL)
        self.launchers[host].wait(PATIENCE)

    def replace(self, host):
        """Leaves nothing of what a host that is off had stored."""
        for folder in self.out(host), self.hosts.folder / f"cache{host}":
            shutil.rmtree(folder)

    def power_on(self, host):
        self.hosts.reconnect(host)
        self.start(host)

    def rows(self, host):
        path = self.out(host) / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def step(self, host):
        path = self.out(host) / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def wait_until(self, holds, what):
        """Gives the seconds that it took."""
        started = time.monotonic()
        while not holds():
            assert time.monotonic() - started < PATIENCE, f"never saw {what}{self.logs()}"
            time.sleep(0.02)
        return time.monotonic() - started

    def await_step(self, host, step):
        return self.wait_until(lambda: self.step(host) >= step, f"step {step} on host {host}")

    def await_words(self, host, words, count=1):
        return self.wait_until(lambda: self.log(host).count(words) >= count, f"`{words}`")

    def finish(self, hosts, status=0):
        ended = [self.launchers[host] for host in hosts]
        self.wait_until(lambda: all(launcher.poll() is not None for launcher in ended), "the end")
        statuses = [launcher.returncode for launcher in ended]
        assert statuses == [status] * len(ended), f"{statuses}{self.logs()}"

    def compare_with_unbroken_run(self, hosts, steps):
        """Gives the largest relative difference from the losses of one rank."""
        words = [*TRAIN, *SCHEDULE, "--steps", steps, "--nproc", 1, "--out", "alone"]
        alone = self.hosts.start(0, words)
        output = alone.communicate(timeout=10 * PATIENCE)
        assert alone.returncode == 0, output
        lines = (self.hosts.folder / "alone/metrics.jsonl").read_text().splitlines()
        expected, worst = [json.loads(line)["loss"] for line in lines], 0.0
        for host in hosts:
            rows = self.rows(host)
            assert [row["step"] for row in rows] == list(range(1, steps + 1)), self.logs()
            pairs = zip(rows, expected, strict=True)
            worst = max(worst, *(abs(row["loss"] / loss - 1) for row, loss in pairs))
        assert worst < LOSS_TOLERANCE, worst
        return worst
