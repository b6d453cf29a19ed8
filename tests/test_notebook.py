"""How clipft behaves as a guest in someone's Python process."""

import gc
import json
import os
import pickle
import re
import signal
import threading
from pathlib import Path

import nbclient
import nbformat
import pytest

import clipft
from clipft.models.encoder import Encoder
from clipft.util.signals import STOP_SIGNALS
from support import TINY, summary

INTERRUPTED = """
import os, pathlib, signal, threading, time

def interrupt():
    header = pathlib.Path("stopped/run.json")
    while not (header.exists() and "has_trained" in header.read_text()):
        time.sleep(0.01)
    os.killpg(0, signal.SIGINT)  # as Jupyter's stop button does

threading.Thread(target=interrupt).start()
try:
    clipft.train(MODEL, "train.steps=100000", "run.dir=stopped", "data.workers=1", data=draw(24, 0))
except clipft.Interrupted:
    print("The kernel lives.")
"""


def test_the_example_runs_in_a_real_kernel_and_an_interrupted_cell_saves(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    notebook = nbformat.read(Path(__file__).parents[1] / "docs/example.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    nbclient.NotebookClient(notebook, timeout=240).execute()
    _, trained, searched, _, stopped = (
        json.dumps(c.outputs) for c in notebook.cells if c.cell_type == "code"
    )
    assert "60/60" in trained and not re.search(r"\b1/60", trained)  # redrawn in place
    assert "<b>Better: " in trained and "<polyline" in trained
    assert "Found: a blue ball on black" in searched
    assert "The kernel lives." in stopped and "Continue with: clipft.resume(ckpt='" in stopped
    assert summary("stopped")["status"] == "interrupted" and list(Path("stopped/checkpoints").iterdir())


def test_a_call_leaves_the_process_as_it_was_even_if_it_fails(monkeypatch):
    def state():
        gc.collect()
        models = sum(issubclass(type(each), Encoder) for each in gc.get_objects())
        return dict(os.environ), [*map(signal.getsignal, STOP_SIGNALS)], set(threading.enumerate()), models

    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    before = state()
    result = clipft.train(*TINY, "train.steps=2", "data.workers=1", "memory.background_save=true")
    with pytest.raises(clipft.ConfigError) as kept:
        clipft.train(*TINY, "train.batch_size=1")
    assert state() == before and kept.value
    assert pickle.loads(pickle.dumps(result)) == json.loads(json.dumps(result)) == summary(result["run_dir"])


def test_errors_advise_in_python():
    clipft.train(*TINY, "train.steps=1", "run.dir=run")
    with pytest.raises(clipft.ConfigError, match=r"`clipft\.resume\(ckpt='.*run'\)`"):
        clipft.train(*TINY, "run.dir=run")
