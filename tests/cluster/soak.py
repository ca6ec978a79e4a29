"""Three hosts with private disks train through a random fault every half minute or so.

As root: GRADMESH=target/release/gradmesh python tests/cluster/soak.py [--minutes 10] [FLAGS…]
Any further flags are those of `gradmesh train`.
"""

import argparse
import contextlib
import random
import signal
import time

from fleet import Fleet
from hosts import Hosts

ALL = [0, 1, 2]


@contextlib.contextmanager
def killed_rank(fleet, host):
    ranks = set(fleet.hosts.processes(host)) - {fleet.launchers[host].pid}
    for rank in ranks:
        fleet.hosts.signal(rank, signal.SIGKILL)
    yield


@contextlib.contextmanager
def killed_host(fleet, host):
    fleet.power_off(host)
    yield
    fleet.power_on(host)


@contextlib.contextmanager
def frozen_host(fleet, host):
    fleet.hosts.signal_all(host, signal.SIGSTOP)
    yield
    fleet.hosts.signal_all(host, signal.SIGCONT)


@contextlib.contextmanager
def partition(fleet, host):
    fleet.hosts.unplug(host)
    yield
    fleet.hosts.reconnect(host)


@contextlib.contextmanager
def one_way_partition(fleet, host):
    fleet.hosts.drop(host)
    yield
    fleet.hosts.reconnect(host)


@contextlib.contextmanager
def full_disk(fleet, host):
    filler = fleet.disks[host] / "filler"
    with contextlib.suppress(OSError), open(filler, "wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    yield
    filler.unlink()


FAULTS = [killed_rank, killed_host, frozen_host, partition, one_way_partition, full_disk]


def soak(fleet, options):
    """Gives the seconds from the first step to the end."""
    dice, faults = random.Random(options.seed), []
    for host in ALL:
        fleet.start(host)
    fleet.await_step(0, 1)
    started = time.monotonic()
    while time.monotonic() - started < 60 * options.minutes:
        # Each kind has its turn before any comes again.
        faults = faults or dice.sample(FAULTS, len(FAULTS))
        fault, host = faults.pop(), dice.choice(ALL)
        period = options.period * dice.uniform(0.7, 1.3)
        seconds = period * dice.uniform(0.05, 0.6)
        place = f"{time.monotonic() - started:4.0f} s, step {fleet.step(host)}"
        print(f"{place}: {fault.__name__} {host}, for {seconds:.1f} s", flush=True)
        with fault(fleet, host):
            time.sleep(seconds)
        time.sleep(period - seconds)
        assert all(fleet.launchers[host].poll() is None for host in ALL), fleet.logs()
    step = max(map(fleet.step, ALL))
    for host in ALL:
        fleet.await_step(host, step + 1)
    fleet.launchers[0].send_signal(signal.SIGUSR1)
    fleet.finish(ALL)
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--period", type=float, default=30, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=1)
    options, flags = parser.parse_known_args()
    defaults = "--steps 1000000000 --liveness-seconds 5 --checkpoint-every 50 --keep 2"
    with Hosts(3) as hosts:
        hosts.shape("10mbit")
        fleet = Fleet(hosts, [*defaults.split(), "--max-restarts", 1000, *flags])
        seconds = soak(fleet, options)
        rows = fleet.rows(0)
        worst = fleet.compare_with_unbroken_run(ALL, len(rows))
        useful = sum(row["step_seconds"] for row in rows)
        starts = max(fleet.log(host).count("starting on") for host in ALL)
        print(
            f"{len(rows)} steps and {starts} starts in {seconds:.0f} s; losses off by {worst:.1e}"
        )
        print(f"the steps that count took {useful / seconds:.0%} of the time")


if __name__ == "__main__":
    main()
