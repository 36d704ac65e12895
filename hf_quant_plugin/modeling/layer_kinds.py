"""Telling norms from the layers that multiply by a weight matrix, whatever their classes are."""

from torch import nn

from hf_quant_plugin.nn.experts import SplitExperts


def _weight_dims(module: nn.Module) -> int:
    weight = module._parameters.get("weight")
    return 0 if weight is None else weight.dim()


def is_norm(module: nn.Module) -> bool:
    """Whether a module is a norm, which is any module whose `weight` is a vector."""
    return _weight_dims(module) == 1


def is_reader(module: nn.Module) -> bool:
    """Whether a module multiplies its input by a weight matrix, as a Linear, a router and experts do."""
    return isinstance(module, SplitExperts) or (_weight_dims(module) == 2 and not isinstance(module, nn.Embedding))
