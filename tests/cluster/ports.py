"""Firewalls, fixed ports, encryption, and what a job takes of its machine.

As root, with PyTorch installed:
GRADMESH=target/debug/gradmesh python tests/cluster/ports.py
"""

import select
import signal
import subprocess
import sys
import time
import unittest

from harness import ENDLESS, GRADMESH, LIVENESS, PATIENCE, TRAIN, JobTest

BENCH = [GRADMESH, "bench", "comms", "--bytes", 4096, "--seconds", 0.01]
FIRST_PORT = 7000
# The hosts of four ranks. With `--port`, rank 1 has FIRST_PORT + 1, and rank 2 the next.
PLACES = [0, 1, 1, 2]
# Writes every packet that passes a host's interface to a file, until it is ended.
CAPTURE = """
import socket
packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
packets.bind(("lan", 0))
with open("packets", "wb", buffering=0) as file:
    print("listening", flush=True)
    while True:
        file.write(packets.recv(1 << 16))
"""
STORE = """
import time, torch.distributed
store = torch.distributed.TCPStore("127.0.0.1", 29500, is_master=True, wait_for_workers=False)
print("listening", flush=True)
time.sleep(600)
"""


class Ports(JobTest):
    def start_ranks(self, words, places=PLACES, ranks=None, **variables):
        """As torchrun, mpirun and srun do: with no launcher of ours to speak for them."""
        variables = {
            "MASTER_ADDR": self.hosts.names[0],
            "MASTER_PORT": 29500,
            "WORLD_SIZE": len(places),
            "GRADMESH_LIVENESS_SECONDS": LIVENESS,
        } | variables
        return [
            self.hosts.start(
                host,
                words,
                RANK=rank,
                LOCAL_RANK=places[:rank].count(host),
                LOCAL_WORLD_SIZE=places.count(host),
                **variables,
            )
            for rank, host in enumerate(places)
            if ranks is None or rank in ranks
        ]

    def start_helper(self, host, program):
        helper = self.hosts.start(host, [sys.executable, "-c", program])
        self.assertTrue(select.select([helper.stdout], [], [], PATIENCE)[0])
        self.assertEqual(helper.stdout.readline(), "listening\n")
        return helper

    def firewall(self, host, *rules, hook="input"):
        """Replaces the rules for what `host` exchanges with the others."""
        side = "iifname" if hook == "input" else "oifname"
        lines = ["flush ruleset", "table inet wall {", "chain rules {"]
        lines += [f"type filter hook {hook} priority 0"]
        lines += [f'{side} "lan" {rule}' for rule in rules] + ["}", "}", ""]
        words = ["ip", "netns", "exec", self.hosts.namespace(host), "nft", "-f", "-"]
        subprocess.run(words, input="\n".join(lines), text=True, check=True, timeout=PATIENCE)

    def admit_only(self, ports):
        """UDP gets no pass for being an answer, so it must also be sent from those ports."""
        for host in range(3):
            opened = f"th dport {ports(host)} accept"
            self.firewall(host, opened, "tcp flags syn / syn,ack drop", "meta l4proto udp drop")

    def assert_all_say(self, processes, *words, never=()):
        outputs = self.finish(processes, status=1)
        for output in outputs:
            for expected in words:
                self.assertRegex(output, expected)
            for unexpected in "died", "frozen", *never:
                self.assertNotIn(unexpected, output)
        return outputs

    def test_a_job_needs_only_its_ports_and_can_start_again_on_them(self):
        self.admit_only(lambda host: f"{FIRST_PORT}-{FIRST_PORT + PLACES.count(host)}")
        for comms, master_port in ("auto", FIRST_PORT), ("quic", FIRST_PORT + 1):
            flags = ["--comms", comms, "--port", FIRST_PORT]
            self.finish(self.start_ranks([*BENCH, *flags], MASTER_PORT=master_port))
            train = [*TRAIN, *flags, "--tp", 2, "--overwrite"]
            self.finish(self.start_ranks(train, MASTER_PORT=master_port))
            self.assert_one_ranks_losses()

    def test_beside_torchruns_store_the_coordinator_has_the_first_port(self):
        self.start_helper(0, STORE)
        self.admit_only(lambda _: f"{{ 29500, {FIRST_PORT}-{FIRST_PORT + 2} }}")
        store = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        for comms in "tcp", "quic":
            self.finish(self.start_ranks([*BENCH, "--comms", comms, "--port", FIRST_PORT], **store))
        taken = self.start_ranks([*BENCH, "--port", 29500], ranks=[0], **store)
        self.assert_all_say(taken, "port 29500 of node01.*torchrun's store has it")
        closed = self.start_ranks([*BENCH, "--port", 8000], GRADMESH_JOIN_TIMEOUT=2, **store)
        self.assert_all_say(closed, r"port 8000 of (node01|10\.77\.0\.1)\b.*firewall")

    def test_a_host_that_takes_no_connections_is_named_to_all(self):
        cases = [
            ("tcp", "drop", "no answer"),
            ("quic", "reject with tcp reset", "refused"),
            ("tcp", "reject with icmpx admin-prohibited", "unreachable"),
        ]
        for comms, verdict, symptom in cases:
            self.firewall(1, f"tcp flags syn / syn,ack {verdict}")
            started = time.monotonic()
            self.assert_all_say(
                self.start_ranks([*BENCH, "--comms", comms]),
                rf"TCP port \d+ of 10\.77\.0\.2 \(rank 1: {symptom}\).*firewall.*--port",
                never=["10.77.0.1", "10.77.0.3"],
            )
            print(f"\n  {verdict}: {time.monotonic() - started:.2f} s", end=" ", file=sys.stderr)

    def test_one_closed_port_is_named(self):
        for comms, protocol in ("tcp", "tcp"), ("quic", "udp"):
            self.firewall(1, f"{protocol} dport {FIRST_PORT + 2} drop")
            self.assert_all_say(
                self.start_ranks([*BENCH, "--comms", comms, "--port", FIRST_PORT]),
                rf"{protocol.upper()} port {FIRST_PORT + 2} of 10\.77\.0\.2 \(rank 2",
                never=["10.77.0.1", "10.77.0.3"],
            )

    def test_with_only_the_master_port_open_every_host_is_named(self):
        self.admit_only(lambda _: 29500)
        hosts = [rf"port \d+ of {name} " for name in ("node01", "10.77.0.2", "10.77.0.3")]
        self.assert_all_say(self.start_ranks([*BENCH, "--comms", "quic"]), *hosts, "--port")

    def test_a_host_that_may_not_dial_is_named(self):
        self.firewall(2, "tcp dport != 29500 tcp flags syn / syn,ack drop", hook="output")
        self.assert_all_say(self.start_ranks(BENCH), r"rank 3 on 10\.77\.0\.3 cannot reach TCP")

    def test_a_closed_master_port_is_named_and_the_wait_says_for_whom(self):
        self.firewall(0, "tcp flags syn / syn,ack reject with tcp reset")
        started = self.start_ranks(BENCH, GRADMESH_JOIN_TIMEOUT=2)
        outputs = self.assert_all_say(started, "port 29500 of node01.*firewall.*--port")
        self.assertIn("waiting for ranks 1, 2, 3 of 4", outputs[0])
        self.assertIn("waiting for rank 0 at port 29500 of node01", outputs[3])

    def test_a_coordinator_that_falls_silent_is_given_up(self):
        # The first note is due after half of this time, and shows that rank 1 has joined.
        first, second = self.start_ranks(BENCH, ranks=[0, 1], GRADMESH_JOIN_TIMEOUT=4)
        self.assertTrue(select.select([second.stderr], [], [], PATIENCE)[0])
        self.assertIn("waiting for ranks 2, 3 of 4", second.stderr.readline())
        first.send_signal(signal.SIGSTOP)
        self.assert_named([second], "lost rank 0: it is frozen or cut off", LIVENESS + 2)

    def test_under_quic_none_of_our_words_can_be_read(self):
        capture = self.start_helper(0, CAPTURE)
        started = self.start_on([0, 1, 2], *ENDLESS, "--comms", "quic", "--checkpoint-every", 20)
        self.await_checkpoint()
        self.hosts.signal(self.hosts.process_of(2, 2), signal.SIGKILL)
        self.assert_named(started[:2], "lost rank 2", PATIENCE)
        capture.kill()
        packets = (self.hosts.folder / "packets").read_bytes()
        # Each connection's first bytes, which show that the capture works.
        self.assertIn(b"gradmsh1", packets)
        words = ["join ", "roster", "accepted", "misses", "watch ", "link ", "lost ", "report"]
        for word in *words, "launcher", "gradmesh", "10.77.0.", "--comms", "it died":
            self.assertFalse(word.encode() in packets, word)

    def test_shared_memory_never_has_a_name_that_a_signal_could_leave(self):
        # Making or removing a name would change the folder's time.
        script = """mount -t tmpfs own /dev/shm && touch -d @7 /dev/shm && "$@" &&
            stat -c 'changed at %Y.' /dev/shm"""
        words = ["unshare", "--mount", "sh", "-c", script, "-", *TRAIN, "--nproc", 2]
        (output,) = self.finish([self.hosts.start(0, words)])
        self.assertIn("over shared memory", output)
        self.assertIn("changed at 7.", output)

    def test_the_soft_limit_on_open_files_is_raised_and_the_hard_one_named(self):
        def start(limit, places):
            words = ["prlimit", f"--nofile={limit}", *BENCH]
            return self.start_ranks(words, places, GRADMESH_LIVENESS_SECONDS=30)

        self.finish(start("48:", [0] * 64))
        coordinator = start("20:20", [0] * 24)[0]
        self.assert_all_say([coordinator], "limit of 20 open files.*ulimit -Hn")


if __name__ == "__main__":
    unittest.main(verbosity=2)
