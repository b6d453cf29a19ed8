"""Count what a training step would ask of a CUDA GPU, on a machine that has none.

    python tests/simulate_gpu.py model=vit-b-32 train.batch_size=256 precision=fp16 memory.budget=15GiB
    python tests/simulate_gpu.py [--values] train model=tiny data=demo    # or any other command

    with simulated_gpu() as tally:  # as a library: `device=cuda` then means the simulated device
        clipft.train("model=tiny", "data=demo", "device=cuda")

Simulated: shapes, dtypes, autograd, CUDA autocast's casts, fused attention, how long each tensor lives, the
memory limit, which host memory is pinned, which stream a copy is on, and graphs with their pools.
With `values`, the CPU also computes what each kernel would. Without, the device answers 0, or True.
A capture runs nothing. It records each operator with its Python numbers and its buffers, which is all that a
replay runs, and it raises for what CUDA refuses.
Not simulated: timing, the order of streams, the allocator's rounding and fragmentation, cuDNN's and cuBLAS's
workspaces, torch.compile, nvJPEG (libjpeg stands in), several GPUs, and code behind `is_cuda`.
A "kernel" is an operator that is not a view: a foreach or fused one counts once, but CUDA launches several.
A "sync" makes the host wait for everything that is queued. Waiting for an event is counted apart.
It rests on private parts of torch (written for 2.14), and the device stays registered in the process.
"""

import contextlib
import functools
import importlib
import json
import re
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch._subclasses import fake_tensor as fake
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

GPU = "gpu:0"  # not a fake `cuda`, whose backward pass needs a driver
aten = torch.ops.aten
_FREE = re.compile(r"(new_)?empty.*|_unsafe_view|(t|transpose|(un)?squeeze|detach)_")  # they launch nothing
_IN_PLACE = object()
# These, and the pointwise operators, lay out their results on the CPU as on CUDA.
_ALIKE = {"mm", "addmm", "bmm", "cat", "stack", "sum", "mean", "linalg_vector_norm", "gelu_backward"}
_ALIKE_IN_FP32 = {"native_layer_norm", "native_layer_norm_backward", "grid_sampler_2d"}
_GARBAGE = 255  # NaN in every floating-point format
_H100_PRODUCTS = 400e12  # multiply-adds a second
_known: dict[Any, Any] = {}  # the layout of what an operator gives, by that of what it takes
_cast_weights: dict[Tensor, Tensor] = {}
_clear_casts = torch.clear_autocast_cache


_empty, _decode_jpeg = torch.empty, torchvision.io.decode_jpeg
_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Transfer(NamedTuple):
    to_device: bool
    nbytes: int
    on_side_stream: bool


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class _Thread(threading.local):
    on_side_stream = False


class Pool:
    """The memory of some graphs. It keeps its largest size until they and their tensors have all gone."""

    def __init__(self) -> None:
        self.live_bytes = self.reserved_bytes = 0
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def grow(self, size: int) -> None:
        self.live_bytes += size
        more, self.reserved_bytes = (
            self.live_bytes - self.reserved_bytes,
            max(self.reserved_bytes, self.live_bytes),
        )
        if more > 0:
            weakref.finalize(self, _Runtime.tally.grow, -more)
            _Runtime.tally.grow(more)


class Graph:
    def __init__(self) -> None:
        self.pool, self.kernels = Pool(), list[Callable[[], None]]()
        self.outside: set[weakref.ref[torch.UntypedStorage]] = (
            set()
        )  # what it reads or writes beyond its pool

    def replay(self) -> None:
        tally, started = _Runtime.tally, time.thread_time()
        tally.refuse_in_capture("a replay")
        if not all(storage() is not None for storage in self.outside):
            raise RuntimeError("The graph uses memory that has been freed.")
        tally.replays += 1
        with torch.utils._python_dispatch._disable_current_modes():
            for storage in self.pool.storages if tally.has_values else ():  # the other graphs' outputs
                tally.memory[storage].fill_(_GARBAGE)
            for kernel in self.kernels:
                kernel()
        tally.seconds += time.thread_time() - started


