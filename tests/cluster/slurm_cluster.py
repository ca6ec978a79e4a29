"""A private Slurm on `Hosts`. It needs Debian's slurmctld, slurmd, slurm-client and munge."""

import os
import re
import subprocess
import time

from harness import GRADMESH, PATIENCE

ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
SETTINGS = """
ClusterName=gradmesh
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}
SlurmdSpoolDir={state}/%n
SlurmctldPidFile={state}/controller.pid
SlurmdPidFile={state}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
# The nodes claim more cores than the machine may have.
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Its controller and its commands run on host 0. Its daemons end with `hosts`."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.daemons = []
        self.state = hosts.folder / "slurm"
        self.state.mkdir()
        self.variables = {
            "SLURM_CONF": str(self.state / "slurm.conf"),
            "PATH": os.pathsep.join([str(self.state), os.environ["PATH"], "/usr/sbin"]),
        }
        (self.state / "gradmesh").symlink_to(GRADMESH)
        self.write_settings()
        self.start_daemons()

    def write_settings(self):
        nodes = list(zip(self.hosts.names, self.hosts.addresses, strict=True))
        text = SETTINGS.format(controller="{}({})".format(*nodes[0]), state=self.state)
        text += "".join(f"NodeName={name} NodeAddr={at} CPUs=8\n" for name, at in nodes)
        (self.state / "slurm.conf").write_text(text)
        # Nothing here uses cgroups, but slurmd would look for their version, and hosts mount none.
        (self.state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.state / "munge.key").touch(mode=0o600)
        (self.state / "munge.key").write_bytes(os.urandom(128))

    def start_daemons(self):
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={self.state}/munge.{name}" for flag, name in files.items()]
        self.start_daemon(0, "munged", "--foreground", "--force", *flags)
        self.wait_until("munge", (self.state / "munge.socket").exists)
        self.start_daemon(0, "slurmctld", "-D")
        for host, name in enumerate(self.hosts.names):
            (self.state / name).mkdir()
            self.start_daemon(host, "slurmd", "-D")
        self.wait_until("idle nodes", lambda: self.run("sinfo", "-h", "-o", "%T") == "idle")

    def start_daemon(self, host, name, *flags):
        logged = ["sh", "-c", 'exec "$@" >"$0" 2>&1', self.state / f"{name}{host}.log"]
        self.daemons.append(self.hosts.start(host, [*logged, name, *flags], **self.variables))

    def start(self, *words, **variables):
        return self.hosts.start(0, words, **self.variables, **variables)

    def run(self, *words, **variables):
        process = self.start(*words, **variables)
        printed, errors = process.communicate(timeout=PATIENCE)
        if process.returncode:
            raise subprocess.SubprocessError(f"{words}: {errors}\n{self.logs()}")
        return printed.strip()

    def job(self, job):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job)))

    def ended(self, job):
        """Waits for its end. Returns its state, its exit status and how often it was requeued."""
        self.wait_until(f"the end of job {job}", lambda: self.job(job)["JobState"] in ENDED)
        found = self.job(job)
        return found["JobState"], int(found["ExitCode"].split(":")[0]), int(found["Restarts"])

    def await_requeue(self, job):
        """Waits until it is pending again, or has ended instead."""
        states = ENDED | {"PENDING"}
        self.wait_until(f"a requeue of job {job}", lambda: self.job(job)["JobState"] in states)

    def start_again(self, jobs):
        """Spares requeued jobs Slurm's delay of two minutes, and releases them."""
        # A node refuses a credential from the second in which it revoked the job's last one.
        time.sleep(1)
        self.run("scontrol", "update", "JobId=" + ",".join(jobs), "StartTime=now")
        self.run("scontrol", "release", ",".join(jobs))

    def output(self, job):
        return (self.hosts.folder / f"slurm-{job}.out").read_text()

    def logs(self):
        files = [*self.state.glob("*.log"), *self.hosts.folder.glob("slurm-*.out")]
        return "\n".join(f"{file.name}:\n{file.read_text()[-2000:]}" for file in sorted(files))

    def wait_until(self, what, holds, interval=0.3):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            has_lost_daemon = any(daemon.poll() is not None for daemon in self.daemons)
            if has_lost_daemon or time.monotonic() > deadline:
                raise TimeoutError(f"waited in vain for {what}\n{self.logs()}")
            time.sleep(interval)
