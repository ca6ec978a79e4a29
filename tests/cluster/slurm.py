"""The scripts of docs/slurm.md under a real Slurm of two nodes.

Usage, as root: GRADMESH=target/debug/gradmesh python tests/cluster/slurm.py
"""

import re
import signal
import unittest
from pathlib import Path

from harness import ENDLESS, GRADMESH, TRAIN, JobTest
from hosts import Hosts
from slurm_cluster import Slurm

PAGE = Path(__file__).resolve().parents[2] / "docs/slurm.md"
SCRIPT, _, OWN_LAUNCHER = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
FLAGS = TRAIN[2 : TRAIN.index("--steps")]
SHORT = TRAIN[TRAIN.index("--steps") : TRAIN.index("--out")]
CONSTANT_RATE = ENDLESS[ENDLESS.index("--schedule") :]


class UnderSlurm(JobTest):
    @classmethod
    def setUpClass(cls):
        cls.hosts = cls.enterClassContext(Hosts(2))
        cls.slurm = Slurm(cls.hosts)
        with_launcher, count = re.subn(r"(?m)^srun .*\n", lambda _: OWN_LAUNCHER, SCRIPT)
        assert count == 1
        (cls.hosts.folder / "train.sbatch").write_text(SCRIPT)
        (cls.hosts.folder / "launcher.sbatch").write_text(with_launcher)

    def setUp(self):
        """The tests share one cluster."""

    def submit(self, out, *flags, script="train.sbatch", tasks=1):
        resources = ["--nodes", 2, "--ntasks-per-node", tasks, "--time", 60]
        words = ["sbatch", "--parsable", *resources, script, out, *FLAGS, *flags]
        return self.slurm.run(*words, GRADMESH_LIVENESS_SECONDS=300)

    def assert_ends(self, job, state, status=0, requeues=0):
        self.assertEqual(self.slurm.ended(job), (state, status, requeues), self.slurm.output(job))

    def await_step(self, out):
        metrics = self.hosts.folder / out / "metrics.jsonl"
        self.slurm.wait_until("a step", lambda: metrics.exists() and metrics.stat().st_size, 0.005)

    def processes_of(self, out):
        """The ids of gradmesh's processes that write `out`."""

        def writes_it(process):
            try:
                words = Path(f"/proc/{process}/cmdline").read_text().split("\0")
                return out in words and GRADMESH.samefile(f"/proc/{process}/exe")
            except OSError:
                return False

        return list(filter(writes_it, self.hosts.processes(0) + self.hosts.processes(1)))

    def freeze(self, out):
        """Holds a run in its first steps, so that waiting for Slurm takes no CPU time."""
        self.await_step(out)
        frozen = self.processes_of(out)
        self.assertGreaterEqual(len(frozen), 2)
        for process in frozen:
            self.hosts.signal(process, signal.SIGSTOP)

    def test_a_failure_and_a_cancelled_job_are_not_requeued(self):
        refused = self.submit("refused", "--data", "missing.txt")
        cancelled = self.submit("cancelled", *ENDLESS)
        self.await_step("cancelled")
        self.slurm.run("scancel", cancelled)
        self.assert_ends(refused, "FAILED", status=2)
        self.assert_ends(cancelled, "CANCELLED")
        self.assertEqual(self.processes_of("cancelled"), [])
        last = f"cancelled/checkpoints/step-{len(self.losses('cancelled'))}"
        self.assertTrue((self.hosts.folder / last).exists(), self.slurm.output(cancelled))

    def test_four_ranks_and_a_chosen_layout_give_one_ranks_losses(self):
        for out, flags, tasks in [("mesh", ["--tp", 2], 2), ("auto", ["--layout", "auto"], 1)]:
            job = self.submit(out, *SHORT, *flags, "--nproc", 8, tasks=tasks)
            self.assert_ends(job, "COMPLETED")
            self.assertIn("4 ranks" if tasks == 2 else "as flags", self.slurm.output(job))
            self.assertIn("so --nproc 8 is ignored", self.slurm.output(job))
            self.assert_one_ranks_losses(out=out)

    def test_the_signal_before_the_time_limit_requeues_until_the_run_is_finished(self):
        runs = {
            "merged": ("train.sbatch", CONSTANT_RATE),
            "unmerged": ("train.sbatch", [*CONSTANT_RATE, "--lora-rank", 2, "--no-merge"]),
            "launched": ("launcher.sbatch", [*CONSTANT_RATE, "--nproc", 2]),
        }
        # The runs are endless until they are requeued, so none can finish before its signal.
        config = self.hosts.folder / "run.toml"
        config.write_text("steps = 1000000000")
        jobs = {}
        for out, (script, flags) in runs.items():
            jobs[out] = self.submit(out, *flags, "--config", config, script=script)
            self.freeze(out)
        listed = ",".join(jobs.values())
        # A hold has no effect until a job is requeued.
        self.slurm.run("scontrol", "hold", listed)
        self.slurm.run("scontrol", "update", f"JobId={listed}", "TimeLimit=5")
        stopped = self.submit("stopped", *SHORT, "--stop-after", 2)

        # Slurm looks at its time limits every 30 s, and sends SIGCONT before the signal.
        for job in stopped, *jobs.values():
            self.slurm.await_requeue(job)
        steps = max(len(self.losses(out)) for out in runs) + 3
        config.write_text(f"steps = {steps}")
        self.slurm.run("scontrol", "update", f"JobId={listed}", "TimeLimit=60")
        self.slurm.start_again([stopped, *jobs.values()])

        for out, (_, flags) in runs.items():
            self.assert_ends(jobs[out], "COMPLETED", requeues=1)
            self.assertIn("resume  from", self.slurm.output(jobs[out]))
            self.assert_one_ranks_losses(*flags, "--steps", steps, out=out)
        self.assertFalse((self.hosts.folder / "unmerged/model").exists())
        # Its second start takes no step, and so is its last.
        self.assert_ends(stopped, "COMPLETED", requeues=1)


if __name__ == "__main__":
    unittest.main(verbosity=2)
