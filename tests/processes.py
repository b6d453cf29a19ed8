"""Real clipft processes that start in a moment, because they fork from one that has imported torch."""

import functools
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import troubles

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])
# The server ignores sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
PATIENCE_SECONDS = 120


class Process:
    """Runs `work(*arguments)`, which must be importable. `prepare` runs in the child first."""

    def __init__(self, work, *arguments, env=None, prepare=None):
        self.log = Path(tempfile.mkstemp(suffix=".log", dir=".")[1])
        self.process = CONTEXT.Process(target=_child, args=(work, arguments, env or {}, prepare, self.log))
        self.process.start()
        self.pid = self.process.pid

    @property
    def output(self):
        return self.log.read_text()

    def wait(self):
        self.process.join(PATIENCE_SECONDS)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"It hangs:\n{self.output}")
        return self.process.exitcode

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def wait_for_step(self, run, step):
        log = Path(run) / "metrics.jsonl"
        self.wait_until(lambda: log.exists() and f'{{"step": {step}, "epoch"' in log.read_text())


def command(*words, **options):
    from clipft.cli import main

    return Process(main, [str(word) for word in words], **options)


def fresh(*commands, env):
    """A new interpreter, for libraries that read their settings on import. It prints the exit codes."""
    script = f"from clipft.cli import main; print(list(map(main, {commands!r})))"
    return subprocess.run(
        [sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True
    )


def rank_environments(world=2):
    store = str(Path(tempfile.mkdtemp(dir=".")).absolute() / "store")
    job = {"WORLD_SIZE": str(world), "CLIPFT_RENDEZVOUS": store}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]


def ranks(*words, prepare=(None, None)):
    return [
        command(*words, env=env, prepare=own) for env, own in zip(rank_environments(), prepare, strict=True)
    ]


def in_a_child(test):
    """For the simulated GPU, which cannot be unregistered and would change what `torch.accelerator` says."""

    @functools.wraps(test)
    def run(**arguments):
        child = Process(call_test, test.__code__.co_filename, test.__name__, arguments)
        assert child.wait() == 0, child.output

    return run


def call_in(path, name, arguments, options):
    return runpy.run_path(path)[name](*arguments, **options)


def call_test(path, name, arguments):
    """The undecorated test function, which a child cannot import by name."""
    runpy.run_path(path)[name].__wrapped__(**arguments)


def _child(work, arguments, env, prepare, log):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(env)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under `nohup`
    if prepare:
        prepare()
    sys.exit(work(*arguments))


def stopped_at(step, number, *words):
    """`clipft train`, which sends itself a signal in this step."""
    return command("train", *words, prepare=partial(troubles.at_step, step, troubles.send_self, number))
