"""This process's place in a job, as torchrun, Slurm or `parallel.procs` states it. Imports no torch."""

import os
import subprocess
from dataclasses import dataclass

from clipft.errors import ConfigError

RENDEZVOUS_FILE = "CLIPFT_RENDEZVOUS"


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_world: int = 1
    restarts: int = 0

    @classmethod
    def from_environment(cls) -> "Job":
        env = os.environ
        restarts = int(env.get("TORCHELASTIC_RESTART_COUNT", 0)) + int(env.get("SLURM_RESTART_COUNT", 0))
        if "RANK" in env and "WORLD_SIZE" in env:
            local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), *local, restarts)
        # Only `srun` sets the step's count; a batch script that asked for many tasks is still one process.
        world = int(env.get("SLURM_STEP_NUM_TASKS", 1))
        if world > 1:
            per_node = -(-world // int(env.get("SLURM_STEP_NUM_NODES", 1)))
            return cls(int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), per_node, restarts)
        return cls(restarts=restarts)


def first_slurm_node() -> str:
    command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise ConfigError("The ranks cannot find each other. Set MASTER_ADDR to the first node.") from None
