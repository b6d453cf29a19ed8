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
    out: str | None = key(None, "An `.html` page that shows the pictures.")


def run(call: Call) -> None:
    from clipft.data.images import is_image_name

    arguments = call.arguments(Arguments)
    file = os.path.expanduser(arguments.query)
    if not arguments.query.strip() or (is_image_name(file) and not os.path.isfile(file)):
        raise DataError(f"query={arguments.query} is neither a text nor an image file that exists.")

    from clipft.data.datasets import open_images
    from clipft.inference.features import readable
    from clipft.inference.model import Model, names_a_picture
    from clipft.inference.open_model import open_model
    from clipft.inference.results import Output, write_search_page

    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the results
        opened = open_model(arguments.ckpt, call.overrides())
    out = Output(arguments.out, opened.config.cache, ".html") if arguments.out else None
    pictures = open_images(os.path.expanduser(arguments.images), opened.config.cache)
    is_picture = names_a_picture(file)
    with opened.features() as store:
        model = Model(opened, store)
        (query,) = model.encode_images(file) if is_picture else model.encode_texts(arguments.query)
        scored = (
            {"image": sample.key, "score": score}
            for batch in readable(store.image_batches(pictures))
            for sample, score in zip(batch.samples, (batch.embeddings @ query).tolist(), strict=True)
        )
        found = heapq.nlargest(arguments.top, scored, key=lambda each: each["score"])
    if out:
        write_search_page(out, file if is_picture else arguments.query, is_picture, found)
    if call.json:
        call.emit(found)
    else:
        console.say("\n".join(f"{each['score']:6.3f}  {each['image']}" for each in found))
