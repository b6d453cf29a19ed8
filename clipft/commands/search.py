"""Find the pictures that are nearest to a text or to another picture.

    clipft search ckpt=runs/shop images=photos/ query="a red bus"
    clipft search model=siglip-b-16 images=photos/ query=bus.jpg top=20

The embeddings are cached, so a later search embeds only the files that have changed.
"""

import os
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
    from clipft.data.sources.listing import walk

    arguments = call.arguments(Arguments)
    folder, file = map(os.path.expanduser, (arguments.images, arguments.query))
    if not arguments.query.strip() or (is_image_name(file) and not os.path.isfile(file)):
        raise DataError(f"query={arguments.query} is neither a text nor an image file that exists.")
    listings = walk(folder) if os.path.isdir(folder) else ()
    paths = [os.path.join(listing.path, name) for listing in listings for name in listing.images]
    if not (paths or os.path.isfile(folder)):
        raise DataError(f"{folder} holds no images. Name a folder of images.")

    from clipft.inference.search import nearest
    from clipft.run.loading import load

    loaded, config = load(arguments.ckpt, call.overrides())
    is_picture = is_image_name(file) or (os.sep in file and os.path.isfile(file))
    (query,) = loaded.model.encode_images(file) if is_picture else loaded.model.encode_texts(arguments.query)
    found = nearest(loaded, paths or [folder], query, arguments.top, config.cache)
    if call.json:
        call.emit([{"image": path, "score": score} for path, score in found])
    else:
        console.say("\n".join(f"{score:6.3f}  {path}" for path, score in found))