class Tally(TorchDispatchMode):
    """Runs the host's operators for real and the device's on shapes, and counts the latter."""

    def __init__(self, total_bytes: int, capability: tuple[int, int], has_values: bool) -> None:
        super().__init__()
        self._fake = fake.FakeTensorMode(allow_fallback_kernels=False)
        self._fake.cache_enabled = False  # `_known` takes a tenth of its time
        self._blank = vars(fake.FakeTensor(self._fake, _empty(0, device="meta"), torch.device(GPU)))
        self.memory: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self.total_bytes, self.capability, self.memory_fraction = total_bytes, capability, 1.0
        self.live_bytes, self.has_values = 0, has_values
        self.thread, self._lock = _Thread(), threading.RLock()
        self.seconds = 0.0  # of CPU time that simulating has taken
        self.capture: Graph | None = None
        self.captures, self.sync_debug_mode = 0, "default"
        self.observe: Callable[[Any, Any, Any], None] = lambda operator, arguments, out: None
        self.reset()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard costs as much as a small operator

    def reset(self) -> None:
        self.kernels = self.casts = self.syncs = self.event_waits = self.replays = 0
        self.copies: list[Transfer] = []
        self.operators, self.sync_sites, self.peak_bytes = Counter[str](), Counter[str](), self.live_bytes

    @property
    def transfers(self) -> int:
        return len(self.copies)

    @property
    def transfer_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    @property
    def on_side_stream(self) -> bool:
        return self.thread.on_side_stream

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._lock:
            started = time.thread_time()
            out = self._dispatch(func, args, kwargs or {})
            self.seconds += time.thread_time() - started
            return out

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.prim.device.default and isinstance(args[0], fake.FakeTensor):
            return torch.device("meta") if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
        if func.is_view and isinstance(args[0], fake.FakeTensor):  # most operators; this way is much quicker
            with fake.in_kernel_invocation_manager(self._fake):
                views = func(*args, **kwargs)
            return _map(lambda view: self._wrap(view, args[0].fake_device), views)
        if func.namespace == "prim" or not any(map(_is_on_gpu, _leaves((args, kwargs)))):
            self.seconds += time.thread_time()
            out = func(*args, **kwargs)
            self.seconds -= time.thread_time()
            return out
        out = self._shapes(func, args, kwargs) if func._schema.returns else None
        self._allocate(out)
        self.observe(func, args, out)
        source = args[func._opname == "copy_"] if func._opname in ("_to_copy", "copy_") else None
        if source is not None and _is_on_gpu(source) != _is_on_gpu(out):
            self.refuse_in_capture("a copy between the host and the device")
            self.copies.append(Transfer(_is_on_gpu(out), out.nbytes, self.on_side_stream))
            # torch pins the result of a `to("cpu")` that is not blocking. Any other pageable copy blocks.
            host = source if _is_on_gpu(out) else args[0] if func._opname == "copy_" else None
            if not kwargs.get("non_blocking", any(args[2:])) or not (host is None or is_pinned(host)):
                self.sync()
            result = self._launch(func, args, kwargs, out)
            if func._opname == "copy_" or _is_on_gpu(out):
                return args[0] if func._opname == "copy_" else out
            return result if self.has_values else _made_up(out)
        if not (func.is_view or _FREE.fullmatch(func._opname) or isinstance(out, int | float)):
            self._launch(func, args, kwargs, out)
            self.kernels += 1
            self.casts += (
                source is not None and source.dtype != out.dtype
            ) or func._opname == "_foreach_copy_"
            self.operators[func._opname] += 1
        return out

    def _shapes(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func._opname == "fill_" or (func._opname == "copy_" and args[0].shape == args[1].shape):
            return args[0]
        key = func, _layout(args), _layout([*kwargs.items()])
        if key not in _known and (found := _layout_on_the_cpu(func, args, kwargs)):
            _known[key] = found
        if (known := _known.get(key)) is not None:
            return args[0] if known is _IN_PLACE else _map(self._empty, known)
        try:
            with self._fake:
                out = func(*_map_tensors(_shape_of, args), **kwargs)
            is_new = not any(each.alias_info for each in func._schema.returns)
            if is_new and func._opname != "_unsafe_view" and all(map(_is_fake_or_none, _leaves(out))):
                _known[key] = _map_tensors(
                    lambda x: _Layout(x.shape, x.stride(), x.dtype, x.fake_device), out
                )
            elif args and out is args[0] and torch.Tag.inplace_view not in func.tags:
                _known[key] = _IN_PLACE
        except (fake.DataDependentOutputException, fake.DynamicOutputShapeException):
            self.sync()  # `item`, `nonzero`, a mask as an index: the host needs values
            out = func(*_map(self._on_host, args), **kwargs)
            with self._fake:
                out = _map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device=GPU), out)
        self._fake.fake_tensor_converter.tensor_memo.clear()  # `swap_tensors` refuses what has a weakref
        return out

    def _empty(self, like: _Layout | None) -> Tensor | None:
        if like is None:
            return None
        return self._wrap(torch.empty_strided(*like[:2], dtype=like.dtype, device="meta"), like.device)

    def _wrap(self, meta: Tensor, device: torch.device) -> Tensor:
        """What `FakeTensor`'s constructor makes, without its slow checks."""
        x = Tensor._make_subclass(
            fake.FakeTensor, meta, meta.requires_grad, dispatch_device=True, device_for_backend_keys=device
        )
        torch._C._set_warn_deprecated_on_mutable_data_ptr(x)
        x.__dict__.update(self._blank, _fake_device=device)
        return x

    def _allocate(self, out: Any) -> None:
        for storage in {x.untyped_storage() for x in _leaves(out) if _is_on_gpu(x)}:
            if storage not in self.memory:
                size, owner = storage.nbytes(), self.capture.pool if self.capture else self
                self.memory[storage] = (
                    _empty(size, dtype=torch.uint8).fill_(_GARBAGE) if self.has_values else None
                )
                if self.capture:
                    self.capture.pool.storages.add(storage)
                weakref.finalize(storage, owner.grow, -size)
                owner.grow(size)

    def _launch(self, func: Any, args: Any, kwargs: Any, out: Any) -> Any:
        if graph := self.capture:
            storages = (
                x.untyped_storage() for x in _leaves((args, kwargs)) if isinstance(x, fake.FakeTensor)
            )
            graph.outside |= {weakref.ref(each) for each in storages if each not in graph.pool.storages}
            # A number in a tensor of the host's is a kernel's argument like any other.
            args, kwargs = _map_tensors(lambda x: x if _is_on_gpu(x) else x.clone(), (args, kwargs))
        if not self.has_values:
            return None
        args, kwargs = _map(self._on_host, (args, kwargs))
        buffers = [self._on_host(x) if _is_on_gpu(x) else None for x in _leaves(out)]

        def kernel() -> Any:
            result = func(*args, **kwargs)
            for buffer, values in zip(buffers, _leaves(result), strict=True):
                if buffer is not None and values is not None and buffer.shape == values.shape:
                    buffer.copy_(values)
            return result

        return graph.kernels.append(kernel) if graph else kernel()

    def _on_host(self, x: Any) -> Any:
        """The same memory, as the CPU can use it."""
        if not _is_on_gpu(x):
            return x
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if not self.has_values:
            return _made_up(x)
        memory = self.memory[x.untyped_storage()].untyped_storage()
        return _empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())

    def refuse_in_capture(self, what: str) -> None:
        if self.capture:
            raise RuntimeError(f"CUDA error: {what} is not permitted when a stream is capturing")

    def sync(self) -> None:
        self.refuse_in_capture("waiting for the device")
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(f for f in frames if not re.match(rf"(torch|{__name__})\b", f.f_globals["__name__"]))
        self.syncs += 1
        self.sync_sites[f"{caller.f_globals['__name__']}.{caller.f_code.co_name}"] += 1

    def grow(self, size: int) -> None:
        self.live_bytes += size
        if size > 0 and self.live_bytes > self.memory_fraction * self.total_bytes:
            raise torch.OutOfMemoryError("The simulated GPU is out of memory.")
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class _Runtime(backend_registration._DummyBackendModule):
    """What `torch.get_device_module` gives for the device: the part of `torch.cuda` that a trainer uses."""

    tally: Tally

    class Stream:
        def __init__(self, *_: Any) -> None: ...

        def wait_stream(self, other: Any) -> None: ...

        def synchronize(self) -> None:
            _Runtime.tally.sync()

        def record_event(self, event: Any) -> Any:
            return event

    class Event:
        def __init__(self, blocking: bool = False) -> None: ...

        def synchronize(self) -> None:
            _Runtime.tally.refuse_in_capture("waiting for an event")
            _Runtime.tally.event_waits += 1

    CUDAGraph, graph_pool_handle = Graph, Pool

    @contextlib.contextmanager
    def graph(self, graph: Graph, pool: Pool, stream: Stream, capture_error_mode: str) -> Iterator[None]:
        self.synchronize()
        if not self.tally.on_side_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        graph.pool, self.tally.captures = pool, self.tally.captures + 1
        with mock.patch.object(self.tally, "capture", graph):
            yield

    def is_current_stream_capturing(self) -> bool:
        return self.tally.capture is not None

    def get_sync_debug_mode(self) -> str:
        return self.tally.sync_debug_mode

    def set_sync_debug_mode(self, mode: str) -> None:
        self.tally.sync_debug_mode = mode

    def current_stream(self, device: Any) -> Stream:
        return self.Stream()

    @contextlib.contextmanager
    def stream(self, stream: Stream) -> Iterator[None]:
        before, self.tally.thread.on_side_stream = self.tally.on_side_stream, True
        try:
            yield
        finally:
            self.tally.thread.on_side_stream = before

    def synchronize(self, device: Any = None) -> None:
        self.tally.sync()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def get_device_capability(self, device: Any) -> tuple[int, int]:
        return self.tally.capability

    def mem_get_info(self, device: Any) -> tuple[int, int]:
        return self.tally.total_bytes - self.tally.live_bytes, self.tally.total_bytes

    def memory_reserved(self, device: Any) -> int:
        return self.tally.live_bytes

    def max_memory_reserved(self, device: Any) -> int:
        return self.tally.peak_bytes

    def get_per_process_memory_fraction(self, device: Any) -> float:
        return self.tally.memory_fraction

    def set_per_process_memory_fraction(self, fraction: float, device: Any) -> None:
        self.tally.memory_fraction = fraction

    def get_rng_state(self, *_: Any) -> Tensor:
        self.tally.refuse_in_capture("reading the generator")
        return torch.zeros(1, dtype=torch.uint8)

    def manual_seed(self, *_: Any) -> None:
        self.tally.refuse_in_capture("setting the generator")

    def empty_cache(self) -> None:
        self.tally.refuse_in_capture("freeing memory")

    def device(self, device: Any) -> Any:
        return contextlib.nullcontext()

    def _ignore(self, *_: Any) -> None: ...

    def set_device(self, device: Any) -> None:
        """A new thread calls this first."""
        if not torch._C._len_torch_dispatch_stack():
            torch.utils._python_dispatch._push_mode(self.tally)

    set_rng_state, reset_peak_memory_stats = manual_seed, _ignore


