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

from hf_quant_plugin.formats.grids import GgmlGrid, Scales
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.drift import DriftCorrection
from hf_quant_plugin.make.algorithms.equalize import BALANCING, balance
from hf_quant_plugin.make.algorithms.gptq import Gptq, StackedColumns, column_loop
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Cost, Layers, Needs, Quantizer
from hf_quant_plugin.make.algorithms.observers import GridRule, fit_scales, observe, round_to_nearest
from hf_quant_plugin.make.algorithms.products import operand_dtype
from hf_quant_plugin.make.algorithms.scale_trials import first_scales
from hf_quant_plugin.make.algorithms.searching_loop import SearchingLoop
from hf_quant_plugin.make.algorithms.statistics import shrinkage
from hf_quant_plugin.make.algorithms.sweeps import sweep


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
            fast_products=self.shrink_hessian,  # its ridge is far above their rounding errors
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
        grid = rules[0].args.grid
        # The scales of these grids are searched within the column loop, one group at a time.
        in_loop = grid if self.search_scales and isinstance(grid, GgmlGrid) else None
        run = 1 if in_loop is None else in_loop.group_size
        factor = statistics.factor(damping, rules[0].args.actorder is not None, ridge, run)
        if statistics.drift is not None:
            correction = DriftCorrection(statistics.drift, factor.lower, factor.order, statistics.precision)
            pairs = zip(layers.weights, layers.first_rows, strict=True)
            layers = replace(layers, weights=[correction(weight, first).add_(weight) for weight, first in pairs])
        importance = factor.pivots()

        def scales_of(index: int, columns: Tensor) -> Scales:
            if in_loop is not None:
                return first_scales(layers.weights[index], in_loop)
            weight, rule = layers.weights[index][:, columns], rules[index]
            if not self.search_scales:
                return observe(weight, rule, importance[columns])
            return fit_scales(weight, rule, importance[columns])

        columns = StackedColumns(layers, factor.order, scales_of)
        dtype = operand_dtype(columns.target.shape, statistics.precision)
        solve = None if in_loop is None else SearchingLoop(columns, in_loop, factor.lower)
        codes = column_loop(columns, factor.lower, dtype=dtype, solve=solve)
        if self.sweeps:
            refit = self.search_scales and in_loop is None and columns.args.strategy not in ("tensor", "block")
            sweep(columns, codes, factor.hessian, self.sweeps, refit, dtype)
        return columns.unstack(codes)

    def quantize_table(self, weight: Tensor, rule: GridRule) -> QuantizedWeight:
        """An embedding table rounded to nearest, on searched scales if `search_scales` is on."""
        return round_to_nearest(weight, rule, scales=fit_scales(weight, rule) if self.search_scales else None)

    def cost(self, rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        """The estimated cost of one layer: GPTQ's, and that of the drift, the balancing, the search and the sweeps."""
        n, k, fused = rows, columns, len(fused_rows)
        gptq = Gptq.cost(rows, columns, fused_rows, tokens)
        # The Hessian, the drift, its correction, the column loop and the sweeps.
        products = 1.1 * tokens * k**2 / fused + min(2 * tokens * k**2 / fused + 2 * n * k**2, 4 * tokens * n * k)
        products += (3 + 2 * self.sweeps) * n * k**2
        # Cholesky's method reaches about half the speed of a product.
        flops = 2 * k**3 / 3 / fused
        if self.equalize:
            flops += (min(tokens, 2048) * k**2 + 2 * k**3 / 3) / fused
        elements = (60 + 30 * self.sweeps + (60 if self.search_scales else 0)) * n * k + 20 * tokens * k / fused
        memory = gptq.memory + 4 * 2 * sum(fused_rows) * k
        calls = gptq.calls * (1 + self.sweeps)
        if self.needs.fast_products:
            return Cost(memory, flops, elements, calls, fast_flops=products)
        return Cost(memory, flops + products, elements, calls)
