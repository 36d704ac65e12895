"""Realign, the presets' method: fit the quantized layer to the dense model's output, not to its own.

W is the `[N, K]` weight. X and Z are the layer's `[tokens, K]` inputs in the dense and in the quantized model, and R is
the `[tokens, N]` difference between the two residual streams. The loss is `|Z Ŵᵀ - X Wᵀ - R|²`, as in GPTAQ (arXiv
2504.02692) and Qronos (arXiv 2505.11695). Its minimum over real weights is `W + D H⁻¹`, with the `[K, K]` Hessian
`H = ZᵀZ` and the `[N, K]` drift `D = ((X - Z) Wᵀ + R)ᵀ Z`.

Both are estimates from few tokens, so H is shrunk toward its diagonal, and only the part of D on which two halves of
the data agree is used. GPTQ quantizes that target. Then least squares on the scales alternates with coordinate descent
on the codes.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from hf_quant_plugin.formats.grids import Scales
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.column_loop import MAX_BLOCK_COLUMNS, quantize_columns
from hf_quant_plugin.make.algorithms.equalize import BALANCING, balance
from hf_quant_plugin.make.algorithms.gptq import Gptq, StackedColumns, column_loop
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Cost, Layers, Needs, Quantizer
from hf_quant_plugin.make.algorithms.observers import GridRule, fit_scales, observe, round_to_nearest
from hf_quant_plugin.make.algorithms.statistics import HessianFactor, shrinkage


class Realign(Quantizer):
    """The Realign modifier. Each setting turns one step on or off; docs/method.md describes the steps."""

    name = "RealignModifier"
    takes_actorder = True
    equalize: bool = True
    correct_drift: bool = True
    weigh_tokens: bool = True
    shrink_hessian: bool = True
    search_scales: bool = True
    sweeps: int = Field(2, ge=0, le=100)

    @property
    def needs(self) -> Needs:
        """What Realign needs from calibration: the Hessian of the quantized inputs, and more for each step in use."""
        return Needs(
            smoothing=BALANCING if self.equalize else None,
            statistics={"hessian"},
            quantized_inputs=True,
            drift=self.correct_drift,
            token_weights=self.weigh_tokens,
            weight_headroom=1.8 if self.search_scales else 1.0,  # so that any group can take a larger scale
            input_headroom=2.0,  # other text has larger inputs, and with float scales the room costs little
        )

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` smooth scale with the least quantization noise, given that GPTQ will compensate for part of it."""
        return balance(layers, compensated=True)

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The weights corrected for drift, quantized by GPTQ on searched scales, and refined for `sweeps` sweeps."""
        statistics, rules = layers.statistics, layers.rules
        if self.shrink_hessian:
            damping, ridge = 0.0, shrinkage(statistics.power, statistics.count)
        else:
            damping, ridge = 0.01, torch.zeros_like(statistics.power)
        factor = statistics.factor(damping, rules[0].args.actorder is not None, ridge)
        if statistics.drifts is not None:
            pairs = zip(layers.weights, statistics.drifts, strict=True)
            layers = replace(layers, weights=[_drift_correction(factor, drift).add_(weight) for weight, drift in pairs])
        importance = factor.pivots()

        def scales_of(index: int, columns: Tensor) -> Scales:
            weight, rule = layers.weights[index][:, columns], rules[index]
            if not self.search_scales:
                return observe(weight, rule, importance[columns])
            return fit_scales(weight, rule, importance[columns])

        columns = StackedColumns(layers, factor.order, scales_of)
        codes = column_loop(columns, factor.lower)
        if self.sweeps:
            gradient = factor.hessian @ (columns.target - columns.args.grid.from_codes(codes, *columns.scales_at()))
            for sweep in range(self.sweeps):
                if self.search_scales and columns.args.strategy not in ("tensor", "block"):
                    _refit_scales(columns, codes, gradient, factor.hessian)
                _descend(columns, codes, gradient, factor.hessian, last=sweep == self.sweeps - 1)
        return columns.unstack(codes)

    def quantize_table(self, weight: Tensor, rule: GridRule) -> QuantizedWeight:
        """An embedding table rounded to nearest, on searched scales if `search_scales` is on."""
        return round_to_nearest(weight, rule, scales=fit_scales(weight, rule) if self.search_scales else None)

    def cost(self, rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        """The estimated cost of one layer: GPTQ's, and that of the drift, the balancing, the search and the sweeps."""
        n, k, fused = rows, columns, len(fused_rows)
        gptq = Gptq.cost(rows, columns, fused_rows, tokens)
        flops = gptq.flops + min(2 * tokens * k**2 / fused, 4 * tokens * n * k) + (6 + 3 * self.sweeps) * n * k**2
        if self.equalize:
            flops += (min(tokens, 2048) * k**2 + k**3 / 3) / fused
        elements = 20 * self.sweeps * n * k
        if self.search_scales:
            elements += 100 * n * k
        return Cost(gptq.memory + 4 * 5 * sum(fused_rows) * k, flops, elements, gptq.calls * (1 + self.sweeps))