@contextlib.contextmanager
def simulated_gpu(
    total_bytes: int = 2**50, capability: tuple[int, int] = (8, 0), values: bool = False
) -> Iterator[Tally]:
    """Inside it, clipft takes the simulated device for any `device` but `cpu`."""
    _register_device()
    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (torch, "clear_autocast_cache", lambda: (_clear_casts(), _cast_weights.clear())),
            (fake.FakeTensor, "tolist", lambda x: x.cpu().tolist()),  # one sync, not one a value
            (fake.FakeTensor, "record_stream", lambda x, stream: None),
            # Without this, a gradient norm takes one kernel for each tensor, as it does not on CUDA.
            (_foreach_utils, "_foreach_supported_types", [Tensor, fake.FakeTensor]),
            (torch, "empty", _empty_maybe_pinned),
            (Tensor, "pin_memory", lambda x: x if is_pinned(x) else _pin(x.clone())),
            (torchvision.io, "decode_jpeg", _decode_jpegs),
            (importlib.import_module("clipft.run.pace"), "_product_rate", lambda *_: _H100_PRODUCTS),
            *((module, "choose_device", _choose_device) for module in _modules_that_choose_a_device()),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*data pointer of FakeTensor")
        _Runtime.tally = stack.enter_context(Tally(total_bytes, capability, values))
        yield _Runtime.tally


