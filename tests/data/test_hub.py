"""Data sets on a stand-in for the Hub."""

import huggingface_hub
import pytest
from huggingface_hub import constants

from clipft.config.schema import DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.sources.layout import VALIDATION
from clipft.data.sources.shards import remote as reader
from clipft.errors import DataError
from clipft.util.hub import snapshot
from data.kit import PETS, captions, picture, samples, tar_bytes, zip_bytes
from data.layouts import as_parquet
from hub_server import HubServer
from support import ON_CPU, cli, summary

ROWS = [{"image": {"bytes": picture(n), "path": f"{n}.jpg"}, "text": f"tile {n}"} for n in range(7)]
SPLITS = {"train": ROWS[:4], "validation": ROWS[4:6], "test": ROWS[6:]}
TABLES = {f"data/{name}-00000-of-00001.parquet": as_parquet(rows) for name, rows in SPLITS.items()}
TRAINED = {f"{n}.jpg": [f"tile {n}"] for n in range(4)}
FOLDER = {"a.jpg": picture("a"), "metadata.csv": b"file_name,text\na.jpg,loose\n"}
ARCHIVES = {
    "zipped": {"data/train.zip": zip_bytes(PETS), "data/test.zip": zip_bytes(PETS[:2])},
    "tarred": {"pets-101.tar": tar_bytes(PETS), "README.md": b"Pets"},
}


def forget():
    reader._names.cache_clear()
    snapshot.cache_clear()
    huggingface_hub.close_session()  # an earlier client may hold a proxy


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repos = {"tiles": TABLES, "loose": FOLDER} | ARCHIVES
    with HubServer({f"me/{name}@main": files for name, files in repos.items()}) as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HOME": str(tmp_path / "hub-home"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        forget()
        yield hub
    forget()


def test_a_data_set_works_by_name_and_only_its_splits_are_fetched(hub):
    words = "model=tiny", *ON_CPU, "data=hub", "data.train=[me/tiles,me/loose]", "data.val=me/tiles"
    assert cli("train", *words, "train.steps=1", "run.dir=run") == 0
    assert (summary("run")["samples"], summary("run")["after"]["images"]) == (5, 2)
    assert not [name for name in hub.downloaded if "test" in name]


def test_offline_the_downloaded_split_works_and_stands_in_for_no_other(hub, load, cache, monkeypatch):
    load("hf://datasets/me/tiles")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    forget()
    assert captions(load("hf://datasets/me/tiles")) == TRAINED
    with pytest.raises(DataError, match="could not be downloaded"):
        open_dataset(("hf://datasets/me/tiles",), DataConfig(), cache, VALIDATION)


@pytest.mark.parametrize(
    "revision", ["refs/convert/parquet", "refs/pr/3", "refs%2Fpr%2F3", "my%2Fbranch", "v1"]
)
@pytest.mark.parametrize("inner", ["", "/data"])
def test_a_revision_is_read_as_the_hubs_client_reads_it(hub, load, revision, inner):
    location = f"hf://datasets/me/set@{revision}{inner}"
    hub.repos[f"me/set@{huggingface_hub.parse_hf_uri(location).revision}"] = TABLES
    assert captions(load(location)) == TRAINED


@pytest.mark.parametrize(
    ("code", "message"), [("GatedRepo", "Accept its terms.*hf auth login"), ("Other", "403.*lacks a scope")]
)
def test_a_refusal_gives_the_hubs_reason(hub, load, code, message):
    hub.refusals["me/tiles"] = code, "The token lacks a scope."
    with pytest.raises(DataError, match=message):
        load("hf://datasets/me/tiles")


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_is_read_as_a_folder(name, hub, load):
    for location in (f"hf://datasets/me/{name}", f"hf://datasets/me/{name}/{next(iter(ARCHIVES[name]))}"):
        assert [sample.label for sample in samples(load(location))] == ["cat"] * 3 + ["chiên"] * 3
