"""Measures of how closely two models agree on the scores, labels or vectors of the same rows.

Each measure looks at how results differ between rows, so that a model that gives the same result for all of them fails.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

#: With fewer rows, an order or a neighbourhood says nothing.
LEAST_ROWS = 4
_NEIGHBOURS = 5


def correlation(own: Tensor, base: Tensor) -> float | None:
    """Pearson's correlation of two models' `[rows, outputs]` results, each output centred on its own mean.

    It is None if there are too few rows, or if the base model's results do not vary.
    """
    own, base = (values.double() - values.double().mean(0) for values in (own, base))
    if len(base) < LEAST_ROWS or not base.any():
        return None
    return cosine_similarity(own.flatten(), base.flatten(), dim=0, eps=1e-300).clamp(max=1).item()


def rank_correlation(own: Tensor, base: Tensor) -> float | None:
    """Spearman's correlation of two models' `[rows, outputs]` results, or NaN if `own` is not finite."""
    return correlation(_ranks(own), _ranks(base)) if own.isfinite().all() else torch.nan


def _ranks(values: Tensor) -> Tensor:
    """The rank of each value within its column. Ties share their mean rank."""
    columns = values.T.contiguous()
    ordered = columns.sort().values
    return (torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)).T / 2


def neighbour_agreement(own: Tensor, base: Tensor) -> float | None:
    """The share of each row's nearest neighbours among the `own` vectors that are also so among the `base` vectors.

    Both are `[rows, width]`. Chance gives at most a third. With too few rows the result is None.
    """
    if len(base) < LEAST_ROWS:
        return None
    count = min(_NEIGHBOURS, (len(base) - 1) // 3)
    found, wanted = ((unit @ unit.T).fill_diagonal_(-2) for unit in (normalize(own.double()), normalize(base.double())))
    # Going by the base's similarities lets a row's duplicates stand in for each other.
    near = wanted >= wanted.topk(count).values[:, -1:] - 1e-9
    return near.gather(1, found.topk(count).indices).double().mean().item()
