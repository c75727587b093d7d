"""A real Slurm of one node from Debian's packages, all of it in one temporary folder."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from helpers import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,requeue_delay=1
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ReturnToService=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:1
PartitionName=small Nodes=ALL Default=YES MaxTime=60
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@contextlib.contextmanager
def one_node_slurm():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with tempfile.TemporaryDirectory(dir="/tmp") as name, contextlib.ExitStack() as daemons:
        home = Path(name)

        def start(*command):
            log = daemons.enter_context((home / f"{command[0]}.log").open("w"))
            daemon = subprocess.Popen(command, stdout=log, stderr=log)
            daemons.enter_context(daemon)
            daemons.callback(daemon.terminate)
            return daemon

        def is_up():
            logs = "".join(path.read_text() for path in home.glob("*.log"))
            assert all(daemon.poll() is None for daemon in started), logs
            return slurm("sinfo", "--noheader", "--format=%t").strip() == "idle"

        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(host=host, home=home))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null")  # a card in name only
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # which needs no systemd
        (home / "key").write_bytes(os.urandom(128))
        os.environ["SLURM_CONF"] = str(home / "slurm.conf")
        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        options = [f"--{option}={home / file}" for option, file in files.items()]
        started = [start("munged", "--foreground", "--force", *options)]
        wait_until((home / "munge.socket").exists, started[0])
        started += [start("slurmctld", "-D"), start("slurmd", "-D")]
        wait_until(is_up)
        try:
            yield
        finally:
            slurm("scancel", "--partition=small")
            wait_until(lambda: not slurm("squeue", "--noheader"))
