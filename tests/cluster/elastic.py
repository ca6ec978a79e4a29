"""Jobs that go on when a host is lost, and take in one that comes.

As root: GRADMESH=target/debug/gradmesh python tests/cluster/elastic.py
"""

import re
import select
import signal
import sys
import time
import unittest

from fleet import Fleet
from harness import GRADMESH, LIVENESS, PATIENCE, JobTest

ALL = [0, 1, 2]
STEPS = 500
# The link sets the pace, so that a run outlasts its faults on any machine.
SLOW, FAST = "4mbit", "10gbit"


class Elastic(JobTest):
    def start_fleet(self, *flags, hosts=ALL, steps=STEPS, **settings):
        self.hosts.shape(SLOW)
        flags = ["--steps", steps, "--liveness-seconds", LIVENESS, *flags]
        fleet = Fleet(self.hosts, flags, **settings)
        for host in hosts:
            fleet.start(host)
        fleet.await_step(hosts[0], 12)
        return fleet

    def conclude(self, fleet, hosts, steps=STEPS):
        self.hosts.shape(FAST)
        fleet.finish(hosts)
        self.assertTrue((fleet.out(hosts[0]) / "model/model.safetensors").exists(), fleet.logs())
        worst = fleet.compare_with_unbroken_run(hosts, steps)
        print(f"\n  losses off by {worst:.1e}", end=" ", file=sys.stderr)

    def assert_goes_on(self, fleet, hosts, fault):
        """After `fault`, `hosts` come to steps that nobody has taken, in time."""
        fault()
        started = time.monotonic()
        # Steps that were under way may still end.
        fleet.await_step(hosts[0], max(map(fleet.step, hosts)) + 3)
        seconds = time.monotonic() - started
        print(f"\n  trains again after {seconds:.1f} s", end=" ", file=sys.stderr)
        self.assertLess(seconds, LIVENESS + 10, fleet.logs())

    def await_return(self, fleet, host):
        """Until all three have saved again."""
        fleet.await_step(host, max(map(fleet.step, ALL)) + 12)

    def lose_in_turn(self, order, *flags):
        """The first comes back with its old disk, the second as a new machine, the last never."""
        fleet = self.start_fleet("--checkpoint-every", 5, *flags)
        for turn, lost in enumerate(order):
            others = [host for host in ALL if host != lost]
            self.assert_goes_on(fleet, others, lambda lost=lost: fleet.power_off(lost))
            if turn == 1:
                fleet.replace(lost)
            if turn < 2:
                fleet.power_on(lost)
                self.await_return(fleet, lost)
        # Without --node-rank, either may be the first machine.
        self.hosts.shape(FAST)
        fleet.finish(others)
        self.conclude(
            fleet, sorted(others, key=lambda host: not (fleet.out(host) / "model").exists())
        )
        return fleet

    def test_each_host_is_lost_in_turn_under_fsdp(self):
        self.lose_in_turn([2, 1, 0], "--fsdp", 3, "--comms", "tcp")

    def test_each_host_is_lost_in_turn_under_a_pipeline(self):
        fleet = self.lose_in_turn([1, 0, 2], "--pp", 3, "--comms", "quic")
        self.assertIn("`--pp 2` for `--pp 3`", fleet.log(0))

    def test_ddp_loses_at_most_a_step_and_a_host_that_shuts_down_loses_none(self):
        fleet = self.start_fleet("--dp", 3, "--port", 29500)
        reached = []

        def lose():
            fleet.power_off(1)
            reached.append(max(map(fleet.step, ALL)))

        self.assert_goes_on(fleet, [0, 2], lose)
        resumed = int(re.findall(r"resume  from .*step-(\d+)", fleet.log(0))[0])
        self.assertGreaterEqual(resumed, reached[0] - 1)
        fleet.power_on(1)
        self.await_return(fleet, 1)
        fleet.launchers[2].terminate()
        fleet.finish([2])
        self.conclude(fleet, [0, 1])
        self.assertIn(f"step-{fleet.step(2)}\n", fleet.log(0))

    def test_a_job_that_is_split_goes_on_in_one_part(self):
        fleet = self.start_fleet("--checkpoint-every", 5, nnodes="1:3")
        self.assert_goes_on(fleet, [1, 2], lambda: self.hosts.unplug(0))
        fleet.await_words(0, "since the job may be going on there")
        # Nor does the first machine start alone after a reboot.
        step = fleet.step(0)
        fleet.power_off(0)
        fleet.start(0, "--resume", GRADMESH_JOIN_TIMEOUT=2)
        fleet.finish([0], status=1)
        self.assertRegex(fleet.log(0), "error: gave up waiting .* may be going on there")
        self.assertNotIn("firewall", fleet.log(0))
        self.assertEqual(fleet.step(0), step)
        fleet.power_on(0)
        self.await_return(fleet, 0)
        self.conclude(fleet, ALL)

    def test_ctrl_c_on_a_host_that_is_cut_off_ends_nothing_elsewhere(self):
        fleet = self.start_fleet("--dp", 3, nnodes="1:3")
        self.hosts.unplug(0)
        fleet.launchers[0].send_signal(signal.SIGINT)
        fleet.finish([0], status=1)
        fleet.await_words(1, "starting on 2 of 3")
        self.hosts.reconnect(0)
        fleet.start(0, "--resume")
        fleet.await_words(1, "starting on 3 of 3", count=2)
        self.conclude(fleet, ALL)

    def test_a_new_machine_at_an_old_address_casts_no_vote(self):
        fleet = self.start_fleet("--dp", 3, nnodes="1:3")
        self.assert_goes_on(fleet, [1, 2], lambda: self.hosts.unplug(0))
        fleet.launchers[2].terminate()
        fleet.await_words(1, "starting on 1 of 3")
        fleet.finish([2])
        # Host 1 trains on, out of reach of the first and of a new third.
        self.hosts.unplug(1)
        fleet.replace(2)
        self.hosts.reconnect(0)
        fleet.start(2)
        fleet.await_words(2, "since the job may be going on there")
        self.assertEqual(fleet.log(0).count("starting on"), 1)

    def test_a_host_with_too_little_of_the_checkpoint_waits_for_another(self):
        fleet = self.start_fleet("--fsdp", 3, nnodes="1:3")
        for host in 1, 2:
            fleet.launchers[host].terminate()
        fleet.await_words(0, "waiting for a machine that has the rest")
        fleet.finish([1, 2])
        fleet.start(1)
        self.conclude(fleet, [0, 1])
        # Host 2 has missed the end of that job, and does not hold up the next.
        for host in 0, 2:
            fleet.start(host, "--steps", 3, "--out", f"next{host}")
        fleet.finish([0, 2])

    def test_a_frozen_host_does_not_keep_a_shared_folder(self):
        fleet = self.start_fleet("--checkpoint-every", 5, is_shared=True)
        self.assert_goes_on(fleet, [1, 2], lambda: self.hosts.signal_all(0, signal.SIGSTOP))
        self.hosts.signal_all(0, signal.SIGCONT)
        fleet.await_words(1, "starting on 3 of 3 machines", count=2)
        self.conclude(fleet, ALL)

    def test_a_machine_with_other_settings_does_not_end_the_job(self):
        fleet = self.start_fleet("--checkpoint-every", 5)
        self.assert_goes_on(fleet, [0, 1], lambda: fleet.launchers[2].kill())
        for flags, words in (
            (["--lr", 0.5], "--lr 0.5"),
            (["--max-restarts", 7], "--max-restarts 7"),
        ):
            fleet.start(2, *flags)
            fleet.finish([2], status=2)
            self.assertIn(words, fleet.log(2))
        self.conclude(fleet, [0, 1])

    def test_a_spare_that_never_takes_part_has_not_succeeded(self):
        fleet = self.start_fleet(hosts=[0, 1], nnodes="1:2")
        fleet.start(2)
        fleet.await_words(2, "spare")
        fleet.launchers[0].send_signal(signal.SIGUSR1)
        fleet.finish([0, 1])
        fleet.finish([2], status=1)
        self.assertIn("this machine took no part in it", fleet.log(2))

    def test_the_next_job_starts_while_the_last_is_still_ending(self):
        run = f"{GRADMESH} run --nnodes 2:3 --master-addr {self.hosts.names[0]} --nproc 1 --"
        refused = f"sh -c '[ $RANK = 0 ] && sleep 1 && exit 2; exec sleep {PATIENCE}'"
        script = f"{run} {refused}; {run} echo second"
        started = [self.hosts.start(host, ["sh", "-c", script]) for host in ALL]
        for output in self.finish(started):
            self.assertIn("second\n", output)

    def test_a_launcher_that_is_heard_again_in_time_ends_no_rank(self):
        run = [GRADMESH, "run", "--nnodes", "2:3", "--master-addr", self.hosts.names[0]]
        run += ["--nproc", 1, "--liveness-seconds", LIVENESS, "--", "sh", "-c"]
        started = [self.hosts.start(host, [*run, "echo up; sleep 6; echo done"]) for host in ALL]
        self.assertTrue(select.select([started[2].stdout], [], [], PATIENCE)[0])
        # Past the limit on silence, and within the grace that ranks then get.
        started[2].send_signal(signal.SIGSTOP)
        time.sleep(0.9 * LIVENESS)
        started[2].send_signal(signal.SIGCONT)
        for output in self.finish(started):
            self.assertIn("done\n", output)

    def test_ctrl_z_on_one_host_suspends_all(self):
        fleet = self.start_fleet()
        fleet.launchers[1].send_signal(signal.SIGTSTP)
        fleet.await_words(0, "is suspended")
        time.sleep(0.3)
        step = fleet.step(0)
        time.sleep(LIVENESS + 1)
        self.assertEqual(fleet.step(0), step)
        fleet.launchers[1].send_signal(signal.SIGCONT)
        self.conclude(fleet, ALL)
        self.assertNotIn("again", fleet.logs())

    def test_a_firewall_between_launchers_is_named_on_each(self):
        for match in "tcp flags & (syn | ack) == syn", "tcp dport != 29500 ct state new":
            self.hosts.reconnect(2)
            self.hosts.drop(2, f'iifname "lan" {match}')
            started = self.start_on(ALL, "--liveness-seconds", LIVENESS)
            for output in self.finish(started, status=1):
                place = rf"machine 2 cannot be reached at port \d+ of {self.hosts.addresses[2]}"
                self.assertRegex(output, f"error: {place}.*firewall")


if __name__ == "__main__":
    unittest.main(verbosity=2)
