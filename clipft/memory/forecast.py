"""Peak memory by part, from a model's footprint. The peak is the worst moment of a step, or of scoring."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from clipft.data.stream.nvjpeg import scratch_bytes
from clipft.losses.contrastive import TILE_COPIES
from clipft.memory.footprint import Stage
from clipft.memory.workload import Limits, Plan, Workload
from clipft.models.feature_cache import group_size
from clipft.training.prepare import FEATURES_AT_ONCE
from clipft.util.devices import MAX_PINNED_BATCH_BYTES, pinned_bytes
from clipft.util.preprocessing import ImageSpec
from clipft.util.units import MIB

PARTS = (
    "runtime",
    "weights",
    "gradients",
    "optimizer state",
    "activations",
    "loss",
    "waiting batch",
    "loader",
)
FIRST_STEP_BYTES = 64 * MIB  # library code and BLAS buffers that a first step brings in
CUDA_HOST_BYTES = 1200 * MIB  # the driver, cuBLAS and cuDNN, in RAM
CUDA_CONTEXT_BYTES = 900 * MIB  # with the kernels of a step loaded, an H200 has 844 MiB outside the allocator
GRAPH_BYTES = 96 * MIB  # an estimate: the graphs themselves, and cuBLAS's workspaces for their stream
WORKER_BYTES = 42 * MIB
DECODE_BYTES = 16 * MIB  # a photograph of about three megapixels, and its resized copies
TOKENIZER_WORKER_BYTES = 900 * MIB  # it imports the model's library, and with that torch
_KEPT_SAMPLE_BYTES = 1024  # what the loader remembers of a resident picture, or of a caption
RANKING_BYTES = 224 * MIB  # blocks of scores, and the BLAS library's copies
# Of the 16 widths that a block keeps for a token, autocast leaves the two residuals in fp32.
MIXED_SHARE = (2 * 4 + 14 * 2) / (16 * 4)
_MOST_TEXTS_PER_PAIR = 8
_CPU_FORWARD_BYTES = 80 * MIB
# By device: the weights that one optimizer call covers, and the offloaded state that one copy moves.
_SEGMENT_SIZES = {"cpu": 2**20, "mps": 2**22, "cuda": 2**22}
_BLOCK_BYTES = {"cpu": 8 * MIB, "mps": 32 * MIB, "cuda": 128 * MIB}

Parts = Counter[str]


@dataclass(frozen=True)
class Forecast:
    host: dict[str, int]
    device: dict[str, int] | None

    @property
    def host_peak(self) -> int:
        return sum(self.host.values())

    @property
    def device_peak(self) -> int | None:
        return sum(self.device.values()) if self.device else None

    def share_of(self, limits: Limits) -> float:
        return max(self.host_peak / limits.host, (self.device_peak or 0) / (limits.device or 1))


def forecast(work: Workload, plan: Plan) -> Forecast:
    compute = _resident(work, plan) + max(_moments(work, plan), key=Counter.total)
    host = _host_side(work, plan)
    if work.on_gpu:
        compute["runtime"] += CUDA_CONTEXT_BYTES + GRAPH_BYTES * work.is_replayed(plan)
        host["runtime"] += CUDA_HOST_BYTES
        # Stored weights pass through the host one at a time; random ones are made there all at once.
        host["weights"] += 4 * (work.model.largest_tensor if work.has_stored_base else work.model.weights)
    else:
        host += compute
    host = Counter({part: size * work.local_world for part, size in host.items()})
    host["runtime"] += work.launcher_bytes
    return Forecast(_in_order(host), _in_order(compute) if work.on_gpu else None)


def checkpoint_parts(work: Workload) -> dict[str, int]:
    trained = work.model.trained
    frozen = 0 if work.has_stored_base and not work.model.token_table else work.model.weights - sum(trained)
    return {
        "trained weights": 4 * sum(trained) + work.model.buffer_bytes,
        "frozen weights": 4 * frozen,
        "optimizer state": sum(map(work.state_bytes, trained)),
    } | ({"averaged weights": 4 * (sum(trained) + work.model.token_table)} if work.has_average else {})


def update_sizes(work: Workload, plan: Plan) -> tuple[int | None, int | None]:
    """The weights in one optimizer call, and the bytes of state in one copy. None is no limit."""
    if plan.offload != "none":
        return _SEGMENT_SIZES[work.device], _BLOCK_BYTES[work.device]
    return _SEGMENT_SIZES[work.device] if work.update_temporaries else None, None


def update_bytes(work: Workload, plan: Plan) -> int:
    """What an update needs on the device, beside the weights, the gradients and the resident state."""
    segment, block = update_sizes(work, plan)
    temporaries = 4 * min(segment or 0, work.model.largest_tensor) * work.update_temporaries
    return min(block or 0, _state_bytes(work)) + temporaries


def loss_bytes(work: Workload, plan: Plan) -> int:
    """Both sides' embeddings of the whole batch, their gradients and copies, and the tiles of logits."""
    texts = work.batch_size + work.extra_texts
    embeddings = 4 * (work.batch_size + texts) * work.model.embedding_size
    columns = min(plan.loss_tile, max(work.batch_size, work.extra_texts))
    return 4 * embeddings + 4 * TILE_COPIES * min(plan.loss_tile, work.batch_size) * columns


