"""What is typed is what is meant."""

from pathlib import Path

import pytest

import clipft
from clipft.config.convert import lookup
from support import TINY, cli


def from_yaml(key, text):
    section, _, name = key.rpartition(".")
    Path("experiment").mkdir(exist_ok=True)
    Path("experiment/mine.yaml").write_text(
        f"{section}:\n  {name}: {text}\n" if section else f"{key}: {text}"
    )
    return lookup(clipft.load_config("experiment=mine", config_dir="."), key)


@pytest.mark.parametrize(
    ("key", "meanings"),
    [
        ("train.max_time", {"11:30:00": 41400, "0:30:00": 1800, "1-12:00:00": 129600, "90m": 5400}),
        (
            "data.image_key",
            {text: text for text in ("no", "007", "1e-5", "1.10", "2024-01-02", "1_000", "0x1F")},
        ),
        ("train.compile", {"no": False, "yes": True, "off": False, "True": True}),
        ("optim.lr", {"1e-5": 1e-5, "1E-5": 1e-5, ".5": 0.5, "1_0": 10.0}),
        ("seed", {"007": 7, "010": 10, "1_000": 1000, "1e3": 1000, str(2**63 - 1): 2**63 - 1}),
        ("data.image_root", {"/data/${HOME}/x": "/data/${HOME}/x"}),
        ("optim.clip_norm", {"auto": 1.0, "null": None, "NULL": None}),
    ],
)
def test_a_value_means_the_same_in_yaml_and_on_the_command_line(key, meanings):
    assert {text: from_yaml(key, text) for text in meanings} == meanings
    assert {text: lookup(clipft.load_config(f"{key}={text}"), key) for text in meanings} == meanings


@pytest.mark.parametrize("text", ["a ${price} {}", "a ${seed} {}", "${oc.env:HOME} {}"])
def test_a_prompt_stays_text(text):
    assert from_yaml("data.template", text) == text
    assert clipft.load_config(f"data.template={text}").data.template == text


@pytest.mark.parametrize("text", ["${", "a\\${b}", "${seed}", "${oc.env:HOME}"])
def test_a_typed_path_stays_text(text):
    assert clipft.load_config(f"run.dir={text}").run.dir == text
    assert clipft.load_config({"run.dir": Path(text)}).run.dir == text


@pytest.mark.parametrize(
    ("text", "seconds"), [("1-12:00:00", 129600), ("1-12", 129600), ("0-1:30", 5400), ("3600", 3600)]
)
def test_slurms_durations_work(text, seconds, capsys):
    assert clipft.load_config(f"train.max_time={text}").train.max_time == seconds
    assert not capsys.readouterr().err


def test_a_small_bare_duration_is_warned_of(capsys):
    assert clipft.load_config("train.max_time=12").train.max_time == 12
    assert "12m or 12h" in capsys.readouterr().err


def test_auto_is_the_default_and_not_off():
    config = clipft.load_config("checkpoint.every_minutes=auto", "optim.clip_norm=auto")
    assert (config.checkpoint.every_minutes, config.optim.clip_norm) == (10, 1)


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["--lr", "1e-5"], "optim.lr=1e-5"),
        (["--batch-size=8"], "train.batch_size=8"),
        (["--train-data", "a.tar", "--lock-image"], "data.train=a.tar"),
        (["--accum-freq", "4"], "train.batch_size"),
        (["learning_rate=1e-5"], "optim.lr"),
        (["train.batch_size=1"], "nothing to contrast"),
        (["tune.rank=4"], "tune=lora"),
        (["optim=sgd", "optim.beta2=0.9"], "optim=adamw"),
        (["fit.max_time=20m"], "train.max_time"),
        (["loss.caption_weight=1"], "CoCa"),
        (["eval.metric=zero_shot_top1"], "class labels"),
        (["cache.dir=s3://bucket/cache"], "a folder on this machine"),
        (["run.dir=s3://me:secret@bucket/run"], "in the environment"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_the_fix(words, hint, capsys):
    assert cli("train", *TINY, *words) == 2
    assert hint in capsys.readouterr().err
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_one_pair_a_batch_is_allowed_where_it_has_rivals():
    assert cli("train", *TINY, "train.batch_size=1", "loss.extra_captions=4", "train.steps=1") == 0


def test_a_group_applies_after_a_whole_config():
    config = clipft.load_config("model=vit-l-14", "seed=3")
    assert clipft.load_config(config, "model=tiny") == clipft.load_config("model=tiny", "seed=3")
    assert clipft.load_config(config, "tune=head") == clipft.load_config(
        "model=vit-l-14", "seed=3", "tune=head"
    )
    assert clipft.load_config(config) == config
