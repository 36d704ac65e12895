"""Stopping models such as RWKV from rescaling their weights in place, which packed and lazy weights cannot follow."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.modeling.configs import detach_configs


@contextmanager
def rescaling_stopped(model: nn.Module) -> Iterator[None]:
    """A context that stops a model from rescaling its weights, and undoes that only if its body raises."""
    periods = {part: part.config.rescale_every for part in _rescaling_parts(model)}
    stop_rescaling(model)
    try:
        yield
    except BaseException:
        for part, period in periods.items():
            part.config.rescale_every = period  # The next call in evaluation mode rescales the weights again.
        raise


def _rescaling_parts(model: nn.Module) -> list[PreTrainedModel]:
    """The parts of a model that rescale their weights for inference."""
    modules: Iterator[PreTrainedModel] = model.modules()
    return [module for module in modules if hasattr(module, "layers_are_rescaled") and module.config.rescale_every > 0]


def stop_rescaling(model: nn.Module) -> None:
    """Turn off a model's rescaling of its own weights, and restore the weights.

    The output does not change: rescaling only keeps float16 activations in range, and the norms take the factor out.
    """
    parts = _rescaling_parts(model)
    if not parts:
        return
    detach_configs(model)
    for part in parts:
        if part.layers_are_rescaled:
            # In training mode, `_rescale_layers` restores the weights.
            training = part.training
            part.training = True
            part._rescale_layers()
            part.training = training
        part.config.rescale_every = 0
        if part.dtype == torch.float16:
            message = "rescale_every was set to 0, so activations may overflow float16. Run the model in bfloat16."
            warnings.warn(message, FallbackWarning, stacklevel=2)
