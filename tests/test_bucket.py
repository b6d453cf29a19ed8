"""Runs in a bucket, against moto's S3 server on loopback."""

import io
import json
import os
import shutil
import signal
import threading
import time
import uuid
from pathlib import Path

import boto3
import pytest
from moto.server import ThreadedMotoServer

import clipft
import processes
import troubles
from clipft.checkpoint import bucket, mirror
from clipft.checkpoint.bucket import Bucket, complete_steps
from clipft.checkpoint.mirror import Mirror
from data.kit import noise
from support import ON_CPU, TINY, assert_same_run, cli, saved_steps

RUN = (*TINY, "train.steps=6", "checkpoint.every_steps=2", "checkpoint.keep=1")
SECRET = "dummy-secret-key"


@pytest.fixture(scope="module")
def server():
    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    yield "http://{}:{}".format(*store.get_host_and_port())
    store.stop()


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", (0.01,) * 3)
    for name, seconds in {"RENEW_SECONDS": 0.2, "EXPIRY_SECONDS": 1.5, "SETTLE_SECONDS": 0}.items():
        monkeypatch.setattr(mirror, name, seconds)


@pytest.fixture
def aws(server, monkeypatch):
    settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": SECRET, "DEFAULT_REGION": "us-east-1"}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull, "ENDPOINT_URL": server}
    environment = {f"AWS_{name}": value for name, value in settings.items()} | {"NO_PROXY": "127.0.0.1"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return environment


@pytest.fixture
def url(aws):
    boto3.client("s3").create_bucket(Bucket=(name := uuid.uuid4().hex))
    return f"s3://{name}/runs/shop"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return clipft.train(*RUN, f"run.dir={tmp_path_factory.mktemp('unbroken')}")["run_dir"]


def steps_in(url):
    return complete_steps(Bucket(url).listing())


def test_killed_in_mid_upload_it_resumes_on_an_empty_machine(url, aws, unbroken):
    process = processes.command(
        "train", *RUN, f"run.dir={url}", env=aws, prepare=troubles.die_in_upload_of_step_4
    )
    assert process.wait() == -signal.SIGKILL, process.output
    assert steps_in(url) == [2] and any("step-00000004/" in name for name in Bucket(url).listing())
    shutil.rmtree("runs")
    assert cli("train", *RUN, f"run.dir={url}") == 2
    assert cli("resume", f"ckpt={url}") == 0
    shutil.rmtree("runs")
    assert_same_run(Bucket(url).fetch().path, unbroken)
    assert {name.split("/")[1] for name in Bucket(url).listing() if "step-" in name} == {"step-00000006"}
    assert not any(SECRET.encode() in Bucket(url).read(name) for name in Bucket(url).listing())


def test_failed_uploads_are_retried_and_cost_neither_the_run_nor_the_last_checkpoint(
    url, capsys, monkeypatch
):
    assert cli("train", *RUN, "train.steps=2", f"run.dir={url}") == 0
    write, attempts = Bucket.write, []

    def failing(self, name, file):
        if name.endswith("weights.safetensors"):
            attempts.append(name)
            raise ConnectionError(f"lost http://me:{SECRET}@127.0.0.1/x?X-Amz-Signature={SECRET}")
        write(self, name, file)

    with monkeypatch.context() as offline:
        offline.setattr(Bucket, "write", failing)
        assert cli("resume", "train.steps=6") == 1
    told = capsys.readouterr().err
    assert "the bucket is behind" in told and SECRET not in told and len(attempts) >= 4
    assert (steps_in(url), saved_steps(Bucket(url).local.path)) == ([2], [6])
    assert "summary.json" not in Bucket(url).listing()
    assert cli("resume", f"ckpt={url}") == 0
    assert steps_in(url) == [6] and "model/open_clip_model.safetensors" in Bucket(url).listing()
    assert not {"clipft-mirror", "clipft-lease"} & {thread.name for thread in threading.enumerate()}


def test_python_objects_go_to_the_bucket_too(url):
    pairs, words = (
        [(noise(n), f"tile {n}") for n in range(6)],
        ("model=tiny", *ON_CPU, "optim.schedule=constant"),
    )
    clipft.train(*words, "train.steps=2", f"run.dir={url}", data=pairs)
    shutil.rmtree("runs")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    resumed = clipft.resume("train.steps=4", ckpt=url)
    assert_same_run(resumed["run_dir"], clipft.train(*words, "train.steps=4", data=pairs)["run_dir"])
    assert clipft.load(url).encode_texts("a").shape == (1, 64)


def test_a_local_copy_that_is_behind_follows_the_bucket(unbroken):
    url = f"file://{Path('bucket').absolute()}"
    assert cli("train", *RUN, "train.max_time=0.01s", f"run.dir={url}") == 0
    Path("runs").rename("first-machine")
    assert cli("resume", f"ckpt={url}", "train.max_time=null") == 0
    shutil.rmtree("runs")
    Path("first-machine").rename("runs")
    assert cli("resume", f"ckpt={url}") == 0
    assert_same_run(Bucket(url).local.path, unbroken)


def test_a_damaged_checkpoint_in_the_bucket_falls_back_to_the_one_before(unbroken):
    shutil.copytree(unbroken, "bucket", ignore=shutil.ignore_patterns("summary.json"))
    shutil.copytree("bucket/checkpoints/step-00000006", "bucket/checkpoints/step-00000008")
    Path("bucket/checkpoints/step-00000008/state.json").write_text("{}")
    assert clipft.resume("train.steps=7", ckpt=f"file://{Path('bucket').absolute()}")["steps"] == 7


@pytest.mark.parametrize(
    "words", [("train", *RUN, "run.dir=s3://no-such-bucket/run"), ("resume", "ckpt=s3://none/a")]
)
def test_a_bucket_that_is_not_there_is_refused_at_once(words, aws, capsys):
    assert cli(*words) == 2
    assert "s3://no" in capsys.readouterr().err and not list(Path().glob("runs/*"))


def on_machine(name):
    (folder := Path.cwd().parent / name if Path.cwd().name in "ABC" else Path(name)).mkdir(exist_ok=True)
    os.chdir(folder)


def test_an_old_local_copy_never_overwrites_later_work(unbroken):
    url = f"file://{Path('bucket').absolute()}"
    on_machine("A")
    assert cli("train", *RUN, "train.max_time=0.01s", f"run.dir={url}") == 0
    on_machine("B")
    assert cli("resume", f"ckpt={url}", "train.max_time=null") == 0
    on_machine("A")
    assert cli("resume") == 0
    on_machine("C")
    assert_same_run(Bucket(url).fetch().path, unbroken)


def test_going_back_to_an_earlier_step_sets_the_later_ones_aside_in_the_bucket(capsys):
    url = f"file://{Path('bucket').absolute()}"
    assert cli("train", *RUN, "checkpoint.keep=3", "run.dir=bucket") == 0
    on_machine("A")
    assert cli("resume", f"ckpt={url}/checkpoints/step-00000002", "train.steps=3") == 0
    assert steps_in(url) == [2, 3] and "set-aside/1/step-00000004/manifest.json" in Bucket(url).listing()
    on_machine("B")
    assert cli("resume", f"ckpt={url}", "train.steps=4") == 0
    assert "killed" not in capsys.readouterr().err


def test_the_data_of_a_start_that_failed_does_not_stay():
    url, words = f"file://{Path('bucket').absolute()}", ("model=tiny", *ON_CPU)
    Path("bucket/own-data/train").mkdir(parents=True)
    Path("bucket/own-data/train/000001.tar").touch()
    clipft.train(*words, f"run.dir={url}", data=[(noise(n), f"tile {n}") for n in range(4)])
    assert [path.name for path in Path("bucket").rglob("*.tar")] == ["000000.tar"]


def mirror_of(url):
    (target := Bucket(url)).mark()
    return Mirror(target.local, target, keep=1, is_resumed=True)


def test_a_second_launch_is_refused_until_the_first_has_ended(url, capsys, monkeypatch):
    monkeypatch.setattr(mirror, "EXPIRY_SECONDS", 60)
    on_machine("A")
    assert cli("train", *RUN, "train.steps=2", "eval.metric=mean_recall", f"run.dir={url}") == 0
    with mirror_of(url):
        on_machine("B")
        assert cli("resume", f"ckpt={url}", "train.steps=4") == 2
        assert "in use by another launch" in capsys.readouterr().err and steps_in(url) == [2]
    assert cli("resume", f"ckpt={url}", "train.steps=4") == 0
    assert "Waiting" not in capsys.readouterr().out and steps_in(url) == [4]


@pytest.mark.parametrize(("machine", "age", "waits"), [("A", 0, False), ("B", 0, True), ("B", 3600, False)])
def test_the_lease_of_a_killed_launch_is_taken_over(machine, age, waits, capsys):
    url, left = f"file://{Path('bucket').absolute()}", Path("bucket/.lease").absolute()
    on_machine("A")
    with mirror_of(url):
        holder = left.read_text().split()[0]
    left.write_text(f"{holder} {time.time() - age}")
    on_machine(machine)
    with mirror_of(url):
        assert (holder in left.read_text()) == (machine == "A")
    assert ("Waiting" in capsys.readouterr().out) == waits and not left.exists()


def test_a_launch_that_was_taken_for_dead_uploads_nothing_more_and_fails(monkeypatch):
    url = f"file://{Path('bucket').absolute()}"
    monkeypatch.setattr(mirror, "RENEW_SECONDS", 5)  # it sleeps through the other's wait
    on_machine("A")
    (first := mirror_of(url)).__enter__()
    Path("../bucket/.lease").unlink()
    monkeypatch.setattr(mirror, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(mirror, "EXPIRY_SECONDS", 60)
    on_machine("B")
    with first._lease._lock:
        (second := mirror_of(url)).__enter__()
    first.run.note(id="first")
    with pytest.raises(clipft.ClipftError, match="in use by another launch"):
        first.__exit__(None)
    assert not Bucket(url).listing() and Path("../bucket/.lease").exists()
    second.__exit__(None)


@pytest.mark.parametrize("is_s3", [True, False])
def test_an_abandoned_upload_leaves_the_earlier_file_whole(is_s3, url, monkeypatch):
    monkeypatch.setattr(bucket, "_BLOCK_BYTES", 5 * 2**20)
    target, content = Bucket(url if is_s3 else f"file://{Path('bucket').absolute()}"), os.urandom(11 * 2**20)

    class Abandoned(io.BytesIO):
        def read(self, size):
            target.is_abandoned = self.tell() > 0
            return super().read(size)

    target.write("model/weights", io.BytesIO(content))
    with pytest.raises(InterruptedError):
        target.write("model/weights", Abandoned(bytes(len(content))))
    assert target.read("model/weights") == content and list(target.listing()) == ["model/weights"]
    assert "Uploads" not in boto3.client("s3").list_multipart_uploads(Bucket=url.split("/")[2])


def test_the_time_for_the_last_upload_follows_the_measured_speed():
    class Slow(io.BytesIO):
        def read(self, size):
            time.sleep(len(block := super().read(size)) / 8e6)
            return block

    uploader = mirror_of(f"file://{Path('bucket').absolute()}")
    uploader.bucket.write("weights", Slow(bytes(4_000_000)))
    assert 100 <= uploader.seconds_to_finish(800_000_000) - uploader.seconds_to_finish(0) < 150


def test_a_bucket_that_cannot_be_read_is_not_replaced_by_an_older_copy(capsys):
    url = f"file://{Path('bucket').absolute()}"
    assert cli("train", *RUN, "train.steps=1", f"run.dir={url}") == 0
    shutil.rmtree("bucket")
    assert cli("eval", f"ckpt={url}") == 2
    assert f"name {Bucket(url).local.path}" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("run.json", text) for text in (json.dumps({"id": 7, "format": 1}), "[]", "no JSON")),
        *((name, "mine") for name in ("config.yaml", "memory.json", "pictures.npz", "model/notes.txt")),
        *((name, "mine") for name in ("checkpoints/.best.partial", "tensorboard/events", "own-data/a.csv")),
    ],
)
def test_a_folder_with_anothers_files_is_refused_and_left_as_it_is(scheme, name, content, capsys):
    (path := Path("mine", name)).parent.mkdir(parents=True)
    path.write_text(content)
    if scheme:
        Path("mine/notes.txt").touch()
    assert cli("train", *RUN, f"run.dir={scheme}{Path('mine').absolute()}") == 2
    assert "not clipft's" in capsys.readouterr().err and path.read_text() == content
    assert {each.name for each in Path("mine").iterdir()} <= {name.split("/")[0], "notes.txt", ".lock"}


def test_a_run_stops_early_enough_for_a_slow_upload(monkeypatch):
    """At this speed, the last upload would take all of the hour."""
    monkeypatch.setattr(Bucket, "bytes_per_second", property(lambda _: 1000, lambda *_: None), raising=False)
    result = clipft.train(*RUN, "train.max_time=1h", f"run.dir=file://{Path('bucket').absolute()}")
    assert (result["status"], saved_steps("bucket")) == ("out_of_time", [1])
