"""Models that rescale their own weights in place for inference, as RWKV does. Packed and lazy weights cannot follow."""

import warnings
from typing import Any

import torch

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.modeling.configs import detach_configs


def stop_rescaling(model: Any) -> None:
    """Turn it off for good. It only keeps float16 activations in range: the norms take the factor out again."""
    parts = [m for m in model.modules() if hasattr(m, "layers_are_rescaled") and m.config.rescale_every > 0]
    if not parts:
        return
    detach_configs(model)
    for part in parts:
        if part.layers_are_rescaled:
            # In training mode it restores the weights.
            training, part.training = part.training, True
            part._rescale_layers()
            part.training = training
        part.config.rescale_every = 0
        if part.dtype == torch.float16:
            message = "rescale_every was set to 0, so activations may overflow float16. Run the model in bfloat16."
            warnings.warn(message, FallbackWarning, stacklevel=2)
