import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import clipft
from clipft.cli import COMMANDS
from clipft.config.overrides import sweep
from clipft.units import GIB
from support import TINY, cli

CONF = Path(__file__).parents[1] / "conf"


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_answers_without_torch(command):
    words = [command, "--help"] if command else ["--help"]
    script = f"""
import sys
from clipft.cli import main
try:
    main({words})
finally:
    assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "usage: clipft" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_choice_composes_into_a_frozen_config(path):
    config = clipft.load_config(f"{path.parent.name}={path.stem}", "model.name=some-model")
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.train.batch_size = 1


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("train.batchsize=8", "train.batch_size"),
        ("batch_size=8", "train.batch_size"),
        ("model=vit-b32", "vit-b-32"),
        ("optim.schedule=cosin", "cosine"),
        ("precision=bf-16", "bf16"),
        ("train.batch_size=0", "at least 1"),
        ("train.batch_size=many", "a whole number"),
        ("memory.budget=16", "like 3GiB"),
        ("optim.lr=nan", "a number"),
        ("device=gpu", "cuda"),
        ("tune.image_blocks=2", "tune=last"),
        ("eval.patience=2", "eval.every_steps"),
        ("--config-dir=missing", "not a folder"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_and_leaves_nothing(word, hint, capsys):
    assert cli("train", word) == 2
    assert hint in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "typed",
    ["shards/{000..009}.tar", "~/my pics (1)/", "données/猫.tar", "a=b,c.tar", "it's.tar", "007", "a\\b"],
)
def test_paths_work_unquoted(typed):
    assert clipft.load_config(f"data.train={typed}").data.train == (str(Path(typed).expanduser().absolute()),)


def test_values_arrive_as_people_mean_them():
    config = clipft.load_config(
        "data.template=a photo of a {}, up close.",
        "data.train=[a/{0,1}.tar, b]",
        "memory.host_budget=3GiB",
        "train.max_time=11h30m",
        "optim.lr=3e-5",
        "optim.clip_norm=null",
    )
    assert config.data.template == "a photo of a {}, up close."
    assert [Path(path).name for path in config.data.train] == ["{0,1}.tar", "b"]
    assert (config.memory.host_budget, config.train.max_time) == (3 * GIB, 41400)
    assert (config.optim.lr, config.optim.clip_norm) == (3e-5, None)


@pytest.mark.parametrize(
    ("mode", "lr", "augment"),
    [("full", 1e-5, True), ("lora", 1e-4, True), ("last", 1e-4, False), ("head", 5e-4, False)],
)
def test_defaults_follow_the_tuning(mode, lr, augment):
    config = clipft.load_config(f"tune={mode}")
    assert (config.optim.lr, config.data.augment) == (lr, augment)


def test_users_add_their_own_yaml_and_its_mistakes_are_caught(tmp_path):
    (tmp_path / "experiment").mkdir()
    mine = tmp_path / "experiment" / "mine.yaml"
    mine.write_text("---\ndefaults:\n  - override /model: tiny\ntrain:\n  batch_size: 5\n")
    config = clipft.load_config("experiment=mine", config_dir=tmp_path)
    assert (config.model.name, config.train.batch_size) == ("tiny", 5)
    mine.write_text("# @package _global_\ntrain:\n  epoch: 5\n")
    with pytest.raises(clipft.ConfigError, match=r"train\.epochs"):
        clipft.load_config("experiment=mine", config_dir=tmp_path)


def test_cfg_job_prints_the_resolved_config_without_credentials(capsys):
    assert cli("train", "tune=lora", "data.train=http://me:secret@127.0.0.1/a.tar", "--cfg", "job") == 0
    shown = capsys.readouterr().out
    assert yaml.safe_load(shown)["optim"]["lr"] == 1e-4
    assert "secret" not in shown


def test_a_sweep_splits_at_commas_outside_brackets():
    assert sweep(["a=1,2", "b=x{0,1}", "c=range(2)"]) == [
        [f"a={a}", "b=x{0,1}", f"c={c}"] for a in (1, 2) for c in (0, 1)
    ]


def test_multirun_trains_each_combination_in_its_own_folder():
    assert cli("train", "--multirun", *TINY, "train.steps=1", "optim.lr=0.1,0.2", "run.dir=sweep") == 0
    configs = [yaml.safe_load(Path(f"sweep/{number}/config.yaml").read_text()) for number in (0, 1)]
    assert [config["optim"]["lr"] for config in configs] == [0.1, 0.2]


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    assert cli("train", *TINY, "optim=adamw-8bit") == 2
    assert 'pip install "clipft[8bit]"' in capsys.readouterr().err