def resident_bytes(work: Workload, plan: Plan, home: str) -> int:
    return sum(count * size for count, size in work.tables(plan).values()) if plan.resident == home else 0


def input_bytes(work: Workload, plan: Plan) -> int:
    """What waits on the device beside a step. A graph's pool has no room to lend to it."""
    features, pixels = work.features(plan), work.pixel_bytes
    decoding = scratch_bytes(work.decoded.nbytes) + pixels if work.may_decode(plan) else 0
    if not work.is_replayed(plan):
        return decoding and decoding + pixels
    batch = work.own_batch * features["image"] if "image" in features else pixels
    batch += (work.own_batch + work.extra_texts) * features.get("text", 0)
    group = min(FEATURES_AT_ONCE, plan.chunk_size)
    frozen = (
        _forward_bytes(work, stage, group) for stage in work.model.stages if _runs_apart(stage, features)
    )
    return 2 * batch + decoding + max(frozen, default=0)  # the graph's copy, and one that is on its way


def loader_bytes(spec: ImageSpec, *, batch_size: int, workers: int, prefetch: int) -> int:
    """Resident bytes of the loader, beside the batch being trained on. Nothing goes through /dev/shm."""
    if not workers:
        return DECODE_BYTES
    return workers * (WORKER_BYTES + DECODE_BYTES) + prefetch * batch_size * spec.nbytes


