"""Find the pictures that are nearest to a text or to another picture.

    clipft search ckpt=runs/shop images=photos/ query="a red bus"
    clipft search model=siglip-b-16 images=photos/ query=bus.jpg top=20

The embeddings are cached, so a later search embeds only the files that have changed.
"""

import contextlib
import heapq
import os
import sys
from dataclasses import dataclass

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import DataError
from clipft.reporting import console

JSON = True


@dataclass(frozen=True)
class Arguments:
    images: str = key(REQUIRED, "A folder of images.")
    query: str = key(REQUIRED, "A text, or an image file.")
    top: int = key(5, "How many pictures to list.", at_least=1)
    ckpt: str | None = key(None, CKPT_HELP)


def run(call: Call) -> None:
    from clipft.data.images import is_image_name

    arguments = call.arguments(Arguments)
    file = os.path.expanduser(arguments.query)
    if not arguments.query.strip() or (is_image_name(file) and not os.path.isfile(file)):
        raise DataError(f"query={arguments.query} is neither a text nor an image file that exists.")

    from clipft.data.datasets import open_images
    from clipft.inference.features import readable
    from clipft.inference.model import Model
    from clipft.inference.open_model import open_model

    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the results
        opened = open_model(arguments.ckpt, call.overrides())
    pictures = open_images(os.path.expanduser(arguments.images), opened.config.cache)
    is_picture = is_image_name(file) or (os.sep in file and os.path.isfile(file))
    with opened.features() as store:
        (query,) = (
            Model(store).encode_images(file) if is_picture else Model(store).encode_texts(arguments.query)
        )
        scored = (
            (sample.key, score)
            for batch in readable(store.image_batches(pictures))
            for sample, score in zip(batch.samples, (batch.embeddings @ query).tolist(), strict=True)
        )
        found = heapq.nlargest(arguments.top, scored, key=lambda pair: pair[1])
    if call.json:
        call.emit([{"image": path, "score": score} for path, score in found])
    else:
        console.say("\n".join(f"{score:6.3f}  {path}" for path, score in found))
