"""The CUDA path, on the device of `simulate_gpu.py`. It has shapes and dtypes, and no values."""

import contextlib
import functools
import io
import json
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import clipft
import simulate_gpu
import troubles
from clipft.memory import dry_step
from clipft.optim.optimizer import Optimizer
from clipft.run import parts
from clipft.training.loop import Loop
from clipft.util.tensorfile import LazyTensor
from processes import in_a_child
from simulate_gpu import GPU, simulated_gpu
from support import (
    CAPTIONS,
    SMALL_COCA,
    TINY,
    built_step,
    class_folders,
    cli,
    inputs_of,
    lines,
    random_batch,
    saved_steps,
    shared,
    summary,
)

ON_GPU = (*TINY, "device=cuda", "data.val=val", "train.steps=2", "run.dir=run")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SUMS = {"index_add", "index_add_", "index_put_", "scatter_add", "scatter_add_", "embedding_dense_backward"}


@dataclass
class StepRecord:
    syncs: Counter  # by call site
    copies: list
    peak_bytes: int
    live_bytes: int
    products: set  # the dtypes of the blocks' matrix products


@contextlib.contextmanager
def recorded_steps(tally):
    """Yields a list with what each pass of the loop asked of the device, from its batch to its log line."""
    records, products, train = [], set(), Loop._train

    def recording(loop, number):
        def observe(operator, arguments, out):
            if operator._opname == "addmm":
                products.add(out.dtype)

        tally.reset()
        with mock.patch.object(tally, "observe", observe):
            train(loop, number)
        records.append(
            StepRecord(tally.sync_sites.copy(), [*tally.copies], tally.peak_bytes, tally.live_bytes, products)
        )
        weights = [*loop.step.encoder.parameters(), *loop.step.encoder.buffers()]
        assert {str(tensor.device) for tensor in weights} == {GPU}
        assert {weight.dtype for weight in loop.step.optimizer.weights.values()} == {torch.float32}

    with mock.patch.object(Loop, "_train", recording):
        yield records


@pytest.mark.parametrize(
    ("precision", "words", "most_syncs"),
    [
        ("fp16", ("data.workers=1", "checkpoint.every_steps=1"), 0),
        ("bf16", ("tune=lora", "memory.frozen_bf16=true", "memory.chunk_size=5"), 0),
        ("fp16", ("optim=adamw-8bit", "memory.offload=host", "memory.recompute_image_blocks=1"), 1),
        ("bf16", ("model.name=local-dir:coca", "memory.offload=disk", "memory.chunk_size=5"), 1),
        ("fp16", ("loss.extra_captions=12", "train.ema=0.9", "train.blend=0.5", "memory.chunk_size=5"), 1),
    ],
    ids=["fp16", "bf16 lora chunks", "8-bit on the host", "coca on disk", "negatives and averages"],
)
@in_a_child
def test_a_run_trains_saves_resumes_and_scores(precision, words, most_syncs):
    class_folders("val", 1)
    Path("coca").mkdir()
    Path("coca/open_clip_config.json").write_text(json.dumps({"model_cfg": SMALL_COCA}))
    with simulated_gpu() as tally, recorded_steps(tally) as steps:
        assert cli("train", *ON_GPU, f"precision={precision}", *words) == 0
        assert cli("resume", "ckpt=run", "train.steps=3", "data.workers=0") == 0
        assert clipft.evaluate("device=cuda", "data.workers=0", "base=false", ckpt="run")["images"] == 3
        assert tally.live_bytes < 1000, "the device is left holding tensors"
    assert (saved_steps("run")[-1], summary("run")["precision"], len(steps)) == (3, precision, 3)
    assert [line["step"] for line in lines("run") if "device_bytes" in line] == [1, 2, 3]
    step = steps[1]  # a launch's first step also copies constants
    del step.syncs["open_clip.loss.fused_linear_cross_entropy"]  # CoCa drops padding with a mask
    assert step.syncs.total() <= most_syncs, step.syncs
    assert step.products == {DTYPES[precision]}, step.products
    assert step.live_bytes == pytest.approx(steps[0].live_bytes, abs=1000), "a step leaks"
    inputs = [copy for copy in step.copies if copy.to_device and copy.on_side_stream]
    state = [copy for copy in step.copies if copy.to_device and not copy.on_side_stream]
    assert inputs and len(state) == any("offload" in word for word in words), state


@in_a_child
def test_steps_that_are_read_together_each_get_their_own_speed():
    troubles.at_step(1, time.sleep, 0.1)
    with simulated_gpu():
        assert cli("train", *TINY, "device=cuda", "train.steps=2", "run.dir=run") == 0
    assert [line["samples_per_second"] < 8 / 0.1 for line in lines("run") if "loss" in line] == [True, True]


@in_a_child
def test_a_resume_reads_optimizer_state_on_the_cpu_and_never_holds_two_copies():
    class_folders("val", 1)
    assert cli("train", *ON_GPU, "device=cpu", "train.steps=1") == 0
    load, read_on, held = Optimizer.load_state_dict, set(), []

    def watched(optimizer, state):
        def read(lazy):
            read_on.add((tensor := lazy.read()).device.type)
            return tensor

        tally.reset()
        load(
            optimizer, {k: LazyTensor(v.shape, v.dtype, functools.partial(read, v)) for k, v in state.items()}
        )
        weights = sum(weight.nbytes for weight in optimizer.weights.values())
        held.append((tally.peak_bytes / weights, tally.transfer_bytes / weights))

    with simulated_gpu() as tally, mock.patch.object(Optimizer, "load_state_dict", watched):
        assert cli("resume", "ckpt=run", "device=cuda", "train.steps=2") == 0
    assert read_on == {"cpu"}
    assert held == [pytest.approx((3, 2), rel=0.01)]  # the weights and two moments, and each moment once


