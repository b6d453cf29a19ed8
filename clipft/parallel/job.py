"""A process's place in a job, and the start of `parallel.procs` ranks that end together. Imports no torch."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from clipft.errors import ClipftError, ConfigError, Interrupted
from clipft.util.host import usable_cores
from clipft.util.signals import StopSignals

RENDEZVOUS_FILE = "CLIPFT_RENDEZVOUS"
GRACE_SECONDS = 30.0  # for the other ranks to notice a dead one and say so

T = TypeVar("T")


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


def run_ranks(procs: int, work: Callable[[], T]) -> T:
    """Run the picklable `work` in fresh interpreters; returns or raises what the first rank did."""
    with tempfile.TemporaryDirectory(prefix="clipft-ranks-") as folder, StopSignals() as signals:
        ranks = [_start(rank, procs, Path(folder), work) for rank in range(procs)]
        try:
            _wait(ranks, signals)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()
        if signals.received and not Path(folder, "0").exists():
            raise Interrupted(signals.received)  # before the run had begun
        return _outcome(ranks, Path(folder))


def _start(rank: int, procs: int, folder: Path, work: Callable[[], Any]) -> subprocess.Popen[bytes]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": procs, "LOCAL_WORLD_SIZE": procs}
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // procs)),
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    env = defaults | os.environ | {name: str(value) for name, value in place.items()}
    env |= {
        RENDEZVOUS_FILE: str(folder / "store"),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-P", "-m", "clipft.parallel.job", str(folder / str(rank))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env)
    assert process.stdin
    pickle.dump(work, process.stdin)  # through a pipe, since a config may hold credentials
    process.stdin.flush()
    return process


def _wait(ranks: list[subprocess.Popen[bytes]], signals: StopSignals) -> None:
    forwarded, deadline = False, float("inf")
    while None in (codes := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if signals.received and not forwarded:
            forwarded = True
            for process in ranks:
                process.send_signal(signals.received)
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)


def _outcome(ranks: list[subprocess.Popen[bytes]], folder: Path) -> Any:
    files = [folder / str(rank) for rank in range(len(ranks))]
    outcomes = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
    errors = [outcome for outcome in outcomes if isinstance(outcome, ClipftError)]
    if causes := [error for error in errors if error.exit_code != 1]:
        raise causes[0]
    for rank, (process, file) in enumerate(zip(ranks, files, strict=True)):
        if not file.exists():
            code = process.returncode
            fate = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"failed with code {code}"
            raise ClipftError(f"Rank {rank} {fate}. `clipft resume` continues from the last checkpoint.")
    if errors:
        raise errors[0]
    return outcomes[0]


def _serve(result_file: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # quietly, until the run has something to save
    work = pickle.load(sys.stdin.buffer)

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        outcome = work()
    except ClipftError as error:
        outcome = error
    except KeyboardInterrupt:
        outcome = Interrupted(signal.SIGINT)
    result_file.write_bytes(pickle.dumps(outcome))
    sys.exit(outcome.exit_code if isinstance(outcome, ClipftError) else 0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