def texts_per_pair(work: Workload) -> int:
    """How many captions of full length keep about as much for the backward pass as one pair does."""
    kept = Counter[str]()
    for stage in work.model.stages:
        kept[stage.side] += stage.activations.saved if stage.keeps_graph else 0
    return max(1, min(_MOST_TEXTS_PER_PAIR, kept["image"] // max(1, kept["text"])))


def largest_chunks(work: Workload, chunk_size: int) -> list[tuple[int, bool]]:
    """The chunks that can set a step's peak: each one's size, and whether the gradients exist before it.

    The first chunk to run backward is full, and makes the gradients. The later ones add to them.
    """
    first = min(chunk_size, work.own_batch)
    later = min(first, work.own_batch - first)
    if not later:
        return [(first, False)]
    return [(first, False), (later, True)] if first > later else [(later, True)]


def scoring_batch(work: Workload, plan: Plan) -> int:
    """As many pictures as take no more room than a training step does."""
    room = max(moment.total() for moment in _training_moments(work, plan))
    each = work.model.forward_bytes
    return max(1, min(256 if work.on_gpu else cpu_batch(each), room // each))


def cpu_batch(forward_bytes: int) -> int:
    """Of a forward pass. A larger one is slower, because the allocator maps its tensors afresh each time."""
    return max(2, min(16, 1 << (_CPU_FORWARD_BYTES // forward_bytes).bit_length() >> 1))


def scoring_bytes(samples: int, embedding_size: int, forward: int) -> int:
    """The embeddings, beside first a forward pass and then the ranking."""
    return _embedding_bytes(samples, embedding_size) + max(forward, min(RANKING_BYTES, 6 * samples**2))


def _trained_bytes(work: Workload) -> int:
    return 4 * sum(work.model.trained) // work.shards


def _state_bytes(work: Workload) -> int:
    return sum(map(work.state_bytes, work.model.trained)) // work.shards


def _resident(work: Workload, plan: Plan) -> Parts:
    model = work.model
    weights = 4 * (model.weights - work.mapped_weights(plan))
    if plan.frozen_bf16:
        weights -= 2 * model.total(lambda stage: stage.frozen_matrices)
    if work.has_average:
        weights += 4 * sum(model.trained)
    state = _state_bytes(work) if plan.offload == "none" else 0
    parts = Parts({"weights": weights // work.shards + model.buffer_bytes, "optimizer state": state})
    parts["resident set"] = resident_bytes(work, plan, "device")
    if work.world > 1 and not work.is_sharded:
        parts["gradients"] = 4 * sum(model.trained)  # DDP's buckets
    return parts


def _host_side(work: Workload, plan: Plan) -> Parts:
    spec = work.decoded
    sample = spec.nbytes + 8 * work.inputs.context_length
    parts = Parts(
        {
            "runtime": work.runtime_bytes + FIRST_STEP_BYTES,
            "waiting batch": sample * (work.own_batch + min(plan.chunk_size, work.own_batch)),
            "loader": loader_bytes(
                spec, batch_size=work.own_batch, workers=plan.workers, prefetch=plan.prefetch
            ),
        }
    )
    parts["loader"] += TOKENIZER_WORKER_BYTES if plan.tokenizer_worker else 0
    parts["loader"] += (plan.prefetch + 1) * work.own_batch * work.file_bytes * work.may_decode(plan)
    if work.on_gpu:
        batch, chunk = sample * work.own_batch, sample * min(plan.chunk_size, work.own_batch)
        pinned = pinned_bytes(batch if batch <= MAX_PINNED_BATCH_BYTES else chunk)
        # One pinned block is being copied, one is in use and one is being filled, from one more batch.
        parts["waiting batch"] += 3 * pinned + (batch if plan.workers else 0)
    if work.tables(plan):
        remembered = _KEPT_SAMPLE_BYTES * sum(each.rows for each in work.keepable.values())
        parts["resident set"] = resident_bytes(work, plan, "host") + remembered
    if plan.offload == "host":
        state = _state_bytes(work)
        # A block is pinned at its full size, and is at least three quarters full.
        parts["optimizer state"] = min(pinned_bytes(state), 4 * state // 3 + _BLOCK_BYTES[work.device])
    elif plan.offload == "disk" and work.on_gpu:
        parts["optimizer state"] = 2 * update_bytes(work, plan)
    if plan.background_save:
        parts["checkpoint copy"] = sum(checkpoint_parts(work).values())
    if work.on_gpu:
        parts["scoring"] = _embedding_bytes(work.validation_size, work.model.embedding_size)
        parts["scoring"] += _waiting_weights(work)
    return parts


def _moments(work: Workload, plan: Plan) -> Iterator[Parts]:
    yield from _training_moments(work, plan)
    # One tensor in transit: widened from 16 bits as it loads, or saved, gathered or restored.
    largest = work.model.largest_tensor
    passing = max(*work.model.trained, work.model.token_table if work.is_blended or work.has_average else 0)
    if not work.has_stored_base:  # random weights are made all at once, and saved whole
        passing = max(passing, work.mapped_weights(plan))
    yield Parts({"weights": 8 * largest if work.is_sharded else max(2 * largest, 4 * passing)})
    if work.validation_size:
        forward = scoring_batch(work, plan) * work.model.forward_bytes
        scoring = scoring_bytes(work.validation_size, work.model.embedding_size, forward)
        yield Parts(scoring=scoring if work.on_gpu else scoring + _waiting_weights(work))


def _waiting_weights(work: Workload) -> int:
    """While an average or a blend is scored, the trained weights wait on the host."""
    is_swapped = work.validation_size and (work.has_average or work.is_blended)
    return _trained_bytes(work) if is_swapped else 0


def _training_moments(work: Workload, plan: Plan) -> Iterator[Parts]:
    waiting = Parts({"waiting batch": input_bytes(work, plan)})
    return (moment + waiting for moment in _step_moments(work, plan))


def _step_moments(work: Workload, plan: Plan) -> Iterator[Parts]:
    for pictures, holds_gradients in largest_chunks(work, plan.chunk_size):
        counts = {"image": pictures, "text": work.text_load(pictures), "decoder": pictures}
        yield from _chunk_moments(work, plan, counts, holds_gradients)
    if work.extra_texts:
        texts = min(-(-work.extra_texts // work.world), plan.chunk_size * texts_per_pair(work))
        yield from _chunk_moments(work, plan, {"image": 0, "text": texts, "decoder": 0}, True)
    gradients = 0 if work.is_in_buckets(plan) else _trained_bytes(work)
    yield Parts({"gradients": gradients, "optimizer state": update_bytes(work, plan)})


def _chunk_moments(
    work: Workload, plan: Plan, counts: Mapping[str, float], holds_gradients: bool
) -> Iterator[Parts]:
    """The loss, and each stage's forward and backward pass."""
    stages = work.model.stages
    recomputed = _recomputed(stages, plan)
    kept = [
        _kept(work, plan, stage, counts[stage.side], again)
        for stage, again in zip(stages, recomputed, strict=True)
    ]
    embeddings = 4 * 2 * work.batch_size * work.model.embedding_size
    yield Parts(activations=sum(kept), loss=loss_bytes(work, plan))

    earlier = gradients = _trained_bytes(work) if holds_gradients else 0
    if work.canvas and work.canvas.augment:  # the canvas, the crop and its grid in fp32
        each = 4 * work.decoded.nbytes + 7 * work.inputs.image.nbytes
        yield Parts(activations=int(counts["image"] * each), gradients=earlier)
    apart = work.features(plan) if work.is_replayed(plan) else {}
    for index, stage in reversed(list(enumerate(stages))):
        count, gathered = counts[stage.side], _unsharded(work, stage)
        forward = 0 if _runs_apart(stage, apart) else _forward_bytes(work, stage, count)
        yield gathered + Parts(activations=sum(kept[:index]) + forward, gradients=earlier)
        if stage.keeps_graph:
            held = Parts(activations=sum(kept[: index + 1]), gradients=gradients, loss=2 * embeddings)
            yield gathered + held + _passing_backward(work, plan, stage, count, recomputed[index])
            if not (holds_gradients or work.is_in_buckets(plan)):
                gradients += 4 * sum(stage.trained) // work.shards


def _runs_apart(stage: Stage, features: Mapping[str, int]) -> bool:
    return stage.side in features and not stage.keeps_graph


def _passing_backward(work: Workload, plan: Plan, stage: Stage, count: float, recomputed: bool) -> Parts:
    """What exists only while the backward pass is in this stage."""
    activations = _forward_bytes(work, stage, count) // 2
    activations += _kept(work, plan, stage, count, False) if recomputed else 0
    activations += work.model.workspace_bytes if stage is work.model.stages[-1] else 0
    bytes_each = 6 if work.precision != "fp32" and stage.is_block else 4  # autocast's 16-bit gradient too
    return Parts(activations=activations, gradients=bytes_each * max(stage.trained, default=0))


def _recomputed(stages: list[Stage], plan: Plan) -> list[bool]:
    seen: Counter[str] = Counter()
    flags = []
    for stage in stages:
        eligible = stage.is_block and stage.keeps_graph
        seen[stage.side] += eligible
        wanted = plan.recompute_image_blocks if stage.side == "image" else plan.recompute_text_blocks
        flags.append(eligible and seen[stage.side] <= wanted)
    return flags


def _kept(work: Workload, plan: Plan, stage: Stage, count: float, recomputed: bool) -> int:
    if not stage.keeps_graph:
        return 0
    if recomputed:
        return int(stage.activations.entering * count)
    if work.precision == "fp32" or not stage.is_block:
        return int(stage.activations.saved * count) + 4 * stage.multiplied_out
    # Autocast keeps a 16-bit copy of each matrix that it has had to cast.
    casts = stage.weights - (stage.frozen_matrices - stage.multiplied_out if plan.frozen_bf16 else 0)
    return int(stage.activations.saved * count * MIXED_SHARE) + 2 * casts


def _forward_bytes(work: Workload, stage: Stage, count: float) -> int:
    if not stage.keeps_graph and work.cached_towers.get("image") and work.device == "cpu":
        working = stage.activations.working * group_size(stage.activations.rows)
        return int(working + 2 * count * stage.activations.entering)
    share = MIXED_SHARE if work.precision != "fp32" and stage.is_block else 1
    return int(stage.activations.working * count * share)


def _unsharded(work: Workload, stage: Stage) -> Parts:
    """FSDP holds the weights outside the blocks whole, with their gradients, and two blocks at a time."""
    if not work.is_sharded:
        return Parts()
    outside = [other for other in work.model.stages if not other.is_block]
    block = max((other.weights for other in work.model.stages if other.is_block), default=0)
    whole = 4 * (sum(other.weights for other in outside) + 2 * block)
    gradients = 4 * (sum(sum(other.trained) for other in outside) + (2 * block if stage.trained else 0))
    return Parts({"weights": whole, "gradients": gradients})


def _embedding_bytes(samples: int, embedding_size: int) -> int:
    return 4 * 3 * samples * embedding_size


def _in_order(parts: Parts) -> dict[str, int]:
    return {part: int(parts[part]) for part in dict.fromkeys((*PARTS, *+parts))}