def _drift_correction(hessian_factor: HessianFactor, halves: Tensor) -> Tensor:
    """The `[N, K]` change `D H⁻¹` that corrects a weight for its drift, with the estimated noise taken out.

    `halves` is `[2, N, K]`: the drift D summed over each half of the tokens. Whitened by the Cholesky factor, the first
    coordinates span the inputs' strongest directions. In each band of coordinates, the two halves' product estimates
    the signal's energy, which gives the factor of a Wiener filter. Its root is taken, since the ridge has shrunk the
    band already.
    """
    lower, order = hessian_factor.lower, hessian_factor.order
    whitened, other = (torch.linalg.solve_triangular(lower, half.T[order], upper=False) for half in halves)
    start = 0
    while start < len(lower):
        band = slice(start, max(2 * start, 8))
        signal = 4 * (whitened[band] * other[band]).sum()
        total = whitened[band].add_(other[band])
        total *= (signal / total.square().sum()).nan_to_num(0.0).clamp(0, 1).sqrt()
        start = band.stop
    del other
    return torch.linalg.solve_triangular(lower.T, whitened, upper=True)[order.argsort()].T


def _refit_scales(columns: StackedColumns, codes: Tensor, gradient: Tensor, hessian: Tensor) -> None:
    """Move each group's scale to its least-squares value for the present codes, in place.

    `gradient` is the `[K, N]` product `H (target - quantized values)`, and is kept up to date.
    """
    for group, scale in enumerate(columns.scale):
        members = (columns.group == group).nonzero()[:, 0]
        levels = codes[members] if columns.zero_point is None else codes[members] - columns.zero_point[group]
        coupling = hessian[members]
        energy = (coupling[:, members] @ levels).mul_(levels).sum(0)
        wanted = scale + (gradient[members] * levels).sum(0) / energy.clamp(min=1e-30)
        parts = zip(wanted.clamp(scale / 2, scale * 2).split(columns.sizes), columns.rules, strict=True)
        new = torch.cat([rule.storable(part) for part, rule in parts])
        gradient.addmm_(coupling.T, levels * (scale - new))
        scale.copy_(new)


def _descend(columns: StackedColumns, codes: Tensor, gradient: Tensor, hessian: Tensor, last: bool) -> None:
    """Run one sweep of coordinate descent in place: each column gets its best codes while the others are held.

    The loss never rises. `gradient` is as for `_refit_scales`. The `last` sweep updates it only for the columns that
    are still to come.
    """
    for stop in range(len(codes), 0, -MAX_BLOCK_COLUMNS):
        block = slice(max(stop - MAX_BLOCK_COLUMNS, 0), stop)
        diagonal = hessian.diagonal()[block, None]
        scales = columns.scales_at(block)
        values = columns.args.grid.from_codes(codes[block], *scales)
        coupling = hessian[block, block] / diagonal
        wanted = values + gradient[block] / diagonal
        codes[block], undone = quantize_columns(wanted, values, coupling, *scales, columns.args)
        needed = slice(block.start if last else None)
        gradient[needed].addmm_(hessian[block, needed].T, undone)
