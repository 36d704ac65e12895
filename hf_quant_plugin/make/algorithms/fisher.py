"""Predicting, from the Fisher information, how much KL divergence the rounding of a weight will add.

To second order, an error `e` in a layer's `[N]` output costs `(gᵀe)² / 2`. Here `g` is the gradient at that output when
the logits get a random gradient whose covariance is the Fisher matrix. Rounding errors are independent, so a weight's
squared error counts by its row's `Σ g²` times its column's cost, which is what the algorithm cannot compensate. In that
sum over tokens, a token counts by the energy of its input, to which its error is proportional.
"""

import torch
from torch import Tensor

from hf_quant_plugin.make.algorithms.equalize import clip_tokens, sample_pivots
from hf_quant_plugin.make.algorithms.statistics import shrinkage
from hf_quant_plugin.utils.ranks import Ranks

#: No token counts for more than this many times the 95th percentile of its batch.
_HEAVIEST_TOKEN = 20


def held_out_costs(sample: Tensor, compensated: bool, ranks: Ranks) -> Tensor:
    """The `[K]` cost of a squared error in each column, for an average token of other text than `sample`.

    `sample` is `[tokens, K]`. If errors are not `compensated`, a column costs its mean square. If they are, it costs
    its Cholesky pivot. With fewer tokens than columns, the other columns seem to absorb all of a column's error. Under
    a ridge that grows as tokens get scarce, the pivot less the ridge is what remains on tokens that were not seen.
    """
    sample = clip_tokens(sample)
    power = sample.square().sum(0)
    if not compensated:
        return power / len(sample)
    ridge = shrinkage(power, len(sample))
    return (sample_pivots(sample, ridge, ranks) - ridge).clamp(min=0) / len(sample)


def token_energy(x: Tensor) -> Tensor:
    """The squared norm of each token's input, divided by the mean over all tokens: `[tokens]`.

    Gradients are weighted by it, since an attention sink has a large gradient but often a small input.
    """
    energy = clip_tokens(torch.linalg.vector_norm(x, dim=-1).reshape(-1, 1)).flatten().square()
    return (energy / energy.mean()).nan_to_num(1.0)


def add_rows(total: Tensor, gradient: Tensor, energy: Tensor, pooled: bool) -> None:
    """Add a batch's squared output gradients, weighted by each token's `energy`, to a layer's `total`.

    `gradient` is `[..., N]`. `total` is `[N]`, or `[1]` for one sum over all rows. One position's KL levels off far
    below its second-order estimate, so the heaviest tokens are capped. They are not capped if the model's output is
    `pooled`, since it may then rest on one token.
    """
    gradient = gradient.reshape(-1, gradient.shape[-1])
    shares = torch.linalg.vector_norm(gradient, dim=1).square() * energy
    emphasis = energy.expand_as(shares)
    if not pooled and len(live := shares[shares > 0]):
        emphasis = emphasis * (_HEAVIEST_TOKEN * live.quantile(0.95) / shares).clamp(max=1)
    # The squares are taken in slices, since the head's gradient is as large as the logits.
    for factors, part in zip(emphasis.split(32), gradient.split(32), strict=True):
        squares = factors @ part.square()
        total += squares if len(total) > 1 else squares.sum()


def add_lookups(total: Tensor, ids: Tensor, gain: Tensor, gradient: Tensor) -> None:
    """Add the mean squared gradient of each looked-up row to an embedding's `[rows]` `total`.

    `gain` is the factor by which the embedding multiplies the rows that it returns.
    """
    total.index_add_(0, ids.flatten(), gradient.square().mean(-1).flatten() * gain**2)


def fisher_noise(output: Tensor, is_logits: bool, seed: int) -> Tensor:
    """A random gradient for a model's output, whose covariance is the Hessian of the loss.

    For logits the loss is the KL divergence, with the Hessian `diag(p) - p pᵀ`. Other outputs count by their squared
    error, and get random signs.
    """
    generator = torch.Generator(output.device).manual_seed(seed)
    noise = torch.empty_like(output, memory_format=torch.contiguous_format).random_(2, generator=generator)
    noise.mul_(2).sub_(1)
    if is_logits and output.shape[-1] > 1:
        for signs, logits in zip(noise.flatten(0, -2).split(32), output.flatten(0, -2).split(32), strict=True):
            p = logits.softmax(-1)
            signs.mul_(p.sqrt()).sub_(p * signs.sum(-1, keepdim=True))
    return noise