@in_a_child
def test_out_of_memory_in_a_step_repeats_it_in_smaller_chunks_and_frees_the_failed_one():
    class_folders("train", 80)
    words = (
        *ON_GPU,
        "precision=fp16",
        "train.batch_size=240",
        "tune=lora",
        "train.steps=3",
        "memory=none",
        "data.kind=folder",
        "data.train=train",
        "data.val=[]",
    )
    with simulated_gpu() as tally, recorded_steps(tally) as steps:
        train = Loop._train

        def with_less_room(loop, number):  # as if another program had taken memory after the first step
            if number == 2:
                tally.total_bytes = int(0.8 * steps[0].peak_bytes)
                loop.step.release()  # as before scoring; a graph holds its memory
            train(loop, number)

        with mock.patch.object(Loop, "_train", with_less_room):
            assert cli("train", *words) == 0
    assert [(line["step"], line["chunk_size"]) for line in lines("run") if "chunk_size" in line] == [(2, 160)]
    assert steps[2].peak_bytes < 0.8 * steps[0].peak_bytes
    assert summary("run")["replayed_steps"] == 3


@pytest.mark.parametrize("chunk", [96, 64, 32])
@in_a_child
def test_the_dry_step_and_the_forecast_reach_the_real_peak(chunk):
    words = (
        *TINY,
        "precision=fp16",
        "train.batch_size=96",
        f"memory.chunk_size={chunk}",
        "memory.offload=none",
        "memory.resident=none",
        "data.decode=host",
    )
    real = simulate_gpu.probe_clipft(words)
    assert 0.98 <= real["forecast_tensor_bytes"] / real["peak_bytes"] <= 1.05

    def measured(plan, step, planner, captions, watchdog):
        tally.reset()
        dry_step.confirm_plan(plan, step, planner, [f"{n}" + " a" * 30 for n in range(96)], watchdog)
        sys.exit(not 0.98 <= tally.peak_bytes / real["peak_bytes"] <= 1.1 and f"{tally.peak_bytes} {real}")

    with simulated_gpu() as tally, mock.patch.object(parts, "confirm_plan", measured):
        cli("train", *words, "device=cuda")
    pytest.fail("There was no dry step.")


@in_a_child
def test_repeated_captions_sum_in_fp32_and_lengths_give_few_attention_shapes():
    shapes, sums = set(), set()

    def observe(operator, arguments, out):
        if operator._opname == "_scaled_dot_product_efficient_attention":
            shapes.add((arguments[1].shape[0], arguments[1].shape[2]))
        if operator._opname in SUMS and len(out) == 8:  # the rows of the distinct captions
            sums.add(out.dtype)

    with (
        simulated_gpu() as tally,
        built_step(*TINY, "device=cuda", "precision=fp16", "train.graph=false") as (step, source),
    ):
        step.chunker.size, tally.observe = 40, observe
        for distinct, words in ((3, 1), (5, 3), (7, 5)):
            captions = [CAPTIONS[0]] + [f"{number} " + "a " * (words - 1) for number in range(distinct - 1)]
            step.backward(inputs_of(step, random_batch(source, (captions * 14)[:40])))
    assert sums == {torch.float32}
    assert len(shapes) == 2  # one for each tower


@pytest.mark.parametrize(("precision", "said"), [("bf16", "Use precision=fp16"), ("auto", "in fp16 on")])
@in_a_child
def test_a_t4_takes_fp16_and_warns_of_bf16(precision, said):
    with (
        simulated_gpu(capability=(7, 5)),
        mock.patch.object(Loop, "run", side_effect=KeyboardInterrupt),
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
    ):
        cli("train", *TINY, "device=cuda", "memory=none", f"precision={precision}")
    assert said in output.getvalue()


@in_a_child
def test_a_pinned_batch_keeps_each_picture_with_its_caption():
    with simulated_gpu(), built_step(*TINY, "device=cuda") as (step, source):
        batch = random_batch(source)
        own = shared(step, batch).own
        images = own.images[2:6].fetch()
        assert simulate_gpu.is_pinned(images)
    pictures = {tokens.tobytes(): image for tokens, image in zip(batch.tokens, batch.images, strict=True)}
    for tokens, image in zip(own.tokens[2:6], images.numpy(), strict=True):
        assert (pictures[tokens.tobytes()] == image).all()


@pytest.mark.parametrize("chunk", [16, 8])
@in_a_child
def test_the_dry_step_leaves_room_for_ddps_buckets(chunk):
    peaks, words = [], (*TINY, "device=cuda", "train.batch_size=16", f"memory.chunk_size={chunk}")

    def alone_and_as_one_of_two(plan, step, planner, *rest):
        for work in (planner.work, replace(planner.work, world=2, batch_size=32)):
            tally.reset()
            dry_step.confirm_plan(plan, step, replace(planner, work=work), *rest)
            peaks.append(tally.peak_bytes)
        buckets = 4 * sum(planner.work.model.trained)
        # With one chunk, the buckets take the place of the few gradients that exist at the peak.
        sys.exit(peaks[1] - peaks[0] < (0.9 if chunk == 16 else 1) * buckets and f"{peaks} {buckets}")

    with simulated_gpu() as tally, mock.patch.object(parts, "confirm_plan", alone_and_as_one_of_two):
        cli("train", *words)
    pytest.fail("There was no dry step.")
