"""Write several different captions for each image, with a CoCa model.

clipft caption ckpt=latest images=photos/ num=3
clipft caption model=coca-vit-l-14 images=cat.jpg method=beam --json
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError
from clipft.reporting import console

if TYPE_CHECKING:
    from clipft.config.compose import Overrides

JSON = True


@dataclass(frozen=True)
class Arguments:
    images: str = key(REQUIRED, "An image, or a folder of them.")
    ckpt: str | None = key(None, CKPT_HELP)
    num: int = key(3, "How many different captions to write for each image.", at_least=1, at_most=100)
    method: Literal["top_p", "top_k", "beam"] = key(
        "top_p", "top_p or top_k sampling, which follow `seed=`, or beam search."
    )
    top_p: float = key(0.9, "Sample from the likeliest tokens that make up this share.", above=0, at_most=1)
    top_k: int = key(50, "Sample from this many of the likeliest tokens.", at_least=1)
    temperature: float = key(0.7, "Lower gives likelier samples.", at_least=0.01)
    beams: int = key(5, "The width of beam search, if that is more than `num`.", at_least=1, at_most=100)


def run(call: Call) -> None:
    captioned = _caption(call.arguments(Arguments), call.overrides())
    if call.json:
        call.emit([{"image": image, "captions": captions} for image, captions in captioned])
        return
    for image, captions in captioned:
        console.say("\n  ".join([image, *captions]))


def _caption(arguments: Arguments, overrides: "Overrides") -> Iterator[tuple[str, list[str]]]:
    from clipft.data.datasets import open_images
    from clipft.run.request import for_inference

    request = for_inference(arguments.ckpt, overrides, reads_data=False)
    config = request.config
    pictures = open_images(arguments.images, config.cache)

    import numpy as np

    from clipft.inference.captioning import Captioner, SearchOptions
    from clipft.inference.pictures import readable_batches
    from clipft.inference.session import open_inference
    from clipft.models.coca import CocaEncoder

    names = ("method", "num", "top_p", "top_k", "beams", "temperature")
    search = SearchOptions(**{name: getattr(arguments, name) for name in names}, seed=config.seed)
    with open_inference(config, request.checkpoint) as inference:
        if not any(name.startswith("text_decoder.") for name in inference.stored.table.slots):
            raise ConfigError(
                f"{config.model.name} has no caption decoder. Use a CoCa model, like model=coca-vit-b-32."
            )
        encoder = inference.encoder()
        assert isinstance(encoder, CocaEncoder)
        captioner = Captioner(encoder, inference.stored.source.tokenizer, search)
        size = max(1, inference.batch_size // search.width)
        for batch in readable_batches(inference.loader, pictures, size, "Captioning"):
            found = captioner(np.asarray(batch.images), batch.image_ids.tolist())
            for image, captions in zip(batch.keys, found, strict=True):
                if len(captions) < search.num:
                    console.warn(f"The model found only {len(captions)} different captions for {image}.")
                yield image, captions
