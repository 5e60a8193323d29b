"""A real Slurm of two nodes, on loopback, with a config and a munge key of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
CONFIG = """\
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=100000 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8 RealMemory=100000 Gres=gpu:2
PartitionName=usual Nodes=n[1-2] Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=n[1-2] PriorityTier=2
"""


class Cluster:
    def __init__(self, home):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | {"SLURM_CONF": f"{home}/slurm.conf", "GLOO_SOCKET_IFNAME": "lo", "PATH": path}

    def run(self, *command, check=True):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, check=check).stdout.strip()

    def submit(self, *arguments):
        return self.run("sbatch", "--parsable", *arguments)

    def job(self, id):
        return dict(
            field.partition("=")[::2] for field in self.run("scontrol", "--oneliner", "show", "job", id).split()
        )

    def ended(self, id, seconds=300):
        for _ in range(seconds):
            if (job := self.job(id))["JobState"] in ("COMPLETED", "FAILED", "CANCELLED"):
                return job
            time.sleep(1)
        raise TimeoutError(job)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def cluster():
    with tempfile.TemporaryDirectory(prefix="slurm") as folder, ExitStack() as stack:  # a socket's path must be short
        home, slurm = Path(folder), Cluster(folder)
        (home / "state").mkdir()
        (home / "key").write_bytes(os.urandom(64))
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, ports=_free_ports(3)))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")

        def start(*command):
            daemon = subprocess.Popen(
                command, env=slurm.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        files = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "seed", "log")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        time.sleep(1)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        for _ in range(60):
            if slurm.run("sinfo", "--noheader", "--partition=usual", "--format=%D %t", check=False) == "2 idle":
                break
            time.sleep(0.5)
        else:
            raise TimeoutError("".join(log.read_text() for log in home.glob("*.log")))
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--user=root", "--signal=KILL", "--full", check=False)
