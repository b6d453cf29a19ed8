"""What lies between the loader and the step: the thread, the tokenizer's process, and cached pictures."""

import contextlib
import threading
import time
from dataclasses import replace
from itertools import islice

import pytest

import clipft
import plain_tokenizer
from clipft.data.datasets import open_datasets
from clipft.data.sample import Position
from clipft.data.stream import decode, transforms
from clipft.data.stream.loader import Loader
from clipft.errors import DataError
from clipft.models.feature_cache import FeatureCache
from clipft.parallel.group import Group
from clipft.training.feed import feed
from clipft.util.preprocessing import Preprocessing
from support import ON_CPU, TINY, assert_same_run, built_step, class_folders, cli


@contextlib.contextmanager
def fed(step, inputs, *, ahead, prepare=lambda loader: None, **loader):
    config = clipft.load_config(*TINY)
    train = open_datasets(config.data, config.cache, config.seed).train
    with Loader(inputs, **{"workers": 0, "prefetch": 0} | loader) as loading:
        prepare(loading)
        batches = loading.batches(train, batch_size=6, seed=0, start=Position(), augment=True)
        with contextlib.closing(feed(batches, step.encoder, Group(), print, ahead=ahead)) as ready:
            yield ready


def contents(batch):
    return batch.keys, batch.own.images.fetch().tobytes(), batch.own.tokens.tolist(), batch.own.following


class SlowToImport:
    __call__ = staticmethod(plain_tokenizer.tokenize)

    def __reduce__(self):
        return time.sleep, (60,)


def wait_for_tokenizer(loader):
    loader._tokenizer._started.result()
    loader.preprocessing = replace(loader.preprocessing, tokenize=None)  # only its process can answer now


def test_a_thread_and_a_tokenizer_process_change_no_batch_and_none_waits_for_its_start():
    threads, loader = threading.active_count(), {"workers": 1, "prefetch": 2, "tokenizer_worker": True}
    with built_step(*TINY) as (step, source):
        real = source.preprocessing
        assert real.tokenize_pickles
        inputs = Preprocessing(real.image, plain_tokenizer.tokenize, len, 16, tokenize_pickles=True)
        with fed(step, inputs, ahead=False) as batches:
            expected = list(map(contents, islice(batches, 4)))
        with fed(step, inputs, ahead=True, prepare=wait_for_tokenizer, **loader) as batches:
            assert list(map(contents, islice(batches, 4))) == expected
        with fed(step, replace(inputs, tokenize=SlowToImport()), ahead=True, **loader) as batches:
            assert list(map(contents, islice(batches, 4))) == expected
    assert threading.active_count() == threads


def test_an_error_in_the_thread_comes_after_the_batches_before_it(monkeypatch):
    read, calls = decode.decode_pictures, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) > 2:
            raise DataError("The disk is gone.")
        return read(*arguments)

    monkeypatch.setattr("clipft.data.stream.loader.decode_pictures", failing)
    with built_step(*TINY) as (step, source), fed(step, source.preprocessing, ahead=True) as batches:
        assert [batch.size for batch in islice(batches, 2)] == [6, 6]
        with pytest.raises(DataError, match="disk is gone"):
            next(batches)


def test_a_cached_picture_is_decoded_again_only_if_the_cache_loses_it(monkeypatch):
    class_folders("train", 2)
    words = ("train", "model=tiny", "data=folder", "data.train=train", "tune=head", "train.epochs=3", *ON_CPU)
    view, decoded = transforms.evaluation_view, []
    monkeypatch.setattr("clipft.run.examples._add_thumbnails", lambda *_: None)  # they decode too
    monkeypatch.setattr(transforms, "evaluation_view", lambda *given: decoded.append(1) or view(*given))
    assert cli(*words, "cache.dir=cache", "run.dir=cached") == 0
    assert len(decoded) == 6

    monkeypatch.setattr(FeatureCache, "_read", lambda self, key: None)  # after the loader has found it there
    assert cli(*words, "cache.dir=cache", "run.dir=lost") == 0
    assert len(decoded) == 6 + 3 * 6 + 1  # the last is the check of the weights before they are saved
    assert_same_run("cached", "lost")
