"""SmoothQuant (Xiao et al., arXiv 2211.10438): move the outliers of the inputs into the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor


def smoothquant_scale(spread: Tensor, weights: Sequence[Tensor], strength: float, log_equalization: bool) -> Tensor:
    """The `[K]` divisor of the input, given each channel's maximum minus its minimum.

    The paper has absolute maxima on both sides. Recipes are tuned to llm-compressor, which takes the range
    and twice the weight maximum, so that is what is done here.
    """
    if log_equalization:  # Li et al., arXiv 2308.15987
        return spread / torch.log2(2 + spread)
    weight_spread = 2 * torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)
    return torch.where(weight_spread > 0, spread**strength / weight_spread ** (1 - strength), spread)