def is_pinned(x: Tensor) -> bool:
    return x.untyped_storage() in _pinned


def _pin(x: Tensor) -> Tensor:
    _pinned.add(x.untyped_storage())
    return x


def _empty_maybe_pinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
    return _pin(_empty(*args, **kwargs)) if pin_memory else _empty(*args, **kwargs)


def _decode_jpegs(files: list[Tensor], mode: Any, device: torch.device) -> list[Tensor]:
    _Runtime.tally.refuse_in_capture("nvJPEG")
    return [_pin(picture).to(device, non_blocking=True) for picture in _decode_jpeg(files, mode)]


def _choose_device(name: str, *_: Any, **__: Any) -> torch.device:
    return torch.device("cpu" if name == "cpu" else GPU)


def _modules_that_choose_a_device() -> list[Any]:
    return [
        importlib.import_module(f"clipft.{name}")
        for name in ("util.devices", "run.launch", "inference.open_model")
    ]


# An operator's arguments nest only in these three types, and torch's pytree is far slower.
def _map(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([_map(change, each) for each in tree])
    return {key: _map(change, each) for key, each in tree.items()} if type(tree) is dict else change(tree)


def _map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return _map(lambda x: change(x) if isinstance(x, Tensor) else x, tree)


def _leaves(tree: Any) -> list[Any]:
    _map((found := list[Any]()).append, tree)
    return found


def _is_fake_or_none(x: Any) -> bool:
    return x is None or isinstance(x, fake.FakeTensor)


def _is_on_gpu(x: Any) -> bool:
    device = x.fake_device if isinstance(x, fake.FakeTensor) else x
    return isinstance(device, torch.device) and device.type == "gpu"


def _layout(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.fake_device if isinstance(x, fake.FakeTensor) else None
    return tuple(map(_layout, x)) if isinstance(x, list | tuple) else (type(x), x)


def _layout_on_the_cpu(func: Any, args: Any, kwargs: Any) -> Any:
    """A small operator runs sooner than torch works out its shapes, which it does in Python."""
    tensors = [x for x in _leaves((args, kwargs)) if isinstance(x, Tensor)]
    is_alike = torch.Tag.pointwise in func.tags or func._opname in _ALIKE
    is_alike |= func._opname == "_to_copy" and "device" not in kwargs
    is_alike |= func._opname in _ALIKE_IN_FP32 and all(x.dtype == torch.float32 for x in tensors)
    if not (is_alike and all(_is_on_gpu(x) and x.numel() <= 2**17 for x in tensors)) or "out" in kwargs:
        return None
    device = tensors[0].fake_device
    args, kwargs = _map_tensors(lambda x: _shape_of(x, on_host=True).fill_(1), (args, kwargs))
    try:
        out = func(*args, **kwargs)
    except RuntimeError:  # the CPU lacks this dtype, or torch has an error of its own to give
        return None
    if out is args[0]:
        return _IN_PLACE
    return _map_tensors(lambda x: _Layout(x.shape, x.stride(), x.dtype, device), out)


def _shape_of(x: Tensor, on_host: bool = False) -> Tensor:
    return x if _is_on_gpu(x) and not on_host else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


def _made_up(x: Tensor) -> Tensor:
    return torch.full(x.shape, x.dtype == torch.bool, dtype=x.dtype) if isinstance(x, fake.FakeTensor) else x


@functools.cache  # which also keeps the libraries, and so their kernels, alive
def _register_device() -> list[torch.library.Library]:
    backend_registration._setup_privateuseone_for_python_backend(rename="gpu", backend_module=_Runtime())
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device=GPU)` is a visible copy
    others, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    ops.impl("scaled_dot_product_attention", _fused_attention, "AutogradPrivateUse1")
    # CUDA's own lists, from the installed torch. As kernels they also apply where a checkpoint recomputes.
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        (listed,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            op = getattr(getattr(aten, name), overload or "default")
            ops.impl(op, functools.partial(_autocast, policy, op), "AutocastPrivateUse1")
    return [others, ops]


def _autocast(policy: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    leaves, low = _leaves((args, kwargs)), torch.get_autocast_dtype("gpu")
    is_wide = policy == "PROMOTE" and any(getattr(x, "dtype", None) == torch.float32 for x in leaves)
    dtype = torch.float32 if policy == "FP32" or is_wide else low

    def cast(x: Tensor) -> Tensor:
        if not (_is_on_gpu(x) and x.is_floating_point()) or x.dtype in (dtype, torch.float64):
            return x
        if not (torch.is_autocast_cache_enabled() and dtype == low and x.requires_grad and x.is_leaf):
            return x.to(dtype)
        return _cast_weights[x] if x in _cast_weights else _cast_weights.setdefault(x, x.to(dtype))

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        if policy != "FP32_SET_OPT_DTYPE":
            args, kwargs = _map_tensors(cast, (args, kwargs))
        elif args[0].is_floating_point() and not any(isinstance(x, torch.dtype) for x in leaves):
            kwargs["dtype"] = torch.promote_types(args[0].dtype, torch.float32)
        return op(*args, **kwargs)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *rest: Any, **kwargs: Any) -> Tensor:
    """An unknown device would get the plain formula, which keeps the attention matrix; CUDA does not."""
    if mask is not None:
        mask = torch.where(mask, q.new_zeros(()), -torch.inf) if mask.dtype == torch.bool else mask
        mask = mask.expand(*q.shape[:-1], k.shape[-2])
    if _Runtime.tally.has_values:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, *rest, attn_mask=mask, **kwargs)[0]
    has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, has_backward, *rest, **kwargs)[0]


def probe_clipft(overrides: Sequence[str]) -> dict[str, Any]:
    """Plans for CUDA, and counts the second step. Captions are of full length, as `clipft plan` assumes."""
    from clipft.config.compose import Overrides
    from clipft.data.sample import Batch, Position
    from clipft.memory.forecast import forecast
    from clipft.memory.launch_plan import MemoryPlan
    from clipft.memory.measure import measure
    from clipft.models import build
    from clipft.parallel import group, job, strategies
    from clipft.run.parts import build_encoder, build_optimizer, build_step
    from clipft.training.feed import arrange, share
    from clipft.training.step_log import PendingMetrics
    from clipft.util.tensorfile import LazyTensor

    with contextlib.ExitStack() as stack:
        cache = ("cache.dir", stack.enter_context(tempfile.TemporaryDirectory()))  # its features are zeros
        config = Overrides.parse(["memory.budget=80GiB", "data.decode=host", *overrides, cache]).compose()
        stored, device = build.stored_model(config, None), torch.device("cuda:99")  # a GPU that is not here
        measured = measure(config, stored.source, None, device, job.Job(), is_for_here=False)
        planner = measured.planner(config)
        plan, work, inputs, size = planner.choose(), planner.work, planner.work.inputs, planner.work.own_batch
        # The device keeps no values, so the weights need neither a download nor an initialisation.
        blank = {
            name: LazyTensor(tuple(t.shape), t.dtype, functools.partial(torch.zeros, t.shape))
            for name, t in stored.table.items()
        }
        stack.enter_context(mock.patch.object(stored.source, "base_weights", return_value=blank))
        tally = stack.enter_context(simulated_gpu())
        strategy = strategies.Strategy(group.Group(), torch.device(GPU))
        memory = MemoryPlan(measured, planner, plan, is_inherited=False)
        encoder = build_encoder(config, stored, None, memory, strategy, stack)
        optimizer = build_optimizer(config, encoder, memory, strategy, stack)
        train = build_step(config, optimizer, None, work, plan, strategy)
        for step in (1, 2):
            images, ids = np.zeros((size, *work.decoded.size, 3), np.uint8), np.arange(size)
            tokens = inputs.tokenize([f"{step} {row} " + "a " * inputs.context_length for row in range(size)])
            has_crops = work.canvas and work.canvas.augment
            crops = work.canvas.crops(np.full((size, 2), 640), ids, 0, 0) if has_crops else None
            batch = Batch(images, tokens, ids, [""] * size, [], 0, Position(), ids, crops=crops)
            tally.reset()
            PendingMetrics(train(share(arrange(batch, encoder), strategy.group), step, lr=1e-5))
    counts = (
        "replays",
        "kernels",
        "casts",
        "syncs",
        "sync_sites",
        "transfers",
        "transfer_bytes",
        "peak_bytes",
    )
    parts = forecast(work, plan).device  # its "runtime" is CUDA's context, which `peak_bytes` leaves out
    return {name: getattr(tally, name) for name in counts} | {
        "forecast_bytes": sum(parts.values()),
        "forecast_tensor_bytes": sum(parts.values()) - parts["runtime"],
        "plan": f"{work.precision}, {plan.describe(size)}" + ", does not fit" * (not planner.fits(plan)),
    }


if __name__ == "__main__":
    from clipft.cli import main

    words = [word for word in sys.argv[1:] if word != "--values"]
    if not words or "=" in words[0]:
        print(json.dumps(probe_clipft(words)))
    else:
        with simulated_gpu(80 * 2**30, values="--values" in sys.argv):
            sys.exit(main(words))
