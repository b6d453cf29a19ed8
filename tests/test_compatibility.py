"""What released versions promised: their names, and the runs that they stored."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest

import clipft
from clipft.cli import COMMANDS, parser_of
from clipft.config.convert import from_plain, walk
from clipft.config.saved import is_same_training, to_saved
from clipft.config.schema import Config
from support import cli, lines, losses, summary

ROOT, FIXTURES = Path(__file__).parents[1], Path(__file__).parent / "fixtures"


def public_surface():
    for name in COMMANDS:
        command = importlib.import_module(f"clipft.commands.{name}")
        yield from (f"clipft {name} {flag}" for flag in parser_of(name, command)._option_string_actions)
        arguments = walk(command.Arguments) if hasattr(command, "Arguments") else ()
        yield from (f"clipft {name} {argument}=" for argument, _, _ in arguments)
    yield from (f"choice {path.parent.name}={path.stem}" for path in ROOT.glob("conf/*/*.yaml"))
    yield from (f"key {name}" for name, _, _ in walk(Config))
    for name in clipft.__all__:
        yield f"python {name}"
        if inspect.isfunction(function := getattr(clipft, name)):
            yield from (f"python {name}({parameter})" for parameter in inspect.signature(function).parameters)


def test_no_public_name_goes_and_none_comes_by_accident():
    frozen, now = set((FIXTURES / "public_surface.txt").read_text().splitlines()), set(public_surface())
    assert not frozen - now, "Programs rely on these."
    assert not now - frozen, "List these in public_surface.txt, if they are to be kept for good."


def test_a_format_1_run_always_resumes():
    run = shutil.copytree(FIXTURES / "format-1/run", "run")
    expected = json.loads((FIXTURES / "format-1/unbroken.json").read_text())
    assert cli("resume", "ckpt=run", "checkpoint.every_steps=1", "checkpoint.keep=1") == 0
    assert [line["keys"] for line in lines(run) if "keys" in line] == expected["keys"]
    assert [loss for _, loss in losses(run)] == pytest.approx(expected["losses"], rel=1e-3)
    assert set(expected["summary_fields"]) <= set(summary(run))
    assert set(expected["score_fields"]) <= set(summary(run)["after"])
    assert (Path(run) / "model/preprocessor_config.json").exists()  # though its first home was deleted
    assert cli("eval", "ckpt=run", "base=false") == 0


def test_a_requeued_job_recognises_a_run_from_before_the_least_warm_up():
    typed = clipft.load_config("model=vit-b-32", "tune=head")
    plain = to_saved(typed)[0]
    assert plain["optim"].pop("min_warmup_steps") == 50
    assert is_same_training(from_plain(Config, plain), typed)
