"""What a run allows on a GPU: a graph of its step, and a set that stays decoded."""

import math
from typing import NamedTuple

from clipft.config.schema import Config
from clipft.data.stream.census import Census
from clipft.data.stream.transforms import Canvas
from clipft.memory.activations import Profile
from clipft.models.encoder import Encoder
from clipft.models.transformer_towers import TransformerTower
from clipft.util.devices import MAX_PINNED_BATCH_BYTES
from clipft.util.preprocessing import ImageSpec


class Keepable(NamedTuple):
    """The rows of one tower that a run could keep."""

    rows: int
    feature_bytes: int  # of each, or 0 if the frozen layers' output cannot be kept


def why_eager(
    config: Config, encoder: Encoder, profile: Profile, spec: ImageSpec, world: int, batch_bytes: int
) -> str | None:
    """Why no plan of this run can replay its step."""
    reasons = {
        "train.graph is false": not config.train.graph,
        "several processes wait for each other in it": world > 1,
        "the 8-bit optimizer takes its rate from the host": config.optim.name == "adamw-8bit",
        "the caption loss has another size in every batch": encoder.trains_captions,
        "each picture has its own grid of patches": spec.patches,
        "BatchNorm would count the padding": not config.model.freeze_batch_norm and encoder.batch_norms(),
        "the model draws random numbers, such as for dropout": profile.is_random,
        "a graph would freeze any Python value in the model's own code": (
            config.model.runs_own_code and config.train.graph == "auto"
        ),
        "the batch's pixels go to the GPU a chunk at a time": batch_bytes > MAX_PINNED_BATCH_BYTES,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def canvas_of(config: Config, spec: ImageSpec, pixels: str | None, on_gpu: bool) -> Canvas | None:
    """None where the host cuts the crops. A stored run has its `pixels` already."""
    augment = config.data.augment or False
    crops_on_device = pixels != "host" if pixels else on_gpu and Canvas.suits(spec)
    return Canvas(spec, augment) if crops_on_device or (on_gpu and not augment) else None


def keepable(
    config: Config, encoder: Encoder, profile: Profile, census: Census, texts: int, has_features: bool
) -> dict[str, Keepable]:
    """By tower, if the run meets its pictures again. A batch has at most so many `texts`."""
    counts = [part.count for part in census.train.parts]
    if None in counts or not config.train.repeats(census.train.size):
        return {}
    count = sum(filter(None, counts))
    captions = math.ceil(1.25 * count * census.texts_per_sample) + texts
    is_fixed = has_features and not (config.data.augment or config.model.patch_dropout)
    sizes = {side: feature_bytes(encoder, profile, side) for side in ("image", "text")}
    return {
        "image": Keepable(max(count, config.train.batch_size), sizes["image"] if is_fixed else 0),
        # Captions are packed, so only a caption's last state has one size.
        "text": Keepable(captions, sizes["text"] if has_features and encoder.text.caches_one_row else 0),
    }


def feature_bytes(encoder: Encoder, profile: Profile, side: str) -> int:
    """Of what one sample's frozen layers give, in fp32."""
    tower = encoder.towers[side]
    if not (tower.has_cacheable_part and isinstance(tower, TransformerTower)):
        return 4 * profile.embedding_size * tower.has_cacheable_part
    block = profile.places[side, 1]
    return block.entering // block.rows if tower.caches_one_row else block.entering
