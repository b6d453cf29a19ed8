"""A contact sheet: pairs as the model will see them, on one page that needs no other file."""

import base64
import bisect
import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping

from PIL import Image

from clipft.data.batch import Position
from clipft.data.loading.decode import decode_piece
from clipft.data.order.dataset import Dataset
from clipft.reporting.console import inert_html
from clipft.util.preprocessing import Preprocessing

SHEET_PAIRS = 48
_STYLE = (
    "body{font:14px sans-serif;margin:2em}section{display:flex;flex-wrap:wrap;gap:1em}"
    "figure{margin:0;width:224px;overflow-wrap:anywhere}img{width:100%;image-rendering:pixelated}"
    "small{color:#666}del{color:#b00}p{margin:.3em 0}"
)


def contact_sheet(
    datasets: Mapping[str, tuple[Dataset, bool]], preprocessing: Preprocessing, seed: int
) -> str:
    """Each dataset comes with whether its pictures are cropped at random."""
    page = [
        f'<!doctype html><meta charset="utf-8"><title>Contact sheet</title><style>{_STYLE}</style>',
        "<h1>Contact sheet</h1><p>Words that the tokenizer cuts off are <del>struck out</del>.</p>",
    ]
    for title, (dataset, augment) in datasets.items():
        page += [
            f"<h2>{inert_html(title)}</h2><section>",
            *_figures(dataset, augment, preprocessing, seed),
            "</section>",
        ]
    return "\n".join(page)


def _figures(dataset: Dataset, augment: bool, preprocessing: Preprocessing, seed: int) -> Iterator[str]:
    """The first pairs of the run, with the crops that they will get."""
    spec = preprocessing.image
    with contextlib.closing(dataset.shuffled(seed, Position())) as slots:
        for slot in itertools.islice(itertools.takewhile(lambda slot: slot.epoch == 0, slots), SHEET_PAIRS):
            sample = dataset.sample(slot)
            crop_seed = slot.crop_seed(seed) if augment else None
            decoded = sample.problem or decode_piece([(sample.picture, crop_seed)], spec)[0]
            if isinstance(decoded, str):
                continue
            file = io.BytesIO()
            Image.frombytes("RGB", spec.size[::-1], decoded.pixels).save(file, "PNG")
            source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            captions = "".join(_caption(caption, preprocessing) for caption in sample.captions[:5])
            key = inert_html(sample.key)
            yield f'<figure><img alt="" src="{source}"><small>{key}</small>{captions}</figure>'


def _caption(caption: str, preprocessing: Preprocessing) -> str:
    def is_cut(length: int) -> bool:
        return preprocessing.count_tokens(caption[:length]) > preprocessing.context_length

    if not is_cut(len(caption)):
        return f"<p>{inert_html(caption)}</p>"
    kept = bisect.bisect_left(range(1, len(caption)), True, key=is_cut)
    return f"<p>{inert_html(caption[:kept])}<del>{inert_html(caption[kept : kept + 200])}</del></p>"
