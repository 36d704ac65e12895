"""What PEFT learns from a model's Parameters and classes, and so cannot see in packed layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d
from hf_quant_plugin.nn.packed import PackedModule


def tied_to_packed_embedding(model: PreTrainedModel) -> list[str]:
    """The names of the other layers that hold the packed tensors of the input embedding, such as a tied head."""

    def identity(layer: PackedModule) -> tuple[int, ...]:
        return tuple(map(id, layer.stored_tensors().values()))

    try:
        inside = set(model.get_input_embeddings().modules())
    except NotImplementedError:
        return []
    tables = {identity(module) for module in inside if isinstance(module, PackedModule)}
    modules = dict(model.named_modules(remove_duplicate=False))
    own = next(name for name, module in modules.items() if module is model.get_input_embeddings())
    return [
        name.removesuffix(".original_module")
        for name, module in modules.items()
        if isinstance(module, PackedModule) and identity(module) in tables and not f"{name}.".startswith(f"{own}.")
    ]


def as_conv1d(layer: PackedLinear) -> Conv1D:
    """A Conv1D that shows the weight and bias of a packed one, for PEFT to build its layer around."""
    with torch.device("meta"):
        stand_in = Conv1D(layer.out_features, layer.in_features)
    del stand_in.weight
    vars(stand_in)["weight"] = layer.weight
    stand_in.register_parameter("bias", layer.bias)
    return stand_in


def orient_adapters(model: nn.Module) -> None:
    """Tell the adapters of each Conv1D that its weight is `[K, N]`. While it was packed, PEFT took it for a Linear."""
    for module in model.modules():
        base = module._modules.get("base_layer")
        if base is not None and is_conv1d(base) and hasattr(module, "fan_in_fan_out"):
            vars(module)["fan_in_fan_out"] = True


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[None]:
    """Within, each of PEFT's wrappers is replaced by the layer that it holds, so that layers have their own names."""
    wrappers = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if _held_layer(module) is not module and not any(part in wrappers for part in ancestors(name)):
            wrappers[name] = module
            model.set_submodule(name, _held_layer(module))
    try:
        yield
    finally:
        for name, module in wrappers.items():
            model.set_submodule(name, module)


def _held_layer(module: nn.Module) -> nn.Module:
    for name in ("base_layer", "token_adapter", "original_module"):
        if (inner := module._modules.get(name)) is not None:
            return _held_layer(inner)
    return module
