"""Find a tower's blocks, and each parameter's depth in it, in any library's module tree."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

STEM = 0


@dataclass(frozen=True)
class Layers:
    """Depth 0 is the stem, 1 to n the blocks, then the final norm, then the pooling head and projection."""

    blocks: list[nn.Module]
    depths: dict[str, int]  # by the parameter's name in the library's model
    modules: list[nn.Module]

    @property
    def norm(self) -> int:
        return len(self.blocks) + 1

    @property
    def head(self) -> int:
        return len(self.blocks) + 2


def find_layers(model: nn.Module, owns: Callable[[str], bool], *, interleaved: bool = False) -> Layers:
    """Find the layers of one tower. `owns` says whether a parameter's name belongs to it.

    Use `interleaved` where two stacks of blocks alternate, like a decoder's self- and cross-attention.
    """
    blocks = [(name, block) for name, block in _stacked_blocks(model, "") if owns(name + ".")]
    if interleaved:
        blocks.sort(key=lambda item: int(item[0].rpartition(".")[2]))
    depths, past_blocks = {}, not blocks
    for name, _ in model.named_parameters():
        if not owns(name):
            continue
        inside = [depth for depth, (prefix, _) in enumerate(blocks, 1) if name.startswith(prefix + ".")]
        past_blocks = past_blocks or bool(inside)
        depths[name] = inside[0] if inside else _depth_outside_blocks(name, len(blocks), past_blocks)
    if depths and max(depths.values()) <= len(blocks) + 1:
        # No name looks like a head, as in a plain `nn.Sequential`. Take a final linear layer as the head.
        last = list(depths)[-1].rpartition(".")[0]
        in_a_block = last.startswith(tuple(f"{prefix}." for prefix, _ in blocks))
        if isinstance(model.get_submodule(last), nn.Linear) and not in_a_block:
            depths |= {name: len(blocks) + 2 for name in depths if name.startswith(f"{last}.")}
    modules = [module for name, module in model.named_modules() if name and owns(name + ".")]
    return Layers([block for _, block in blocks], depths, modules)


def under(*prefixes: str) -> Callable[[str], bool]:
    return lambda name: name.startswith(prefixes)


def _stacked_blocks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    children = list(module.named_children())
    alike = len({type(child) for _, child in children}) == 1
    compound = all(next(child.children(), None) is not None for _, child in children)
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential) and alike and compound
    for name, child in children:
        if is_stack and not isinstance(child, nn.ModuleList):
            yield path + name, child
        elif name != "parametrizations":
            yield from _stacked_blocks(child, f"{path}{name}.")


def _depth_outside_blocks(name: str, blocks: int, past_blocks: bool) -> int:
    if re.search(r"pool|head(?!s)", name):
        return blocks + 2
    if re.search(r"embed|stem|token|cls_|rel_pos|rope", name):
        return STEM
    if "proj" in name:
        return blocks + 2
    return blocks + 1 if past_blocks else STEM
