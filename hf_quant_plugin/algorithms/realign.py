"""Realign, the presets' rounding: fit the quantized layer to the dense model's output, not to its own.

With X the dense model's inputs, Z the quantized model's and R what the residual stream has lost so far, the
loss is `|Z Ŵᵀ - X Wᵀ - R|²`, as in GPTAQ (arXiv 2504.02692) and Qronos (arXiv 2505.11695). Its minimum over
real weights is `W + D H⁻¹`, with `H = ZᵀZ` and the drift `D = ((X - Z) Wᵀ + R)ᵀ Z`. That target is rounded
with GPTQ, then improved by turns: least-squares steps, and coordinate descent on the codes.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hf_quant_plugin.algorithms.gptq import Columns, Curvature, sweep
from hf_quant_plugin.algorithms.observers import Grid, GridRule, observe, search_grid
from hf_quant_plugin.formats.grids import from_codes, storable_step, to_codes
from hf_quant_plugin.formats.storage import QuantizedWeight

#: NVFP4's global scale leaves this much room above the largest group, so that any group can take a wider step.
NVFP4_HEADROOM = 1.6


def realign(
    weights: Sequence[Tensor],
    rules: Sequence[GridRule],
    curvature: Curvature,
    drifts: Sequence[Tensor] | None,
    correction: float,
    search: bool,
    sweeps: int,
) -> list[QuantizedWeight]:
    """Quantize `[N, K]` weights that read the same input and have the same `args`. `drifts` are `[N, K]` too."""
    order, restore = curvature.order, curvature.order.argsort()
    if drifts is not None:
        moves = (_solve(curvature.lower, drift.T[order])[restore].T for drift in drifts)
        weights = [weight + correction * move for weight, move in zip(weights, moves, strict=True)]
    # What an error in a column costs once the later columns have absorbed what they can.
    importance = curvature.lower.diagonal().square()[restore]

    def grid_of(index: int, columns: Tensor) -> Grid:
        weight, rule = weights[index][:, columns], rules[index]
        if not search:
            return observe(weight, rule, importance[columns])
        return search_grid(weight, rule.args, lambda low, high: _candidates(low, high, rule), importance[columns])

    columns = Columns.stack(weights, rules[0].args, order, grid_of)
    sizes = [len(weight) for weight in weights]
    codes = sweep(columns, curvature.lower)
    if sweeps:
        slope = curvature.hessian @ (columns.target - columns.values(codes))
        for _ in range(sweeps):
            if search and columns.args.strategy not in ("tensor", "block"):
                _refit_steps(columns, codes, slope, curvature.hessian, sizes, rules)
            _descend(columns, codes, slope, curvature.hessian)
    return columns.unstack(codes, order, sizes, rules)


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(lower, right, upper=False)
    return torch.linalg.solve_triangular(lower.T, half, upper=True)


def _candidates(low: Tensor, high: Tensor, rule: GridRule) -> Iterator[Grid]:
    args = rule.args
    if args.is_mxfp4:
        factors = [1.0, 0.5, 2.0]
    elif args.is_nvfp4:  # neighbouring FP8 scales are 6% to 12% apart
        factors = [1.07**power for power in range(-3, 8)]
    elif args.type == "float":
        factors = [1.0]
    else:
        # The fewer the levels, the more it pays to clip the largest values.
        least = {2: 0.4, 3: 0.55, 4: 0.7, 5: 0.8}.get(args.num_bits, 0.9)
        most, count = (1.15, 16) if args.num_bits < 6 else (1.0, 5)
        factors = [least + (most - least) * index / (count - 1) for index in range(count)]
    return (rule.grid(low * factor, high * factor) for factor in factors)


def _refit_steps(
    columns: Columns, codes: Tensor, slope: Tensor, hessian: Tensor, sizes: list[int], rules: Sequence[GridRule]
) -> None:
    """Move each group's step to its least-squares value. `slope` is `H (target - values)`, and is kept so."""
    for group, step in enumerate(columns.step):
        members = (columns.group == group).nonzero()[:, 0]
        levels = codes[members] if columns.zero is None else codes[members] - columns.zero[group]
        coupling = hessian[members]
        bend = (coupling[:, members] @ levels).mul_(levels).sum(0)
        wanted = step + (slope[members] * levels).sum(0) / bend.clamp(min=1e-30)
        parts = zip(wanted.clamp(step / 2, step * 2).split(sizes), rules, strict=True)
        new = torch.cat([storable_step(part, rule.args, rule.dtype, rule.global_scale) for part, rule in parts])
        slope.addmm_(coupling.T, levels * (step - new))
        step.copy_(new)


def _descend(columns: Columns, codes: Tensor, slope: Tensor, hessian: Tensor, block_size: int = 64) -> None:
    """Give each column in turn its best codes, the others held. The loss never rises."""
    grids, values = columns.grids(), columns.values(codes)
    for stop in range(len(codes), 0, -block_size):
        block = slice(max(stop - block_size, 0), stop)
        diagonal = hessian.diagonal()[block, None]
        coupling, wanted = hessian[block, block] / diagonal, values[block] + slope[block] / diagonal
        undone = torch.zeros_like(wanted)
        for i in range(len(wanted) - 1, -1, -1):
            k = block.start + i
            codes[k] = code = to_codes(wanted[i].addmv_(undone[i + 1 :].T, coupling[i, i + 1 :]), *grids[k], columns.args)
            torch.sub(values[k], from_codes(code, *grids[k]), out=undone[i])
        slope.addmm_(hessian[block].T, undone)
