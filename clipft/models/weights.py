"""A model's tensors by the library's own names, wherever LoRA or FSDP has moved them or a file keeps them."""

import contextlib
import mmap
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor, nn

from clipft.errors import ConfigError
from clipft.util import allocator
from clipft.util.files import offload_file, writing
from clipft.util.tensorfile import LazyTensor, Tensors, raw_bytes

_INITIALISERS = {
    "normal_",
    "uniform_",
    "kaiming_uniform_",
    "trunc_normal_",
    "erfinv_",
    "clamp_",
    "mul_",
    "add_",
}
_IDLE_LOADINGS = 50  # so that reading them again takes at most 2% of the time


class _SkipMetaInit(torch.overrides.TorchFunctionMode):
    """Initialising a meta tensor has no effect, yet takes most of the time of building a model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _INITIALISERS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Put new parameters on the meta device. Buffers stay real, since weight files omit some of them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _SkipMetaInit():
        yield


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Swap the contents and keep the object, so that tied weights stay tied."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, value)


def emptied(model: nn.Module) -> nn.Module:
    for parameter in model.float().cpu().parameters():
        overwrite(parameter, parameter.detach().to("meta"))
    return model


class WeightTable:
    def __init__(self, model: nn.Module) -> None:
        self.slots: dict[str, tuple[nn.Module, str]] = {}
        self.aliases: dict[str, str] = {}  # the later names of a tied tensor
        first_names: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if (first := first_names.setdefault(id(tensor), name)) != name:
                self.aliases[name] = first
            else:
                path, _, attribute = name.rpartition(".")
                self.slots[name] = (model.get_submodule(path), attribute)

    def __getitem__(self, name: str) -> Tensor:
        return getattr(*self.slots[name])

    def items(self) -> list[tuple[str, Tensor]]:
        return [(name, self[name]) for name in self.slots]

    def trainable(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.items() if tensor.requires_grad}

    def frozen(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.items() if isinstance(t, nn.Parameter) and not t.requires_grad}

    def mismatches(self, source: Tensors) -> list[str]:
        """One line for each tensor that `source` lacks or has in the wrong shape."""
        problems = []
        for name, tensor in self.items():
            stored = source.get(self.stored_name(name, source))
            if stored is None and tensor.is_meta:
                problems.append(f"{name} is missing")
            elif stored and not _same_shape(stored.shape, tuple(tensor.shape)):
                problems.append(f"{name} is {list(stored.shape)}, not {list(tensor.shape)}")
        return problems

    def stored_name(self, name: str, source: Tensors) -> str:
        others = (alias for alias, first in self.aliases.items() if first == name and alias in source)
        return name if name in source else next(others, name)

    def select(self, source: Tensors, origin: str) -> dict[str, LazyTensor]:
        """The tensors of `source` that this model has, under its names and in its shapes and dtypes."""
        if problems := self.mismatches(source):
            listed = "; ".join(
                problems if len(problems) <= 3 else [*problems[:3], f"and {len(problems) - 3} more"]
            )
            raise ConfigError(f"The weights in {origin} do not fit this model: {listed}.")
        return {
            name: stored.like(tensor)
            for name, tensor in self.items()
            if (stored := source.get(self.stored_name(name, source)))
        }

    def with_aliases(self, tensors: Tensors) -> dict[str, LazyTensor]:
        return {
            **tensors,
            **{alias: tensors[name] for alias, name in self.aliases.items() if name in tensors},
        }


def digest_of_weights(tensors: Tensors, names: Iterable[str]) -> str:
    digest = xxhash.xxh3_128()
    for name in sorted(names):
        digest.update(raw_bytes(tensors[name].read().float()))
    return digest.hexdigest()


def unchanging(tensors: Tensors, digests: dict[str, str]) -> dict[str, LazyTensor]:
    """Each read must give what the first gave, since a file may be overwritten while it is in use."""

    def read(name: str) -> Tensor:
        with contextlib.suppress(OSError, SafetensorError):
            digest = xxhash.xxh3_128_hexdigest(raw_bytes(tensor := tensors[name].read()))
            if digests.setdefault(name, digest) == digest:
                return tensor
        raise ConfigError(
            "The file of the model's weights has changed while it was in use.\n"
            "Put it back as it was, and run the command again, or `clipft resume` for a run."
        )

    return {name: replace(lazy, read=partial(read, name)) for name, lazy in tensors.items()}


def _same_shape(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return stored == wanted or {stored, wanted} == {(), (1,)}


class DeferredWeights:
    """Frozen layers that a cache answers for. They stay in their file until they must run."""

    def __init__(self, tensors: Mapping[str, Tensor], stored: Tensors) -> None:
        self.tensors, self.stored = tensors, stored
        self.is_loaded, self._loading_seconds, self._last_used = False, 0.0, 0.0
        for tensor in tensors.values():
            overwrite(tensor, _placeholder(tensor))

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        if not self.is_loaded:
            self._load()
        yield
        self._last_used = time.monotonic()

    def drop_if_idle(self) -> None:
        if self.is_loaded and time.monotonic() > self._last_used + _IDLE_LOADINGS * self._loading_seconds:
            for tensor in self.tensors.values():
                tensor.data = _placeholder(tensor)
            self.is_loaded = False
            allocator.trim()

    def _load(self) -> None:
        started = time.monotonic()
        for name, tensor in self.tensors.items():
            tensor.data = self.stored[name].read().to(tensor.dtype)
        self.is_loaded, self._loading_seconds = True, time.monotonic() - started


class MappedTable:
    """A lookup reads its rows from a file with no name, and then lets their pages go."""

    def __init__(self, name: str, module: nn.Module, folder: Path) -> None:
        self.name, self.folder = name, folder
        module.register_forward_hook(lambda *_: self._memory.madvise(mmap.MADV_DONTNEED))

    def mapped(self, table: Tensor) -> Tensor:
        with offload_file(self.folder, table.nbytes, "token embeddings") as file, writing(self.folder):
            file.write(raw_bytes(table))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        return torch.frombuffer(self._memory, dtype=table.dtype).view(table.shape)


def _placeholder(tensor: Tensor) -> Tensor:
    """It takes no room, and any use of it shows."""
    return torch.full((), torch.nan, dtype=tensor.dtype).expand(tensor.shape)
