"""Find the pictures that are nearest to a text or to another picture.

    clipft search ckpt=runs/shop images=photos/ query="a red bus"
    clipft search ckpt=runs/shop images=catalogue.parquet query=bus.jpg top=20 distinct=sku

The embeddings are cached, so a later search embeds only the files that have changed.
"""

import contextlib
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
    images: str = key(REQUIRED, "A folder of images, a table, or a `.parquet` file of `clipft embed`.")
    query: str = key(REQUIRED, "A text, or an image file.")
    top: int = key(5, "How many pictures to list.", at_least=1)
    distinct: str | None = key(None, "A column. Only the nearest picture of each of its values is listed.")
    ckpt: str | None = key(None, CKPT_HELP)
    out: str | None = key(None, "An `.html` page that shows the pictures.")


def run(call: Call) -> None:
    from clipft.data.images import is_image_name

    arguments = call.arguments(Arguments)
    file = os.path.expanduser(arguments.query)
    if not arguments.query.strip() or (is_image_name(file) and not os.path.isfile(file)):
        raise DataError(f"query={arguments.query} is neither a text nor an image file that exists.")

    from clipft.inference.model import Model, names_a_picture
    from clipft.inference.open_model import open_model
    from clipft.inference.results import Output, write_search_page

    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the results
        opened = open_model(arguments.ckpt, overrides := call.overrides())
    out = Output(arguments.out, opened.config.cache, ".html") if arguments.out else None
    query = file if (is_picture := names_a_picture(file)) else arguments.query
    index = Model(opened, opened.store(defers=True), overrides).index(arguments.images)
    found = index.search(query, arguments.top, arguments.distinct)
    if out:
        write_search_page(out, query, is_picture, found)
    if call.json:
        call.emit(found)
        return
    for hit in found:
        value = f"{hit['row'][arguments.distinct]}  " if arguments.distinct and "row" in hit else ""
        console.say(f"{hit['score']:6.3f}  {value}{hit['image']}")
