"""Jobs across hosts, under each launcher, and with hosts that fail.

As root, with PyTorch, safetensors and Open MPI installed:
GRADMESH=target/debug/gradmesh python tests/cluster/jobs.py
"""

import shlex
import signal
import subprocess
import time
import unittest

from harness import ENDLESS, LIVENESS, TORCHRUN, TRAIN, JobTest
from hosts import TOKEN
from safetensors.numpy import load_file


class Jobs(JobTest):
    def test_our_launcher_with_unequal_hosts(self):
        for comms in "tcp", "quic":
            flags = ["--comms", comms, "--tp", 2, "--overwrite"]
            outputs = self.finish(self.start_on([0, 1, 2], *flags, ranks=(1, 2, 1)))
            self.assertIn(f"4 ranks with FSDP, 2-way tensor parallelism over {comms}", outputs[0])
            self.assert_one_ranks_losses()

    def test_a_pipeline_on_a_slow_link_with_no_shared_folder(self):
        self.hosts.shape("100mbit")
        self.hosts.delay(0.005)
        flags = ["--pp", 2, "--out", "outHOST", "--checkpoint-every", 2]
        self.finish(self.start_on([0, 1], *flags, "--stop-after", 3))
        outputs = self.finish(self.start_on([0, 1], *flags, "--resume", "--comms", "quic"))
        self.assertIn("resume  from", outputs[0])
        self.assert_one_ranks_losses(out="out0")
        found, expected = (
            load_file(self.hosts.folder / out / "model/model.safetensors")
            for out in ("out0", "alone")
        )
        self.assertEqual(found.keys(), expected.keys())
        for name, weight in expected.items():
            self.assertLess(abs(found[name] - weight).max(), 1e-4, name)

    def test_torchrun(self):
        for comms in "tcp", "quic":
            cluster = [*TORCHRUN, "--nnodes=3", f"--master-addr={self.hosts.names[0]}"]
            train = [*TRAIN, "--comms", comms, "--overwrite"]
            self.finish(
                [self.hosts.start(n, [*cluster, f"--node-rank={n}", *train]) for n in range(3)]
            )
            self.assert_one_ranks_losses()

    def test_torchrun_restarts_a_local_job_that_has_no_token(self):
        flags = [*ENDLESS, "--checkpoint-every", 20, "--resume", "--stop-after", 600]
        launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
        process = self.hosts.start(0, [*launcher, *TRAIN, *flags], GRADMESH_TOKEN="")
        self.await_checkpoint()
        self.hosts.signal(self.hosts.process_of(0, 1), signal.SIGKILL)
        self.assertIn("resume  from", self.finish([process])[0])
        self.assert_one_ranks_losses(*ENDLESS, "--stop-after", 600)

    def test_mpirun(self):
        # It stands in for ssh.
        cases = (
            f'{name}) exec {shlex.join(self.hosts.entry(n))} sh -c "$*";;'
            for n, name in enumerate(self.hosts.names)
        )
        agent = self.hosts.folder / "agent"
        agent.write_text(f"#!/bin/sh\nhost=$1; shift\ncase $host in {' '.join(cases)} esac\n")
        agent.chmod(0o755)
        mpirun = [
            "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "--mca",
            "plm_rsh_agent",
            agent,
        ]
        mpirun += ["--mca", "oob_tcp_if_include", "lan", "--mca", "rtc", "^hwloc"]
        spread = ["-H", ",".join(self.hosts.names), "-x", "GRADMESH_TOKEN"]
        for comms in "tcp", "quic":
            train = [*TRAIN, "--master-addr", self.hosts.names[0], "--comms", comms, "--overwrite"]
            self.assertIn(
                "3 ranks", self.finish([self.hosts.start(0, [*mpirun, *spread, *train])])[0]
            )
            self.assert_one_ranks_losses()
        local = self.hosts.start(0, [*mpirun, "-n", 2, *TRAIN, "--overwrite"], GRADMESH_TOKEN="")
        self.assertIn("2 ranks", self.finish([local])[0])

    def test_the_variables_of_srun(self):
        job = {"SLURM_JOB_ID": 41, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 5}
        job |= {"SLURM_STEP_NODELIST": "node[01-02,03]", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1"}
        places = [
            {"SLURM_PROCID": n, "SLURM_NODEID": n // 2, "SLURM_LOCALID": n % 2} for n in range(5)
        ]
        self.finish(
            [self.hosts.start(place["SLURM_NODEID"], TRAIN, **job, **place) for place in places]
        )
        self.assert_one_ranks_losses()

    def test_tokens(self):
        for output in self.finish(self.start_on([0, 1], GRADMESH_TOKEN=""), status=2):
            self.assertIn("needs a token", output)
        self.finish(self.start_on([0, 1], "--no-token", GRADMESH_TOKEN=""))

        (self.hosts.folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
        (self.hosts.folder / "other").write_text("the token of some other job")
        cluster = [*TRAIN, "--overwrite", "--nnodes=2", "--master-addr=node01", "--token-file"]
        first = self.hosts.start(0, [*cluster, "token"], GRADMESH_TOKEN="")
        stranger = self.hosts.start(2, [*cluster, "other", "--node-rank=1"])
        self.assertIn("has another token", self.finish([stranger], status=2)[0])
        self.finish([first, self.hosts.start(1, [*cluster[:-1], "--node-rank=1"])])

    def test_a_local_job_listens_on_loopback_only(self):
        self.hosts.start(
            0,
            [*TRAIN, *ENDLESS, "--nproc=2", "--comms=quic", "--checkpoint-every=20"],
            GRADMESH_TOKEN="",
        )
        self.await_checkpoint()
        listed = subprocess.check_output(
            [*self.hosts.entry(0), "ss", "-Hlntu"], text=True
        ).splitlines()
        self.assertEqual({line.split()[4].rsplit(":")[0] for line in listed}, {"127.0.0.1"})

    def test_a_killed_rank_is_named_within_a_second(self):
        def case(comms):
            started = self.start_endless(comms)
            self.hosts.signal(self.hosts.process_of(1, 2), signal.SIGKILL)
            self.assert_named(started, "lost rank 2:", 1)

        self.for_each_transport(case)

    def test_a_frozen_rank_is_named_within_the_limit(self):
        def case(comms):
            started = self.start_endless(comms)
            self.hosts.signal(self.hosts.process_of(1, 2), signal.SIGSTOP)
            self.assert_named(started, "lost rank 2: it is frozen or cut off", LIVENESS)

        self.for_each_transport(case)

    def test_a_host_that_is_cut_off_is_named_also_by_itself(self):
        def case(comms):
            started = self.start_endless(comms)
            self.hosts.unplug(2)
            self.assert_named(started, "lost rank 3: it is", LIVENESS)

        self.for_each_transport(case)

    def test_a_cut_between_two_hosts_is_noticed(self):
        # The launchers then wait for the link to come back.
        started = self.start_endless(
            "tcp", "--tp", 1, "--dp", 2, ranks=(2, 1, 1), GRADMESH_JOIN_TIMEOUT=5
        )
        self.hosts.drop(1, f"ip saddr {self.hosts.addresses[2]}")
        self.assert_named(started, "failed, though both ranks live", LIVENESS)

    def test_a_firewall_against_udp_is_named(self):
        self.hosts.drop(1, "ip protocol udp")
        started = self.start_on([0, 1], "--comms", "quic", "--liveness-seconds", 1)
        for output in self.finish(started, status=1):
            self.assertRegex(output, "can reach UDP port .* of 10.77.0.2")

    def test_all_hosts_restart_by_themselves(self):
        started = self.start_endless("quic", "--max-restarts", 1, "--stop-after", 200)
        self.hosts.signal(self.hosts.process_of(2, 3), signal.SIGKILL)
        self.assertIn("resume  from", self.finish(started)[0])
        self.assert_one_ranks_losses(*ENDLESS, "--stop-after", 200)

    def test_the_first_host_rejoins_after_a_reboot(self):
        flags = ["--max-restarts", 1, "--stop-after", 200, "--overwrite"]
        first, *others = self.start_endless("tcp", *flags)
        first.kill()
        again = self.hosts.start(0, first.args[len(self.hosts.entry(0)) :])
        self.assertIn("resume  from", self.finish([again, *others])[0])
        self.assert_one_ranks_losses(*ENDLESS, "--stop-after", 200)

    def test_a_launcher_that_waits_can_be_started_again(self):
        def start(host):
            cluster = ["--nnodes=3", "--master-addr=node01", f"--node-rank={host}"]
            return self.hosts.start(host, [*TRAIN, *cluster])

        started = [start(0), start(1)]
        for host in 1, 0:
            time.sleep(0.5)
            started[host].kill()
            started[host].wait()
            started[host] = start(host)
        time.sleep(0.5)
        self.finish([*started, start(2)])

    def test_a_job_that_is_suspended_as_a_whole_goes_on(self):
        started = self.start_endless("quic", "--stop-after", 400)
        everyone = [process for host in range(3) for process in self.hosts.processes(host)]
        for number, seconds in (signal.SIGSTOP, LIVENESS + 1), (signal.SIGCONT, 0):
            for process in everyone:
                self.hosts.signal(process, number)
            time.sleep(seconds)
        self.finish(started)

    def test_a_rank_that_wakes_too_late_names_itself(self):
        started = self.start_endless("tcp")
        frozen = self.hosts.process_of(2, 3)
        self.hosts.signal(frozen, signal.SIGSTOP)
        time.sleep(LIVENESS)
        self.hosts.signal(frozen, signal.SIGCONT)
        self.assert_named(started, "lost rank 3: it", LIVENESS)

    def test_losing_only_udp_is_noticed(self):
        started = self.start_endless("quic")
        self.hosts.drop(2, "ip protocol udp")
        self.assert_named(started, "failed, though both ranks live", LIVENESS + 1)

    def lose_last_host(self, *flags):
        started = self.start_endless("tcp", "--tp", 1, *flags, ranks=(1, 1, 1))
        self.hosts.unplug(2)
        self.finish(started, status=1)

    def test_two_hosts_finish_what_three_began(self):
        self.lose_last_host()
        stop = ["--stop-after", len(self.losses()) + 10]
        outputs = self.finish(self.start_on([0, 1], *ENDLESS, *stop, "--resume"))
        self.assertIn("resume  from", outputs[0])
        self.assert_one_ranks_losses(*ENDLESS, *stop)


if __name__ == "__main__":
    unittest.main(verbosity=2)
