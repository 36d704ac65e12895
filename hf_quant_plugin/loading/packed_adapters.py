"""Helpers for using PEFT with packed layers, which have neither the Parameters nor the classes that PEFT looks for."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_plugin.modeling.blocks import ancestors
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d
from hf_quant_plugin.nn.packed import PackedModule


def weight_identity(layer: PackedModule) -> tuple[int, ...]:
    """A key that is equal for two packed layers exactly if they hold the same weight tensors, as tied layers do."""
    return tuple(id(tensor) for name, tensor in layer.stored_tensors().items() if name.startswith("weight"))


def tied_to_packed_embedding(model: PreTrainedModel) -> list[str]:
    """The names of the other layers that hold the packed tensors of the input embedding, such as a tied head."""
    try:
        inside = set(model.get_input_embeddings().modules())
    except NotImplementedError:
        return []
    tables = {weight_identity(module) for module in inside if isinstance(module, PackedModule)}
    modules = dict(model.named_modules(remove_duplicate=False))
    own = next(name for name, module in modules.items() if module is model.get_input_embeddings())
    return [
        name.removesuffix(".original_module")
        for name, module in modules.items()
        if isinstance(module, PackedModule)
        and weight_identity(module) in tables
        and not f"{name}.".startswith(f"{own}.")
    ]


def as_conv1d(layer: PackedModule) -> Conv1D:
    """A stand-in Conv1D with the weight and bias of a packed Conv1D, for PEFT to build its LoRA layer around."""
    assert isinstance(layer, PackedLinear)
    with torch.device("meta"):
        stand_in = Conv1D(layer.out_features, layer.in_features)
    del stand_in.weight
    vars(stand_in)["weight"] = layer.weight
    stand_in.register_parameter("bias", layer.bias)
    return stand_in


def orient_adapters(model: nn.Module) -> None:
    """Set `fan_in_fan_out` on the adapters of each Conv1D, which PEFT took for a Linear while it was packed."""
    for module in model.modules():
        base = module._modules.get("base_layer")
        if base is not None and is_conv1d(base) and hasattr(module, "fan_in_fan_out"):
            vars(module)["fan_in_fan_out"] = True


def remove_from_experts(experts: SplitExperts, adapter_name: str) -> None:
    """Take one adapter's matrices out of all the experts' projections, and unwrap those that are left with none."""
    for index in range(len(experts)):
        for name, wrapper in list(experts[index].named_children()):
            if (base := wrapper._modules.get("base_layer")) is None:
                continue
            held = [part for part in wrapper.children() if isinstance(part, nn.ModuleDict | nn.ParameterDict)]
            for part in held:
                if adapter_name in part:
                    del part[adapter_name]
            if not any(map(len, held)):
                setattr(experts[index], name, base)


def untie_for_merging(model: nn.Module) -> None:
    """Give each tied layer that has an adapter a weight of its own. Merging into a shared one would change both layers.

    Trainable tokens are meant for both layers, so they keep the tie.
    """
    holders = Counter(id(module._parameters.get("weight")) for module in model.modules())
    for module in model.modules():
        base = module._modules.get("base_layer")
        weight = None if base is None else base._parameters.get("weight")
        if base is None or weight is None or hasattr(module, "trainable_tokens_delta"):
            continue
        if holders[id(weight)] > 1:
            holders[id(weight)] -= 1
            base.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[None]:
    """A context in which each of PEFT's wrappers is replaced by the layer that it holds, which restores its name."""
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
    """The model's own layer inside any number of PEFT's wrappers, or `module` itself if it is no wrapper."""
    for name in ("base_layer", "token_adapter", "original_module"):
        if (inner := module._modules.get(name)) is not None:
            return _held_layer(inner)
    return module
