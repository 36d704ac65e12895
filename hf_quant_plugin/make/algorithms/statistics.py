"""The statistics of a layer's calibration inputs, and the Cholesky factor of their Hessian."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from hf_quant_plugin.make.algorithms.drift import DriftSum
from hf_quant_plugin.make.algorithms.products import FastMatrix, Precision, precision_for_inputs
from hf_quant_plugin.utils.ranks import Ranks

Statistic = Literal["channels", "hessian", "sample"]
#: Larger inputs would overflow float32 sums of squares.
_LARGEST = 1e15
#: A pivot below this share of its diagonal entry is rounding noise, and would blow the updates up.
_LEAST_PIVOT = 1e-5


def add_gram(total: Tensor, x: Tensor, transposed: FastMatrix | None = None) -> None:
    """Add `xᵀx` of `[tokens, K]` inputs to the lower triangle of the `[K, K]` `total`.

    That takes about half of the full product's time. `mirror` completes the matrix afterwards. The product is in
    float32, or in the precision of `transposed` if that holds `xᵀ`.
    """
    transposed = transposed or FastMatrix(x.T, "float32")
    panel = max(192, x.shape[1] // 16)
    for start in range(0, x.shape[1], panel):
        stop = start + panel
        transposed.add_product(total[start:stop, :stop], x[:, start:stop].T, slice(stop))


def mirror(lower: Tensor) -> Tensor:
    """Complete a symmetric matrix from its lower triangle, in place."""
    lower.tril_()
    for start in range(0, len(lower), 512):
        rows = slice(start, start + 512)
        lower[rows, start:] += lower[start:, rows].T.triu(1)
    return lower


def typical_power(power: Tensor) -> Tensor:
    """The median of the channels' sums of squares, without the channels that are always zero.

    The mean would not do, since a few huge channels decide it.
    """
    return power[power > 0].median().nan_to_num(1.0)


def shrinkage(power: Tensor, tokens: int) -> Tensor:
    """The `[K]` ridge to add to a Hessian's diagonal `power`, so that it does not overfit its `tokens` tokens."""
    return 0.06 * power + (0.15 + 4 * len(power) / tokens) * typical_power(power)


def _activation_order(power: Tensor, run: int) -> Tensor:
    """The columns by falling `power`: runs of `run` neighbours by their sums, and the columns within each run."""
    runs = power.view(-1, run)
    firsts = runs.sum(1).argsort(descending=True, stable=True)
    return (runs[firsts].argsort(dim=1, descending=True, stable=True) + firsts[:, None] * run).flatten()


@dataclass
class HessianFactor:
    """A damped `[K, K]` Hessian and its lower Cholesky factor, both with their rows and columns in `order`.

    Layers with the same input share one.
    """

    #: The `[K]` permutation of the columns. The last column in it is quantized first.
    order: Tensor
    hessian: Tensor
    lower: Tensor
    #: The damping that was used, which is more than was asked for if the Hessian was singular.
    damping: float

    @classmethod
    def factor(
        cls, hessian: Tensor, damping: float, by_activation: bool, ridge: Tensor | float = 0.0, run: int = 1
    ) -> Self:
        """Factor a finite Hessian, after adding `ridge` and `damping` times its mean diagonal to its diagonal.

        The damping grows until the factorization succeeds. `by_activation` is GPTQ's activation order, in which the
        columns with the largest inputs are quantized first. Each `run` neighbouring columns stay together.
        """
        diagonal = hessian.diagonal()
        order = _activation_order(diagonal, run) if by_activation else torch.arange(len(hessian))
        order = order.flip(0).to(hessian.device)
        mean = diagonal.mean().item() or 1.0
        damped = hessian[order[:, None], order]
        # A dead channel is coupled to no other, so any positive entry makes it round to nearest.
        undamped = torch.where(diagonal + ridge > 0, diagonal + ridge, mean * 0.01)[order]
        while True:
            damped.diagonal().copy_(undamped + damping * mean)
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed and (lower.diagonal().square() > _LEAST_PIVOT * damped.diagonal()).all():
                return cls(order, damped, lower, damping)
            damping = max(10 * damping, 0.01)

    def pivots(self) -> Tensor:
        """The `[K]` squared diagonal of the factor, in the columns' original order.

        A column's pivot is what its squared error costs once the columns quantized after it have absorbed what they
        can.
        """
        return self.lower.diagonal().square()[self.order.argsort()]


def output_energy(weight: Tensor, hessian: Tensor) -> Tensor:
    """The squared norm `|X Wᵀ|²` of a layer's output, computed from the Hessian `XᵀX` of its inputs."""
    return (weight @ hessian).mul_(weight).sum()


