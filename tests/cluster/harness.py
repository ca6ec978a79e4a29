"""What the tests of jobs across hosts share."""

import json
import os
import select
import sys
import time
import unittest
from pathlib import Path

from hosts import TOKEN, Hosts

GRADMESH = Path(os.environ["GRADMESH"]).resolve()
REFERENCE = Path(__file__).resolve().parents[1] / "reference"
TRAIN = [GRADMESH, "train", "--model", REFERENCE / "tied", "--data", REFERENCE / "text.txt"]
TRAIN += "--device cpu --threads 1 --seq-len 8 --batch-size 6 --steps 6 --out out".split()
# A constant rate, so that a run which is stopped early has the losses of a short one.
ENDLESS = "--steps 1000000000 --schedule constant --warmup 0 --lr 1e-4".split()
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
LIVENESS = 3
PATIENCE = 120


class JobTest(unittest.TestCase):
    def setUp(self):
        self.hosts = self.enterContext(Hosts(3))

    def start_on(self, hosts, *flags, ranks=(1, 1, 1), **variables):
        """With our own launcher, the last host first."""
        cluster = ["--nnodes", len(hosts), "--master-addr", self.hosts.names[hosts[0]]]
        started = [
            self.hosts.start(
                host,
                [*TRAIN, *cluster, "--node-rank", place, "--nproc", ranks[place]]
                + [str(flag).replace("HOST", str(host)) for flag in flags],
                **variables,
            )
            for place, host in reversed(list(enumerate(hosts)))
        ]
        return started[::-1]

    def finish(self, processes, status=0):
        outputs = ["".join(process.communicate(timeout=PATIENCE)) for process in processes]
        self.assertEqual(
            [process.returncode for process in processes], [status] * len(processes), outputs
        )
        self.assertNotIn(TOKEN, "".join(outputs))
        return outputs

    def losses(self, out="out"):
        lines = (self.hosts.folder / out / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def assert_one_ranks_losses(self, *flags, out="out"):
        self.finish(
            [self.hosts.start(0, [*TRAIN, *flags, "--nproc", 1, "--out", "alone", "--overwrite"])]
        )
        for found, expected in zip(self.losses(out), self.losses("alone"), strict=True):
            self.assertLess(abs(found / expected - 1), 2e-5)

    def await_checkpoint(self, out="out"):
        deadline = time.monotonic() + PATIENCE
        while not (self.hosts.folder / out / "checkpoints/step-20").exists():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def assert_named(self, processes, words, seconds):
        """Each prints `words` within `seconds` from now, and then fails."""
        started, heard = time.monotonic(), []
        for process in processes:
            text = ""
            while words not in text:
                left = max(started + seconds - time.monotonic(), 0)
                self.assertTrue(select.select([process.stderr], [], [], left)[0], f"late: {text}")
                text += (more := os.read(process.stderr.fileno(), 4096).decode())
                self.assertTrue(more, text)
            heard.append(time.monotonic() - started)
        print(f"\n  `{words}` after {max(heard):.2f} s", end=" ", file=sys.stderr)
        self.finish(processes, status=1)

    def start_endless(self, comms, *flags, ranks=(1, 2, 1), **variables):
        """On 4 ranks, ranks 1 and 2 are in different pairs of `--tp 2`."""
        flags = [*ENDLESS, "--checkpoint-every", 20, "--liveness-seconds", LIVENESS, *flags]
        started = self.start_on(
            [0, 1, 2], "--comms", comms, "--tp", 2, *flags, ranks=ranks, **variables
        )
        self.await_checkpoint("out0" if "outHOST" in flags else "out")
        return started

    def for_each_transport(self, case):
        for comms in "tcp", "quic":
            self.doCleanups()
            self.setUp()
            case(comms)
