"""Links that fail while their ranks live, on three hosts.

As root: GRADMESH=target/debug/gradmesh python tests/cluster/links.py
"""

import os
import re
import select
import signal
import subprocess
import sys
import time
import unittest
from dataclasses import dataclass

from harness import ENDLESS, LIVENESS, PATIENCE, TRAIN, JobTest

ALIVE = "failed, though both ranks live"
# A dialler reads less than this from a connection that carries data one way.
HANDSHAKE_BYTES = 200


@dataclass
class Connection:
    source: str
    target: str
    sent: int
    received: int

    @property
    def port(self):
        return self.source.rsplit(":", 1)[1]


class Links(JobTest):
    def launch(self, comms, *flags, places=(0, 1, 2), liveness=LIVENESS):
        """A rank on each host of `places`, with no launcher to end or restart it."""
        words = [*TRAIN, *ENDLESS, "--checkpoint-every", 20, "--comms", comms]
        words += ["--liveness-seconds", liveness, "--dp", len(places), *flags]
        job = {
            "WORLD_SIZE": len(places),
            "MASTER_ADDR": self.hosts.addresses[0],
            "MASTER_PORT": 29500,
        }
        return [self.hosts.start(host, words, RANK=rank, **job) for rank, host in enumerate(places)]

    def train(self, comms, *flags, **options):
        ranks = self.launch(comms, *flags, **options)
        self.await_steps(ranks, 3)
        return ranks

    def steps(self):
        log = self.hosts.folder / "out/metrics.jsonl"
        return log.read_text().count("\n") if log.exists() else 0

    def await_steps(self, ranks, count):
        deadline, goal = time.monotonic() + PATIENCE, self.steps() + count
        while self.steps() < goal:
            self.assertLess(time.monotonic(), deadline)
            for rank in ranks:
                if rank.poll() is not None:
                    self.fail(rank.stderr.read())
            time.sleep(0.01)

    def assert_outlives_the_limit(self, ranks):
        time.sleep(LIVENESS)
        self.await_steps(ranks, 2)

    def on(self, host, *words, **options):
        words = ["ip", "netns", "exec", self.hosts.namespace(host), *words]
        return subprocess.check_output(words, text=True, timeout=PATIENCE, **options)

    def filter(self, host, rule, hook="input"):
        chain = f"chain {hook} {{\ntype filter hook {hook} priority 0\n{rule}\n}}"
        self.on(host, "nft", "-f", "-", input=f"table inet links {{\n{chain}\n}}\n")

    def dialled(self, host, to):
        """The TCP connections that `host` has opened to the host `to`."""
        listeners = {line.split()[3] for line in self.on(to, "ss", "-Hltn").splitlines()}
        ports = {listener.rsplit(":", 1)[1] for listener in listeners}
        listed = self.on(
            host, "ss", "-HOtni", "state", "established", "dst", self.hosts.addresses[to]
        )
        found = []
        for line in listed.splitlines():
            counts = dict(re.findall(r"bytes_(\w+):(\d+)", line))
            sent, received = (int(counts.get(name, 0)) for name in ["sent", "received"])
            found.append(Connection(*line.split()[2:4], sent, received))
        return [each for each in found if each.target.rsplit(":", 1)[1] in ports]

    def data_links(self, host, to):
        """From the least used to the most."""
        links = [each for each in self.dialled(host, to) if each.received < HANDSHAKE_BYTES]
        return sorted(links, key=lambda link: link.sent)

    def reset(self, host, connection):
        """As a firewall does that has forgotten the connection."""
        for hook, side in ("input", "dport"), ("output", "sport"):
            self.filter(
                host, f"tcp {side} {connection.port} tcp flags != rst reject with tcp reset", hook
            )

    def errors(self, ranks, seconds=LIVENESS):
        """The error of each of `ranks`, which all end within `seconds` from now."""
        deadline, found = time.monotonic() + seconds, []
        for rank in ranks:
            line = ""
            while not line.startswith("error"):
                line = self.read_line(rank, deadline)
            found.append(line)
        print(
            f"\n  named after {time.monotonic() - deadline + seconds:.2f} s",
            end=" ",
            file=sys.stderr,
        )
        self.finish(ranks, status=1)
        return found

    def read_line(self, rank, deadline):
        line = b""
        while not line.endswith(b"\n"):
            left = max(deadline - time.monotonic(), 0)
            self.assertTrue(select.select([rank.stderr], [], [], left)[0], "no line in time")
            line += (more := os.read(rank.stderr.fileno(), 1))
            self.assertTrue(more, "it ended without the line")
        return line.decode()

    def assert_all_say(self, ranks, *phrases, seconds=LIVENESS):
        for error in self.errors(ranks, seconds):
            for phrase in phrases:
                self.assertIn(phrase, error)

    def test_a_connection_whose_packets_are_dropped_is_named(self):
        ranks = self.train("tcp")
        link = self.data_links(1, 2)[-1]
        self.filter(2, f"tcp sport {link.port} drop")
        ends = f"from rank 1 ({link.source}) to rank 2 ({link.target})"
        self.assert_all_say(ranks, ends, ALIVE, "a firewall or a NAT")

    def test_a_quic_link_whose_packets_are_dropped_is_named(self):
        ranks = self.train("quic")
        self.filter(2, f"ip saddr {self.hosts.addresses[1]} ip protocol udp drop")
        ends = [f"rank {rank} ({self.hosts.addresses[rank]}:" for rank in [1, 2]]
        self.assert_all_say(ranks, *ends, ALIVE, "allow UDP")

    def test_a_link_that_no_call_uses_is_named(self):
        # The system's probes take whole seconds, and three of them.
        ranks = self.train("tcp", liveness=4)
        # It runs against the ring's direction.
        link = self.data_links(2, 1)[0]
        self.await_steps(ranks, 2)
        self.assertIn(link, self.data_links(2, 1))
        self.filter(1, f"tcp sport {link.port} drop")
        self.assert_all_say(ranks, f"rank 2 ({link.source}) to rank 1", ALIVE, seconds=4)

    def test_a_rank_that_cannot_be_dialled_is_named_also_by_itself(self):
        for comms, verdict in ("tcp", "drop"), ("quic", "reject with tcp reset"):
            self.doCleanups()
            self.setUp()
            # The first two connections pass, with which the other hosts try its port as they meet.
            self.filter(2, f"iifname lan tcp flags == syn numgen inc mod 9999 > 1 {verdict}")
            host = self.hosts.addresses[2]
            words = f"to rank 2 ({host}:", ALIVE, f"of {host}"
            self.assert_all_say(self.launch(comms), *words, seconds=LIVENESS + 2)

    def drop_large_packets(self):
        for host in range(3):
            # A veth would hand many packets over as one.
            self.on(host, "ip", "link", "set", "lan", "gso_max_segs", "1")
        self.filter(2, "iifname lan meta length > 1450 drop")

    def test_a_small_mtu_is_named_on_tcp(self):
        ranks = self.train("tcp")
        self.drop_large_packets()
        self.assert_all_say(ranks, "to rank 2 (", ALIVE, "small packets pass and large ones do not")

    def test_quic_finds_a_small_mtu_and_goes_on(self):
        ranks = self.train("quic")
        self.drop_large_packets()
        self.await_steps(ranks, 10)

    def test_a_host_that_is_cut_off_one_way_names_itself(self):
        for comms, hook, side in ("tcp", "input", "iifname"), ("quic", "output", "oifname"):
            self.doCleanups()
            self.setUp()
            ranks = self.train(comms, places=(0, 1, 2, 2))
            self.filter(2, f"{side} lan drop", hook)
            for error in self.errors(ranks):
                self.assertRegex(error, "lost rank [23]: it is (frozen or )?cut off")

    def test_a_link_that_is_reset_is_no_death(self):
        ranks = self.train("tcp")
        link = self.data_links(1, 2)[-1]
        self.reset(1, link)
        self.assert_all_say(ranks, link.source, ALIVE, "it was reset")

    def test_launchers_restart_a_job_whose_link_broke(self):
        launchers = self.start_on([0, 1, 2], *ENDLESS, "--comms", "tcp", "--dp", 3)
        self.await_steps(launchers, 3)
        self.reset(1, self.data_links(1, 2)[-1])
        deadline = time.monotonic() + PATIENCE
        for launcher in launchers:
            while "after a broken link" not in self.read_line(launcher, deadline):
                pass
        self.await_steps(launchers, 3)

    def test_heartbeats_that_are_reset_or_dropped_are_dialled_again(self):
        ranks = self.train("tcp")
        beats = [
            (host, each)
            for host in range(3)
            for to in {0, 1, 2} - {host}
            for each in self.dialled(host, to)
            if each.received > HANDSHAKE_BYTES
        ]
        self.assertEqual({host for host, _ in beats}, {0, 1, 2})
        for host, connection in beats:
            if host == 0:
                self.filter(host, f"tcp dport {connection.port} drop")
            else:
                self.reset(host, connection)
        self.assert_outlives_the_limit(ranks)

    def test_slow_links_and_a_suspended_job_are_not_dead(self):
        ranks = self.train("tcp")
        self.hosts.shape("500kbit")
        for number in signal.SIGSTOP, signal.SIGCONT:
            for rank in ranks:
                self.hosts.signal(rank.pid, number)
            time.sleep(LIVENESS if number == signal.SIGSTOP else 0)
        self.assert_outlives_the_limit(ranks)


if __name__ == "__main__":
    unittest.main(verbosity=2)