def usable_tokens(x: Tensor) -> Tensor | None:
    """A mask of the tokens in `[tokens, K]` inputs that are finite and can be squared, or None if all are."""
    if not x.numel():
        return None
    low, high = torch.aminmax(x)
    if low > -_LARGEST and high < _LARGEST:
        return None
    return (x.abs() < _LARGEST).all(1)


class InputStatistics:
    """Statistics of the `[tokens, K]` inputs X of a layer, gathered batch by batch and over all ranks.

    `power`, each channel's sum of squares, is always kept. The rest depends on what is `wanted`:

    - "hessian" keeps the `[K, K]` `hessian`, which is `XᵀX`.
    - "channels" keeps each channel's minimum `low`, maximum `high` and summed `magnitude`.
    - "sample" keeps X itself as `sample`.
    """

    def __init__(
        self, width: int, device: torch.device, wanted: Collection[Statistic] = (), precision: Precision = "float32"
    ) -> None:
        #: The precision of the products that are summed, which the algorithm may use for its own too.
        self.precision = precision
        #: The number of tokens in the sums.
        self.count = 0
        #: The number of tokens that were left out for being too large or not finite.
        self.dropped = 0
        self._wanted = wanted
        self._parts: list[Tensor] = []
        self.hessian = torch.zeros((width, width) if "hessian" in wanted else (0, 0), device=device)
        self.power, self.magnitude = torch.zeros(2, width, device=device)
        self.low, self.high = (torch.full((width,), bound, device=device) for bound in (torch.inf, -torch.inf))
        #: The min-max range for a static input scale.
        self.input_range: tuple[float, float] | None = None
        #: Realign's drift, if the caller has one summed.
        self.drift: DriftSum | None = None
        self._factor: tuple[object, HessianFactor] | None = None
        #: Whether `factor` found the Hessian singular.
        self.singular = False
        #: Whether an input of a float16 layer is too large for that dtype.
        self.overflows_float16 = False

    def add(self, x: Tensor, gaps: Tensor | None = None) -> None:
        """Add the usable tokens of one batch's `[tokens, K]` inputs to the statistics.

        With the batch's `gaps`, as `DriftSum` defines them, it adds to the drift too, if all its tokens are usable.
        """
        if (usable := usable_tokens(x)) is not None:
            self.dropped += len(x) - int(usable.sum())
            x, gaps = x[usable], None
        if not len(x):
            return
        self.count += len(x)
        if len(self.hessian):
            transposed = FastMatrix(x.T, precision_for_inputs(x.shape[1], self.precision))
            add_gram(self.hessian, x, transposed)
            if self.drift is not None and gaps is not None and usable_tokens(gaps) is None:
                self.drift.add(gaps, transposed)
        else:
            self.power += x.square().sum(0)
        if "channels" in self._wanted:
            self.magnitude += x.abs().sum(0)
            self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
        if "sample" in self._wanted:
            self._parts.append(x.clone())

    def reduce(self, ranks: Ranks) -> None:
        """Combine the statistics of all ranks. This must be called once, after the last `add`."""
        self.count, self.dropped = ranks.sum_(torch.tensor([self.count, self.dropped])).tolist()
        if not self.count:
            return
        total = ranks.sum_(self.hessian if len(self.hessian) else self.power)
        self.power = mirror(total).diagonal().clone() if len(self.hessian) else total
        if self.drift is not None:
            self.drift.reduce(ranks)
        if "channels" in self._wanted:
            self.magnitude = ranks.sum_(self.magnitude)
            self.high = ranks.max_(self.high)
            self.low = -ranks.max_(-self.low)
        if "sample" in self._wanted:
            self.sample = torch.cat([x for parts in ranks.gather(self._parts) for x in parts])
            self._parts = []

    def factor(self, damping: float, by_activation: bool, ridge: Tensor | float = 0.0, run: int = 1) -> HessianFactor:
        """The damped Hessian's Cholesky factor. A singular Hessian is noted in `singular`, for the report."""
        settings = damping, by_activation, run, torch.as_tensor(ridge).tolist()
        # A weight that is quantized in strips asks for the same factor once for each strip.
        if self._factor is None or self._factor[0] != settings:
            self._factor = None  # This frees the last one first.
            self._factor = settings, HessianFactor.factor(self.hessian, damping, by_activation, ridge, run)
        result = self._factor[1]
        self.singular = result.damping > damping or self.count < len(self.power) or not self.power.all()
        return result
