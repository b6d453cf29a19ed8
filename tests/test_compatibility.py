"""What released versions stored. Each fixture was written by that version, and is never made again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import clipft
import released_data
from clipft.config.convert import from_plain
from clipft.config.saved import is_same_training, to_saved
from clipft.config.schema import Config
from support import cli, lines, losses, summary

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = {
    "1d8ab78": (released_data.write_table, "set/labels.csv"),
    "deac3fd": (released_data.write_folder, "set"),
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_stopped_by_a_release_keeps_its_split_and_resumes_to_the_same_weights(release, capsys):
    write, location = RELEASES[release]
    write("set")
    shutil.copytree(FIXTURES / release / "run", "run")
    expected = json.loads((FIXTURES / release / "unbroken.json").read_text())
    assert (
        cli("resume", "ckpt=run", f"data.train={location}", "checkpoint.every_steps=1", "checkpoint.keep=9")
        == 0
    )
    assert cli("resume", "ckpt=run/checkpoints/step-00000004") == 0  # which this version has written
    trained = [line["keys"] for line in lines("run") if "keys" in line]
    assert trained == expected["keys"]
    assert summary("run")["after"]["images"] == len(expected["held_out"])
    assert [loss for _, loss in losses("run")] == pytest.approx(expected["losses"], rel=1e-4)
    capsys.readouterr()
    assert cli("eval", "ckpt=run", "base=false", "--json") == 0
    assert f'"images": {len(expected["held_out"])}' in capsys.readouterr().out
    unbroken = load_file(FIXTURES / release / "unbroken.safetensors")
    # A key's bias has no gradient but rounding, which Adam scales up and which differs between processors.
    names = [name for name in unbroken if not name.endswith("k_proj.bias")]
    weights = load_file("run/model/model.safetensors")
    torch.testing.assert_close([weights[n] for n in names], [unbroken[n] for n in names], rtol=0, atol=1e-4)


def test_a_first_release_run_whose_samples_differ_stops_with_the_ways_on(capsys):
    released_data.write_folder("set")
    Path("set/0.txt").write_bytes("a caf\xe9".encode("cp1252"))
    shutil.copytree(FIXTURES / "deac3fd/run", "run")
    assert cli("resume", "ckpt=run", "data.train=set") == 2
    said = capsys.readouterr().err
    assert "data.allow_changes=true" in said and "data.encoding=" in said
    assert cli("resume", "ckpt=run", "data.train=set", "data.allow_changes=true") == 0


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
