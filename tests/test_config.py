import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import clipft
from clipft.cli import COMMANDS
from clipft.config.compose import sweep
from clipft.config.convert import from_plain, lookup
from clipft.config.schema import Config
from clipft.util.units import GIB
from support import TINY, cli

CONF = Path(__file__).parents[1] / "conf"


def with_value(key, value):
    group, name = key.split(".")
    return from_plain(Config, {group: {name: value}})


def test_every_help_answers_without_heavy_libraries():
    script = f"""
import sys
from clipft.cli import main
for words in {[["--help"], *([command, "--help"] for command in COMMANDS)]}:
    try:
        assert not main(words), words
    except SystemExit as stop:
        assert not stop.code, words
    assert not {{"torch", "pydantic", "chardet", "tenacity"}} & set(sys.modules), words
    print("<end>")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answers = done.stdout.split("<end>")[:-1]
    assert len(answers) == 1 + len(COMMANDS) and all("usage: clipft" in answer for answer in answers)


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
        ("train.batch_size=0", "greater than or equal to 1"),
        ("train.batch_size=many", "a valid integer"),
        ("memory.budget=16", "like 3GiB"),
        ("optim.lr=nan", "a finite number"),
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


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("train.batch_size", "8", 8),
        ("train.batch_size", 8.0, 8),
        ("train.batch_size", "\uff18", 8),
        ("optim.lr", 1, 1.0),
        ("optim.lr", "1e-5", 1e-5),
        ("memory.chunk_size", "auto", None),
        ("memory.recompute_text_blocks", "all", "all"),
        ("model.name", "auto", "auto"),
        ("model.name", 7, "7"),
        ("data.train", Path("a"), ("a",)),
        ("data.train", None, ()),
        ("data.weights", [3, 1], (3.0, 1.0)),
        ("cache.features", "1MiB", 2**20),
    ],
)
def test_plain_values_get_the_type_of_their_key(key, value, expected):
    assert repr(lookup(with_value(key, value), key)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.batch_size", True, "a valid integer."),
        ("train.batch_size", 1.5, "a valid integer."),
        ("train.batch_size", None, "a valid integer."),
        ("optim.lr", True, "a valid number."),
        ("train.compile", "maybe", "a valid boolean, or auto."),
        ("model.name", False, "a valid string."),
        ("data.weights", [1, 0], "greater than 0."),
        ("data.val_fraction", 1, "less than 1."),
        ("data.max_skipped", 2, "less than or equal to 1."),
        ("memory.budget", 0, "greater than 0."),
        ("memory.recompute_text_blocks", -1, "greater than or equal to 0, or 'all'."),
        ("memory.recompute_text_blocks", "al", "a valid integer, or 'all'. Did you mean 'all'?"),
        ("log.trackers", ["wand"], "'tensorboard' or 'wandb'. Did you mean 'wandb'?"),
        ("train.max_time", "soon", "a duration, like 90s, 45m, 11h30m or 11:30:00."),
    ],
)
def test_a_bad_value_is_refused_with_its_key_and_what_was_expected(key, value, message):
    with pytest.raises(clipft.ConfigError) as caught:
        with_value(key, value)
    shown = value[-1] if isinstance(value, list) else value
    assert str(caught.value).replace(
        "'", ""
    ) == f"{key}={shown} is not valid: it should be {message}".replace("'", "")


def test_users_add_their_own_yaml_and_its_mistakes_are_caught(tmp_path):
    (tmp_path / "experiment").mkdir()
    mine = tmp_path / "experiment" / "mine.yaml"
    mine.write_text("---\ndefaults:\n  - override /model: tiny\ntrain:\n  batch_size: 5\n")
    config = clipft.load_config("experiment=mine", config_dir=tmp_path)
    assert (config.model.name, config.train.batch_size) == ("tiny", 5)
    mine.write_text("# @package _global_\ntrain:\n  epoch: 5\n")
    with pytest.raises(clipft.ConfigError, match=r"train\.epochs"):
        clipft.load_config("experiment=mine", config_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("experiment/mine.yaml", "# nothing yet", "holds no settings"),
        ("experiment/mine.yaml", "train:\n  max_time: 11:30", "train.max_time='11:30' is not valid"),
        ("experiment/mine.yaml", "seed: 1\nseed: 2", "duplicate key seed"),
        ("experiment/mine.yaml", "train:\n\tepochs: 2", "line 2"),
        ("experiment/mine.yaml", "a: &a [*a]", "recursion"),
        ("experiment/mine.yaml", "seed:\xa01\ndevice: cpu", "no-break spaces"),
        ("experiment/mine.yaml", "# café\nseed: 1", "not UTF-8"),
        ("experiment/mine.yaml", "data:\n  train: ???", "marks data.train as required"),
        ("experiment/mine.yaml", "model: tiny", "- override /model: tiny"),
        ("experiment/mine.yaml", "train.epochs: 2", "nest keys"),
        ("experiment/mine.yaml", "seed:1", "with the space"),
        ("experiment/mine.yml", "seed: 1", "end in .yaml"),
        ("experiment/notebook.yaml", "seed: 1", "hidden by the built-in experiment=notebook"),
    ],
)
def test_yaml_that_would_be_misread_is_refused(name, text, told):
    path = Path(name)
    path.parent.mkdir()
    path.write_text(text, "cp1252" if told == "not UTF-8" else "utf-8")
    with pytest.raises(clipft.ConfigError, match=told):
        clipft.load_config(f"{path.parent}={path.stem}", config_dir=".")


def test_included_files_and_group_files_are_read_as_typed_too():
    for name, text in {
        "experiment/mine": "\ufeff# @package _global_\r\ndefaults: [base, override /model: mine]\r\n",
        "experiment/base": "data:\n  class_names: [001, no, 1.10]",
        "model/mine": "name: 1.10",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(f"{name}.yaml").write_text(text, "utf-8")
    config = clipft.load_config("experiment=mine", config_dir=".")
    assert (config.model.name, config.data.class_names) == ("1.10", ("001", "no", "1.10"))


def test_overrides_reach_interpolations_and_do_not_outlive_their_call():
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(
        "train:\n  max_time: 11:30:00\nrun:\n  dir: seed-${seed}\nseed: ???"
    )
    config = clipft.load_config("experiment=mine", "seed=3", config_dir=".")
    assert (config.run.dir, config.train.max_time) == ("seed-3", 41400)
    assert [clipft.load_config(*words).seed for words in (["seed=3"], [])] == [3, 0]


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


def test_a_notebook_keeps_a_checkpoint_that_its_drive_has_had_time_to_upload():
    assert clipft.load_config("experiment=notebook").checkpoint.keep == 2
