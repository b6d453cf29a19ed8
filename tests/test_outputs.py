"""What `out=` names is never lost, shared or misnamed."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

from clipft.config.schema import CacheConfig
from clipft.errors import ConfigError
from clipft.inference.embeddings_file import write_embeddings
from clipft.inference.results import Output
from clipft.util import files
from models import zoo
from support import class_folders, cli


@pytest.mark.parametrize("name", ["labels.csv", "labels.html"])
def test_results_are_replaced_until_the_user_has_changed_them(name):
    zoo.pictures("photos", 3)
    words = "classify", *zoo.words("clip"), "images=photos", f"out={name}"
    assert cli(*words, "classes=[ant,bee]") == cli(*words, "classes=[lynx,wolf]") == 0
    written = Path(name).read_bytes()
    Path(name).write_bytes(corrected := written.replace(b"lynx", b"puma").replace(b"wolf", b"puma"))
    assert corrected != written and cli(*words, "classes=[ant,bee]") == 2
    assert Path(name).read_bytes() == corrected


def test_a_correction_that_is_saved_while_the_command_runs_is_kept():
    with pytest.raises(ConfigError, match="your own work"), Output("a.csv", CacheConfig(), ".csv").opened():
        Path("a.csv").write_text("mine")
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_two_commands_with_one_out_each_write_their_own_file():
    first, second = (Output("a.csv", CacheConfig(), ".csv") for _ in range(2))
    with first.opened() as slow:
        slow.write("the slow one's")
        with second.opened() as quick:
            quick.write("the quick one's")
        assert Path("a.csv").read_text() == "the quick one's"
    assert [path.read_text() for path in Path().iterdir()] == ["the slow one's"]


def test_of_two_commands_that_overwrite_nothing_the_later_stops():
    def overtaken():
        yield ["slow"], np.ones((1, 2))
        write_embeddings(Path("a.npz"), [(["quick"], np.ones((1, 2)))])

    with pytest.raises(ConfigError, match="not overwritten"):
        write_embeddings(Path("a.npz"), overtaken())
    with files.output_folder(Path("out")) as first:
        (first / "first").touch()
        with pytest.raises(ConfigError, match="Another command"), files.output_folder(Path("out")):
            pass
    with np.load("a.npz") as stored:
        assert (stored["keys"].tolist(), os.listdir("out")) == (["quick"], ["first"])


@pytest.mark.parametrize(("command", "written"), [("export", "model.safetensors"), ("audit", "issues.csv")])
def test_the_working_directory_is_filled_in_place_even_if_it_is_a_mount_point(command, written, monkeypatch):
    class_folders(photos := Path("photos").absolute(), 2)
    Path("mount/.output.partial/files/of-a-killed-command").mkdir(parents=True)
    monkeypatch.chdir(mount := Path("mount").absolute())

    def rename(source, target, real=os.rename):
        inside = [mount in Path(path).absolute().parents for path in (source, target)]
        if mount in (source, target) or inside[0] != inside[1]:
            raise OSError(errno.EBUSY, "a mount point")
        real(source, target)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, rename)
    data = ["data=folder", f"data.train={photos}"] if command == "audit" else []
    assert cli(command, *zoo.words("clip"), *data, "out=.") == 0
    assert written in os.listdir() and not [*Path().glob(".*"), *Path().glob("*killed*")]


@pytest.mark.parametrize(
    "words", ["embed images=. out=x.npy", "export format=onnx out=x.onnx", "audit data=demo out=x.csv"]
)
def test_a_name_that_promises_another_format_is_refused(words, capsys):
    assert cli(*words.split(), *zoo.words("clip")) == 2
    assert "out=" in capsys.readouterr().err and not os.listdir()
