"""Hosts that share no disk: what a save sends, and restarts on disks that are new or full."""

import json
import shutil
import signal
import subprocess
import time
import unittest

from harness import ENDLESS, PATIENCE, REFERENCE, TRAIN, JobTest
from hosts import shell

# Enough to outweigh the timing of the link at the start, which sends a varying amount.
SAVES = 10
WITHOUT_OUT = TRAIN[: TRAIN.index("--out")]


class Disks(JobTest):
    def start_ranks(self, hosts, *flags):
        """As in any start of one launch: a rank on each of `hosts`, in that host's own folder."""
        started = []
        for rank, host in enumerate(hosts):
            (self.hosts.folder / f"disk{host}").mkdir(exist_ok=True)
            words = ["env", "--chdir", f"disk{host}", *WITHOUT_OUT, *flags]
            job = {"RANK": rank, "WORLD_SIZE": len(hosts), "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
            job |= {"MASTER_ADDR": self.hosts.addresses[hosts[0]], "MASTER_PORT": 29500}
            started.append(self.hosts.start(host, words, GRADMESH_LAUNCH_ID="launch", **job))
        return started

    def bytes_sent_by(self, host):
        words = ["ip", "netns", "exec", self.hosts.namespace(host), "nstat", "-asz", "--json"]
        listed = subprocess.run(words, capture_output=True, check=True, timeout=PATIENCE)
        return json.loads(listed.stdout)["kernel"]["IpExtOutOctets"]

    def await_that(self, holds, ranks):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            if any(rank.poll() is not None for rank in ranks):
                self.fail([rank.communicate(timeout=PATIENCE) for rank in ranks])
            time.sleep(0.01)

    def test_a_shard_crosses_the_link_once_and_a_replica_never(self):
        config = json.loads((REFERENCE / "tied/config.json").read_text()) | {"vocab_size": 20000}
        (model := self.hosts.folder / "wide").mkdir()
        (model / "config.json").write_text(json.dumps(config))
        for layout, copies_sent in ("--dp", 0), ("--fsdp", 1):
            sent = []
            for number, saves in enumerate([[], ["--checkpoint-every", 1]]):
                before, out = self.bytes_sent_by(0), f"{layout[2:]}{number}"
                flags = ["--model", model, "--steps", SAVES, layout, 2, "--out", out, *saves]
                flags += ["--batch-size", 2, "--seq-len", 2]
                self.finish(self.start_ranks([0, 1], *flags))
                sent.append(self.bytes_sent_by(0) - before)
            shard = f"{out}/checkpoints/step-1/shard-00001.safetensors"
            own, copy = (
                (self.hosts.folder / f"disk{host}" / shard).read_bytes() for host in (0, 1)
            )
            self.assertTrue(own == copy)
            shards_sent = (sent[1] - sent[0]) / SAVES / len(own)
            self.assertAlmostEqual(shards_sent, copies_sent, delta=0.25)

    def test_a_new_rank_0_finds_the_default_folder_and_gets_the_whole_record(self):
        (self.hosts.folder / "disk0/runs/tied").mkdir(parents=True)
        self.finish(self.start_ranks([0, 1], "--stop-after", 3))
        shutil.rmtree(self.hosts.folder / "disk0")
        outputs = self.finish(self.start_ranks([2, 1]))
        self.assertIn("resume  from runs/tied-2/checkpoints/step-3", outputs[0])
        self.assert_one_ranks_losses(out="disk2/runs/tied-2")
        run = self.hosts.folder / "disk2/runs/tied-2"
        events = b"".join(path.read_bytes() for path in run.glob("events.out.tfevents.*"))
        self.assertEqual(events.count(b"train/loss"), 6)

    def test_a_restart_on_a_full_disk_trains_and_catches_up(self):
        flags = [*ENDLESS, "--out", "out", "--checkpoint-every", 4]
        self.finish(self.start_ranks([0, 1], *flags, "--stop-after", 4))
        (disk := self.hosts.folder / "disk2").mkdir()
        shell(f"mount -t tmpfs -o size=8m tmpfs {disk}")
        self.addCleanup(shell, f"umount --lazy {disk}")
        (disk / "out").mkdir()
        (disk / "out/.lock").write_text("of an earlier job")
        with self.assertRaises(OSError), open(disk / "filler", "wb") as filler:
            filler.write(bytes(9 << 20))

        ranks = self.start_ranks([2, 1], *flags, "--keep", 2)
        others = self.hosts.folder / "disk1/out/metrics.jsonl"
        self.await_that(lambda: others.read_text().count("\n") >= 10, ranks)
        (disk / "filler").unlink()
        self.await_that(
            lambda: any("." not in path.name for path in disk.glob("out/checkpoints/*")), ranks
        )
        ranks[0].send_signal(signal.SIGTERM)
        self.assertIn("training continues", self.finish(ranks)[0])

        losses = self.losses("disk2/out")
        self.assertEqual(losses, self.losses("disk1/out"))
        self.assert_one_ranks_losses(*ENDLESS, "--stop-after", len(losses), out="disk2/out")
        for name in ".launch", "flags.json":
            self.assertEqual((disk / "out" / name).read_text(), others.with_name(name).read_text())
        events = b"".join(path.read_bytes() for path in disk.glob("out/events.out.tfevents.*"))
        self.assertEqual(events.count(b"train/loss"), len(losses))


if __name__ == "__main__":
    unittest.main(verbosity=2)
