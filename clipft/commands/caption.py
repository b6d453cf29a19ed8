"""Write several different captions for each image, with a CoCa model.

clipft caption ckpt=latest images=photos/ num=3
clipft caption model=coca-vit-l-14 images=cat.jpg method=beam --json
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError
from clipft.reporting import console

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
    captioned = _caption(call)
    if call.json:
        call.emit([{"image": image, "captions": captions} for image, captions in captioned])
        return
    for image, captions in captioned:
        console.say("\n  ".join([image, *captions]))


def _caption(call: Call) -> Iterator[tuple[str, list[str]]]:
    import numpy as np

    from clipft.data.datasets import open_images
    from clipft.data.stream.loader import Loader
    from clipft.inference.captioning import Captioner, SearchOptions
    from clipft.inference.features import readable
    from clipft.inference.open_model import open_model
    from clipft.memory.inference import plan_inference
    from clipft.models.encoder import CocaEncoder
    from clipft.util.devices import choose_device, explaining_out_of_memory

    arguments = call.arguments(Arguments)
    model = open_model(arguments.ckpt, call.overrides())
    pictures = open_images(arguments.images, model.config.cache)
    config, source = model.config, model.stored.source
    if not any(name.startswith("text_decoder.") for name in source.table.slots):
        raise ConfigError(
            f"{config.model.name} has no caption decoder. Use a CoCa model, like model=coca-vit-b-32."
        )
    names = ("method", "num", "top_p", "top_k", "beams", "temperature")
    search = SearchOptions(**{name: getattr(arguments, name) for name in names}, seed=config.seed)
    size, workers, prefetch = plan_inference(config, source, choose_device(config.device), 0)
    encoder = model.encoder()
    assert isinstance(encoder, CocaEncoder)
    captioner = Captioner(encoder, source.tokenizer, search)
    with (
        Loader(source.preprocessing, workers, prefetch) as loader,
        console.progress("Captioning", pictures.size) as advance,
        explaining_out_of_memory("in the model"),
    ):
        for batch in readable(loader.eval_batches(pictures, max(1, size // search.width))):
            found = captioner(np.asarray(batch.images), batch.image_ids.tolist())
            for sample, captions in zip(batch.samples, found, strict=True):
                if len(captions) < search.num:
                    console.warn(f"The model found only {len(captions)} different captions for {sample.key}.")
                yield sample.key, captions
            advance(len(batch.samples) + len(batch.skipped))
