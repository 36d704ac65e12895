"""Keeping track of tied weights once some of them are packed, since transformers can tie only Parameters."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.packed import PackedModule


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The ties that the dense model had, as a mapping from each tied tensor's name to its source's."""
    return model.__dict__.setdefault("_declared_ties", dict(getattr(model, "all_tied_weights_keys", {})))


def parameter(model: nn.Module, name: str) -> Tensor | None:
    """The Parameter or buffer of this name, or None. The `weight` of a packed layer is neither, and gives None."""
    path, _, leaf = name.rpartition(".")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        return None
    return module._parameters.get(leaf, module._buffers.get(leaf))


def differ(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether the two stored tensors of a tie hold different values. As in transformers, that undoes the tie."""
    if a is None or b is None or a.is_meta or b.is_meta:
        return False
    return not torch.equal(a, b.to(a))


def tied_layers(model: nn.Module) -> dict[str, str]:
    """The dense model's ties as a mapping from each tied layer's name to its source's, with split experts listed."""
    modules = dict(model.named_modules(remove_duplicate=False))
    pairs = {}
    for target_name, source_name in declared_ties(model).items():
        target, _, leaf = target_name.rpartition(".")
        source = source_name.rpartition(".")[0]
        experts = modules.get(target)
        if isinstance(experts, SplitExperts):
            children = [f"{index}.{part}" for index in range(len(experts)) for part in experts.layout.get(leaf, ())]
            pairs.update({f"{target}.{child}": f"{source}.{child}" for child in children})
        elif leaf == "weight":
            pairs[target] = source
    return {target: source for target, source in pairs.items() if target in modules and source in modules}


def shared_packed_layers(model: nn.Module) -> dict[str, str]:
    """The entries of `tied_layers` whose layers are packed, and hold the very tensors of their source."""
    return {
        target: source
        for target, source in tied_layers(model).items()
        if target != source and _share_packed_tensors(model.get_submodule(target), model.get_submodule(source))
    }


def _share_packed_tensors(first: nn.Module, second: nn.Module) -> bool:
    """Whether two layers are both packed, with one scheme and the very same tensor objects."""
    if not (isinstance(first, PackedModule) and isinstance(second, PackedModule)) or first.scheme != second.scheme:
        return False
    return list(map(id, first.stored_tensors().values())) == list(map(id, second.stored_tensors().values()))


def count_packed_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """The number of weights in a model's packed layers, for `num_parameters`. Shared and tied ones count once."""
    tied = tied_layers(model)
    layers = [module for name, module in model.named_modules() if isinstance(module, PackedModule) and name not in tied]
    if exclude_embeddings:
        layers = [layer for layer in layers if not isinstance(layer, nn.Embedding)]
    sizes = {id(next(iter(layer.stored_tensors().values()), layer)): math.prod(layer.matrix_shape) for layer in layers}
    return sum(sizes.values())


def set_ties(model: nn.Module, ties: Mapping[str, str]) -> None:
    """Replace the ties that a model's loading, saving and `tie_weights` go by."""
    declared_ties(model)  # The first call records the dense model's ties, which are about to be replaced.
    if ties == getattr(model, "all_tied_weights_keys", {}):
        return
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            prefix = f"{name}." if name else ""
            inside = [pair for pair in ties.items() if all(key.startswith(prefix) for key in pair)]
            module.all_tied_weights_keys = {t.removeprefix(prefix): s.removeprefix(prefix) for t, s in inside}
            module._tied_weights_keys = dict(module.all_tied_weights_keys)


def settle_ties(model: PreTrainedModel) -> None:
    """Drop the ties that no longer hold, and turn `tie_word_embeddings` off if no matrix is shared any more.

    That flag is left alone otherwise, since turning it off undoes every tie, and in the T5 family also changes how the
    logits are scaled.
    """
    declared = declared_ties(model)
    held = {t: tensor for t, s in declared.items() if (tensor := parameter(model, t)) is parameter(model, s)}
    ties = {target: declared[target] for target, tensor in held.items() if tensor is not None}
    shares_a_matrix = any(tensor is not None and tensor.dim() > 1 for tensor in held.values())
    if ties != declared and not shares_a_matrix and not shared_packed_layers(model):
        ties = {}
        detach_configs(model)
        configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
        for config in [*configs, model.config.get_text_config()]:
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
    set_ties(model, ties)
