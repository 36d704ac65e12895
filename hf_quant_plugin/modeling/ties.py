"""Tied weights, once some of them are packed. transformers can tie Parameters only."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.packed import PackedModule


def declared_ties(model: Any) -> dict[str, str]:
    """Target to source, as the dense model had them."""
    return model.__dict__.setdefault("_declared_ties", dict(getattr(model, "all_tied_weights_keys", {})))


def parameter(model: nn.Module, name: str) -> Tensor | None:
    """A tensor that its module really holds, which the weight of a packed layer is not."""
    path, _, leaf = name.rpartition(".")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        return None
    return module._parameters.get(leaf, module._buffers.get(leaf))


def differ(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether the two stored halves of a tie hold other values. As in transformers, that undoes the tie."""
    return a is not None and b is not None and not (a.is_meta or b.is_meta) and not torch.equal(a, b.to(a))


def tied_layers(model: nn.Module) -> dict[str, str]:
    """The declared ties as pairs of modules that have a `weight`, with split experts spelled out."""
    modules = dict(model.named_modules(remove_duplicate=False))
    pairs = {}
    for target_name, source_name in declared_ties(model).items():
        (target, _, leaf), source = target_name.rpartition("."), source_name.rpartition(".")[0]
        experts = modules.get(target)
        if isinstance(experts, SplitExperts):
            children = [f"{index}.{part}" for index in range(len(experts)) for part in experts.layout.get(leaf, ())]
            pairs.update({f"{target}.{child}": f"{source}.{child}" for child in children})
        elif leaf == "weight":
            pairs[target] = source
    return {target: source for target, source in pairs.items() if target in modules and source in modules}


def shared_packed_layers(model: nn.Module) -> dict[str, str]:
    """The tied layers that are packed, and hold the very tensors of their source."""

    def identity(name: str) -> Any:
        layer = model.get_submodule(name)
        return isinstance(layer, PackedModule) and (layer.scheme, [id(t) for t in layer.stored_tensors().values()])

    return {t: s for t, s in tied_layers(model).items() if t != s and identity(t) and identity(t) == identity(s)}


def count_packed_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """What the packed layers would add to `num_parameters` if they were dense. Shared and tied weights count once."""
    tied = tied_layers(model)
    layers = [module for name, module in model.named_modules() if isinstance(module, PackedModule) and name not in tied]
    if exclude_embeddings:
        layers = [layer for layer in layers if not isinstance(layer, nn.Embedding)]
    sizes = {id(next(iter(layer.stored_tensors().values()), layer)): math.prod(layer.matrix_shape) for layer in layers}
    return sum(sizes.values())


def set_ties(model: Any, ties: Mapping[str, str]) -> None:
    """Make these the ties that loading, saving and `tie_weights` go by."""
    declared_ties(model)
    if ties == getattr(model, "all_tied_weights_keys", {}):
        return
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            prefix = f"{name}." if name else ""
            inside = [pair for pair in ties.items() if all(key.startswith(prefix) for key in pair)]
            module.all_tied_weights_keys = {t.removeprefix(prefix): s.removeprefix(prefix) for t, s in inside}
            module._tied_weights_keys = dict(module.all_tied_weights_keys)


def settle_ties(model: Any) -> None:
    """Keep the declared ties that still hold. If no matrix is shared any more, the config says so.

    The flag is left alone otherwise: it would undo every tie, and in the T5 family it also scales the logits.
    """
    declared = declared_ties(model)
    held = {t: tensor for t, s in declared.items() if (tensor := parameter(model, t)) is parameter(model, s)}
    ties = {target: declared[target] for target, tensor in held.items() if tensor is not None}
    matrices = any(tensor is not None and tensor.dim() > 1 for tensor in held.values())
    if ties != declared and not matrices and not shared_packed_layers(model):
        ties = {}
        detach_configs(model)
        configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
        for config in [*configs, model.config.get_text_config()]:
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
    set_ties(model, ties)
