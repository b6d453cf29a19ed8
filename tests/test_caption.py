import json
from collections import Counter
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from open_clip.transformer import VisionTransformer
from PIL import Image

from clipft.data.sources.demo import DemoPicture
from clipft.inference.captioning import SearchOptions, _Beams
from models import zoo
from support import ON_CPU, cli


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coca")
    wider = {
        name: part | {"width": 32, "layers": 1} for name, part in zoo.COCA.items() if name.endswith("_cfg")
    }
    wider["vision_cfg"]["patch_size"] = 32
    torch.manual_seed(0)
    zoo.write_open_clip(folder, zoo.COCA | wider | {"embed_dim": 32})
    named = "model=open-clip", f"model.name=local-dir:{folder}", f"run.dir={folder / 'run'}"
    settings = "data=demo", "data.augment=false", "train.batch_size=24", "train.steps=300", "optim.lr=3e-3"
    assert cli("train", *named, *settings, "loss.contrastive_weight=0", *ON_CPU) == 0
    return f"ckpt={folder / 'run'}"


@pytest.fixture
def caption(capsys):
    def run(*words):
        capsys.readouterr()
        assert cli("caption", *ON_CPU, *words, "--json") == 0
        return {row["image"]: row["captions"] for row in json.loads(capsys.readouterr().out)}

    return run


def test_a_tiny_coca_learns_to_caption_the_demo(learnt, caption):
    files = zoo.pictures("pictures", 72, (64, 64))
    found = caption(learnt, "images=pictures", "method=beam", "num=1")
    assert (
        np.mean([found[str(file)] == [DemoPicture(scene, 0).caption] for scene, file in enumerate(files)])
        >= 0.8
    )


@pytest.mark.parametrize("search", ["method=top_p top_p=0.01", "method=top_k top_k=1", "method=beam beams=1"])
def test_captions_differ_even_when_the_model_is_sure_and_the_first_is_its_best(search, learnt, caption):
    zoo.pictures("pictures", 3)
    greedy = caption(learnt, "images=pictures", "method=beam", "beams=1", "num=1")
    for image, captions in caption(learnt, "images=pictures", "num=4", *search.split()).items():
        assert len(set(captions)) == 4
        assert captions[0] == greedy[image][0]


def test_greedy_search_is_open_clips(learnt, caption):
    (file,) = zoo.pictures("pictures", 1)
    name = f"local-dir:{learnt.removeprefix('ckpt=')}/model"
    model, _, preprocess = open_clip.create_model_and_transforms(name)
    options = {"generation_type": "top_k", "top_k": 1, "seq_len": 15, "min_seq_len": 2}
    tokens = model.generate(preprocess(Image.open(file))[None], **options)[0]
    expected = open_clip.get_tokenizer(name).decode(tokens, skip_special_tokens=True)
    assert caption(learnt, f"images={file}", "method=top_k", "top_k=1", "num=1") == {str(file): [expected]}


def test_samples_follow_the_seed_and_not_the_batch(caption):
    files, words = zoo.pictures("pictures", 4), zoo.words("coca")
    together = caption(*words, "images=pictures")
    assert caption(*words, f"images={files[2]}") == {str(files[2]): together[str(files[2])]}
    assert caption(*words, "images=pictures", "seed=1") != together


def test_each_image_is_encoded_once_and_a_bad_one_is_named(monkeypatch, capsys):
    zoo.pictures("pictures", 5)
    Path("pictures/broken.jpg").write_bytes(b"not a picture")
    encoded, forward = [], VisionTransformer.forward

    def counted(self, pixels):
        if not pixels.is_meta and pixels.std((2, 3)).any():  # not the blank that measures memory
            encoded.append(len(pixels))
        return forward(self, pixels)

    monkeypatch.setattr(VisionTransformer, "forward", counted)
    assert cli("caption", *zoo.words("coca"), "images=pictures", "num=2") == 0
    assert encoded == [5]
    printed = capsys.readouterr()
    assert "broken.jpg" in printed.err
    assert len(printed.out.splitlines()) == 5 * 3


def test_clips_own_vocabulary_decodes_to_plain_text(caption):
    text = zoo.TEXT | {"embed_cls": True, "output_tokens": True, "context_length": 6}
    zoo.write_open_clip(Path.cwd(), zoo.COCA | {"text_cfg": text})
    (file,) = zoo.pictures("pictures", 1)
    captions = caption("model=open-clip", "model.name=local-dir:.", f"images={file}")[str(file)]
    assert len(set(captions)) == 3
    assert not any("_of_text>" in text or "</w>" in text for text in captions)


def test_the_first_sample_follows_the_models_distribution():
    search, logits = (
        SearchOptions("top_k", 2, 1.0, 2, 1, 1.0, 0),
        torch.tensor([[0.1, 0.6, 0.3, 0.0]]).double().log(),
    )
    drawn = Counter()
    for seed in range(600):
        beams = _Beams(start=0, end=3, seed=[seed])
        for _ in range(2):
            beams.extend(logits.expand(len(beams.tokens), -1), search, width=2)
        drawn[tuple(beams.tokens[0, 1:].tolist())] += 1 / 600
    assert drawn == pytest.approx({(1, 1): 4 / 9, (1, 2): 2 / 9, (2, 1): 2 / 9, (2, 2): 1 / 9}, abs=0.06)


@pytest.mark.parametrize(
    ("family", "words", "told"),
    [
        ("clip", ["images=pictures"], "CoCa"),
        ("coca", ["images=absent"], "does not exist"),
        ("coca", ["images=pictures", "num=0"], "num"),
    ],
)
def test_bad_requests_are_refused(family, words, told, capsys):
    zoo.pictures("pictures", 1)
    assert cli("caption", *zoo.words(family), *words) == 2
    assert told in capsys.readouterr().err
