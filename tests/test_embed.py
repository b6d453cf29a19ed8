import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from clipft.inference.embeddings_file import write_embeddings
from models import zoo
from support import ON_CPU, cli


def test_images_and_texts_get_the_librarys_embeddings_under_their_keys(capsys):
    run, files = zoo.trained("siglip"), zoo.pictures("猫 (1)", 5, (32, 32))
    Path("猫 (1)/02b.png").write_bytes(b"broken")
    Path("texts.txt").write_text("a dog\n\n  fog \r\na dog\na boat", encoding="utf-16")
    common = f"ckpt={run}", "memory.chunk_size=2", *ON_CPU
    assert cli("embed", *common, "images=猫 (1)", "out=images.npz") == 0
    assert "02b.png" in capsys.readouterr().err
    assert cli("embed", *common, "texts=texts.txt", "out=new/texts.npz") == 0

    inputs = transformers.AutoProcessor.from_pretrained(run / "model")(
        images=[Image.open(file) for file in files],
        text=["a dog", "fog", "a dog", "a boat"],
        padding="max_length",
        return_tensors="pt",
    )
    with torch.no_grad():
        expected = zoo.plain("siglip", run / "model")(**inputs)
    with np.load("images.npz") as images, np.load("new/texts.npz") as texts:
        assert images["format"] == 1
        assert images["keys"].tolist() == [str(file) for file in files]
        assert texts["keys"].tolist() == ["1", "3", "4", "5"]
        np.testing.assert_allclose(images["embeddings"], expected.image_embeds, atol=1e-5)
        np.testing.assert_allclose(texts["embeddings"], expected.text_embeds, atol=1e-5)


def test_the_file_is_written_without_holding_its_rows():
    batches = (([str(batch)] * 100, np.full((100, 512), batch, np.float32)) for batch in range(100))
    tracemalloc.start()
    try:
        assert write_embeddings(Path("out.npz"), batches) == (10_000, 512)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("out.npz") / 5
    with np.load("out.npz") as stored:
        assert stored["embeddings"][:, 7].tolist() == stored["keys"].astype(int).tolist()


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("out=out.npz", "one of"),
        ("images=broken.png texts=blank.txt out=out.npz", "one of"),
        ("texts=absent.txt out=out.npz", "cannot be read"),
        ("texts=blank.txt out=out.npz", "holds no text"),
        ("images=broken.png out=out.npz", "None of the images"),
        ("images=broken.png out=blank.txt", "not overwritten"),
        ("images=broken.png out=out.npy", "out.npz"),
    ],
)
def test_bad_requests_are_refused_and_leave_nothing(words, told, capsys):
    Path("blank.txt").write_text("\n \n")
    Path("broken.png").write_bytes(b"broken")
    assert cli("embed", *zoo.words("clip"), *words.split()) == 2
    assert told in capsys.readouterr().err
    assert sorted(os.listdir()) == ["blank.txt", "broken.png"]


def test_a_guessed_encoding_of_the_texts_is_printed_once(capsys):
    Path("texts.txt").write_bytes("café crème\ncrème brûlée\n".encode("cp1252"))
    assert cli("embed", *zoo.words("clip"), "texts=texts.txt", "out=out.npz") == 0
    assert capsys.readouterr().err.count("data.encoding") == 1
