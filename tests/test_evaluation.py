import json
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import binomtest, rankdata
from sklearn.metrics import top_k_accuracy_score

import clipft
from clipft.inference.scores import Task, rank, wilson_interval
from support import ON_CPU, TINY, cli, scores_of, summary

FIVE_EACH = np.array([(text // 5, text) for text in range(100)])


def ranks(queries, candidates, positives):
    return rank(Task(queries, candidates, positives, None), (1,), range(len(queries)))[0]


def wilson(hits, count):
    return wilson_interval((np.arange(count) < hits).astype(float), np.arange(count), np.ones(count))


def test_blockwise_ranks_match_scipy_and_scikit_learn(monkeypatch):
    monkeypatch.setattr("clipft.inference.scores.BLOCK_SCORES", 300)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(20, 8, generator=generator)
    texts = images.repeat_interleave(5, 0) + 2 * torch.randn(100, 8, generator=generator)
    similarity = (images @ texts.T).numpy()
    to_text, to_image = (
        ranks(images, texts, FIVE_EACH),
        ranks(texts, images, FIVE_EACH[:, ::-1]),
    )
    assert to_text.tolist() == [min(rankdata(-row)[5 * n : 5 * n + 5]) for n, row in enumerate(similarity)]
    scores = scores_of(image_to_text=to_text, text_to_image=to_image).plain()
    for k in (1, 5, 10):
        assert scores[f"text_to_image_r{k}"] == top_k_accuracy_score(FIVE_EACH[:, 0], similarity.T, k=k)
    assert scores["image_to_text_median_rank"] == np.median(to_text)


def test_perfect_embeddings_score_one_and_ties_score_nothing():
    images = torch.eye(20)
    assert set(ranks(images, images.repeat_interleave(5, 0), FIVE_EACH)) == {1}
    assert set(ranks(torch.ones(20, 4), torch.ones(100, 4), FIVE_EACH)) == {96}


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (43, 100), (300, 300)])
def test_intervals_match_scipy(hits, count):
    assert wilson(hits, count) == pytest.approx(
        binomtest(hits, count).proportion_ci(method="wilson"), abs=1e-6
    )


def test_a_paired_change_is_surer_than_two_separate_scores():
    before = np.array([1] * 50 + [20] * 50)
    base, tuned = (scores_of(zero_shot=each) for each in (before, np.where(np.arange(100) < 58, 1, 20)))
    change = tuned.change_from(base)["zero_shot_top1"]
    assert change["value"] == pytest.approx(0.08) and 0 < change["interval"][0] < 0.08
    assert wilson(58, 100)[0] < wilson(50, 100)[1]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored") / "run"
    assert (
        cli(
            "train",
            *TINY,
            "train.steps=12",
            "train.batch_size=32",
            "loss.matryoshka=[8]",
            f"run.dir={folder}",
        )
        == 0
    )
    return folder


def noise_pictures(names):
    noise = np.random.default_rng(0)
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(0, 256, (3, 4, 3), np.uint8)).resize((50, 40)).save(name)


def plain_embeddings(run, names, texts):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{run}/model")
    with torch.no_grad():
        images = model.eval().encode_image(
            torch.stack([transform(Image.open(name)) for name in names]), normalize=True
        )
        return images, model.encode_text(
            open_clip.get_tokenizer(f"local-dir:{run}/model")(texts), normalize=True
        )


def test_eval_prints_the_summarys_scores_beside_the_base_and_its_blends(run, capsys):
    assert cli("eval", f"ckpt={run}", "alpha=[0,0.5,1]", "eval.general=demo", "--json") == 0
    result, logged = json.loads(capsys.readouterr().out), summary(run)
    assert {name: result[name] for name in logged["after"]} == logged["after"]
    assert {name: result["base"][name] for name in logged["before"]} == logged["before"]
    recalls = [blend["mean_recall"] for blend in result["blends"]]
    assert recalls[::2] == [logged["before"]["mean_recall"], logged["after"]["mean_recall"]]
    assert len(set(recalls)) == 3
    assert result["general"]["mean_recall"] == result["mean_recall"] != result["by_size"]["8"]["mean_recall"]


def test_retrieval_with_several_captions_matches_plain_open_clip(run):
    names = [f"{number}.png" for number in range(12)]
    texts = [f"a {colour} bar {number}" for number in range(12) for colour in ("red", "blue", "green")]
    noise_pictures(names)
    Path("val.csv").write_text(
        "image,caption\n" + "".join(f"{names[n // 3]},{text}\n" for n, text in enumerate(texts))
    )
    scores = clipft.evaluate("data.val=val.csv", "base=false", *ON_CPU, ckpt=run)
    images, captions = plain_embeddings(run, names, texts)
    similarity, owners = images @ captions.T, torch.arange(36) // 3
    assert (scores["images"], scores["captions"]) == (12, 36)
    for k in (1, 5, 10):
        found = (owners[similarity.topk(k).indices] == torch.arange(12)[:, None]).any(1)
        assert scores[f"image_to_text_r{k}"] == pytest.approx(found.double().mean().item())
        assert scores[f"text_to_image_r{k}"] == pytest.approx(top_k_accuracy_score(owners, similarity.T, k=k))


def test_zero_shot_with_a_prompt_ensemble_matches_open_clips_classifier(run):
    classes, templates = (
        ["black", "blue", "cyan", "green", "grey", "red", "white"],
        ["a {} dot", "a bar on {}"],
    )
    names = [f"val/{name}/{number}.png" for name in classes for number in range(4)]
    noise_pictures(names)
    folder = shutil.copytree(run / "model", "model")
    scores = clipft.evaluate(
        "model=open-clip",
        f"model.name=local-dir:{folder}",
        "data.val=val",
        {"eval.templates": templates},
        *ON_CPU,
    )
    model, tokenizer = (
        open_clip.create_model("local-dir:model").eval(),
        open_clip.get_tokenizer("local-dir:model"),
    )
    logits = plain_embeddings(run, names, ["a"])[0] @ F.normalize(
        open_clip.build_zero_shot_classifier(model, tokenizer, classes, templates), dim=0
    )
    for k in (1, 5):
        assert scores[f"zero_shot_top{k}"] == pytest.approx(
            top_k_accuracy_score(np.arange(28) // 4, logits, k=k)
        )


def test_eval_without_data_says_what_to_add(capsys):
    assert cli("eval", "model=tiny") == 2
    assert "data.val=" in capsys.readouterr().err
