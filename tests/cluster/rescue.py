"""Jobs across hosts that lose a rank or fill a disk, and keep their work.

As root: GRADMESH=target/debug/gradmesh python tests/cluster/rescue.py
"""

import os
import select
import signal
import subprocess
import time
import unittest

from harness import ENDLESS, GRADMESH, LIVENESS, PATIENCE, TRAIN, JobTest

DDP = [*ENDLESS, "--dp", 3, "--dropout", 0.1, "--liveness-seconds", LIVENESS]


class Rescue(JobTest):
    def count_lines(self, out):
        path = self.hosts.folder / out / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def await_step(self, step, out):
        deadline = time.monotonic() + PATIENCE
        while self.count_lines(out) < step:
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def await_words(self, process, words):
        deadline, text = time.monotonic() + PATIENCE, ""
        while words not in text:
            left = max(deadline - time.monotonic(), 0)
            self.assertTrue(select.select([process.stderr], [], [], left)[0], text)
            text += (more := os.read(process.stderr.fileno(), 4096).decode())
            self.assertTrue(more, text)

    def saved_steps(self, out):
        names = os.listdir(self.hosts.folder / out / "checkpoints")
        return sorted(int(name.removeprefix("step-")) for name in names)

    def assert_goes_on_unbroken(self, step, out, first_out):
        flags = [*DDP, "--stop-after", step + 3]
        outputs = self.finish(self.start_on([0, 1, 2], *flags, "--out", out, "--resume"))
        self.assertIn(f"resume  from {first_out}/checkpoints/step-{step}", outputs[0])
        self.finish(self.start_on([0, 1, 2], *flags, "--out", "whole"))
        self.assertEqual(self.losses(first_out), self.losses("whole"))

    def test_survivors_on_one_disk_save_once_when_rank_0_is_killed(self):
        started = self.start_on([0, 1, 2], *DDP)
        self.await_step(5, "out")
        self.hosts.signal(self.hosts.process_of(0, 0), signal.SIGKILL)
        outputs = self.finish(started, status=1)
        self.assertEqual("".join(outputs).count("has saved the last whole step"), 1, outputs)
        [step] = self.saved_steps("out")
        self.assertIn(step - self.count_lines("out"), (0, 1))
        self.assert_goes_on_unbroken(step, "out", "out")

    def test_each_private_disk_gets_the_last_step_when_a_host_is_cut_off(self):
        started = self.start_on([0, 1, 2], *DDP, "--out", "outHOST", "--comms", "quic")
        self.await_step(5, "out0")
        self.hosts.unplug(2)
        self.finish(started, status=1)
        steps = [step for host in range(3) for step in self.saved_steps(f"out{host}")]
        self.assertEqual(len(steps), 3)
        self.assertEqual(steps[0], self.count_lines("out0"))
        self.assertLessEqual(max(steps) - min(steps), 1)
        switch = self.hosts.namespace("switch")
        subprocess.run(f"ip -n {switch} link set port2 master bridge0".split(), check=True)
        self.assert_goes_on_unbroken(max(steps), "outHOST", "out0")

    def test_a_stop_on_a_full_disk_waits_for_room(self):
        disk = self.hosts.mount_disk("disk", "2m")
        flags = [*TRAIN, *ENDLESS, "--fsdp", 2, "--out", "disk/out"]
        launcher = self.hosts.start(0, flags, TMPDIR=self.hosts.folder)
        self.await_step(2, "disk/out")
        with self.assertRaises(OSError):
            (disk / "filler").write_bytes(bytes(4 << 20))
        self.await_words(launcher, "the lines are held")
        launcher.send_signal(signal.SIGTERM)
        self.await_words(launcher, "is not saved yet")
        (disk / "filler").unlink()
        self.finish([launcher])
        self.assertEqual(self.saved_steps("disk/out"), [self.count_lines("disk/out")])

    def test_the_first_rolling_checkpoint_leaves_the_models_room(self):
        run = [GRADMESH, "train", "--device", "cpu", "--nproc", 1, "--steps", 2]
        self.finish([self.hosts.start(0, [*run, "--out", "roomy"])])
        model_bytes = (self.hosts.folder / "roomy/model/model.safetensors").stat().st_size
        # With its two moments, a checkpoint is three times the model.
        disk = self.hosts.mount_disk("disk", int(3.6 * model_bytes))
        flags = ["--checkpoint-minutes", 1e-9, "--retry-minutes", 0, "--out", disk / "out"]
        [output] = self.finish([self.hosts.start(0, [*run, *flags])])
        self.assertIn("it would leave no room for the model", output)
        self.assertEqual((disk / "out/model/model.safetensors").stat().st_size, model_bytes)


if __name__ == "__main__":
    unittest.main()
