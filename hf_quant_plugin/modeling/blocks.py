"""Finding a model's repeated blocks, its Linears, its routers, and its image and audio towers."""

from collections.abc import Iterator
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_quant_plugin.modeling.expert_names import is_list_of_experts
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d, is_packable

_TEXT_WORDS = ("text", "llm", "language", "decoder", "thinker")


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """A model's repeated blocks by name: the outermost members of module lists that hold Linears."""
    return dict(_blocks_under(model, ""))


def _blocks_under(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        inner = (m for m in child.modules() if m is not child)
        is_member = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if is_member and any(isinstance(m, PackedLinear) or is_packable(m) for m in inner):
            yield prefix + name, child
        else:
            yield from _blocks_under(child, f"{prefix}{name}.")


def packable_linears(model: nn.Module) -> dict[str, nn.Module]:
    """The dense Linears and Conv1Ds that a packed layer can replace, under every name that they have."""
    # torch's attention reads the weight of its output projection without calling it.
    unreachable = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if name and is_packable(module) and module not in unreachable}


def ancestors(name: str) -> Iterator[str]:
    """A module's name and those of the modules that hold it: `a.b.c` gives `a.b.c`, `a.b` and `a`."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def matrix(layer: nn.Module) -> Tensor:
    """The weight of a Linear, a Conv1D, a router or an embedding, as `[outputs, inputs]`."""
    weight = cast(Tensor, layer.weight)
    return weight.T if is_conv1d(layer) else weight


def find_routers(block: nn.Module) -> set[nn.Module]:
    """The Linears of a block that choose or weigh experts. A small error there changes which weights are used."""
    named = list(block.named_modules())
    lists = [m for name, m in named if isinstance(m, nn.ModuleList | nn.ModuleDict) and is_list_of_experts(name)]
    counts = {len(m) for m in lists} | {len(m) for _, m in named if isinstance(m, SplitExperts)}
    if not counts:
        return set()
    routers = set()
    for name, module in named:
        is_named_like_router = "router" in name or ("gate" in name and not name.endswith("gate_proj"))
        # A router has an output for each expert. The gate of a shared expert has one.
        if is_named_like_router and is_packable(module) and len(matrix(module)) in {1, *counts}:
            routers.add(module)
    return routers


def find_towers(model: nn.Module) -> set[str]:
    """The names of the image and audio encoders of a language model."""
    configs = {type(module.__dict__.get("config")): module.__dict__.get("config") for module in model.modules()}
    others = {cls for config in configs.values() for cls in _other_modalities(config)}
    return {name for name, module in model.named_modules() if type(module.__dict__.get("config")) in others}


def _other_modalities(config: PreTrainedConfig | None) -> set[type]:
    """The classes of a config's sub-configs that stand beside its language model, such as a vision config."""
    parts = {key: type(getattr(config, key, None)) for key in getattr(config, "sub_configs", {})}
    text = {cls for key, cls in parts.items() if any(word in key for word in _TEXT_WORDS)}
    if not text:
        return set()
    return {cls for key, cls in parts.items() if cls not in text and "encoder" not in key} - {type(None)}
