"""The inner loop over columns that GPTQ and coordinate descent share, in torch, in C and in Triton.

In torch the loop is a few tiny operations per column, so a compiled version is used wherever one works.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.grids import GGML_GRIDS, INTEGER_GRIDS, Grid
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES
from hf_quant_plugin.kernels.devices import device_for

#: The most columns that one call takes.
MAX_BLOCK_COLUMNS = 128

#: What stands in for a scale of zero. A code times this is lost in any weight, and a weight over this is still finite.
_NEARLY_ZERO = 1e-18


def quantize_columns(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs
) -> tuple[Tensor, Tensor]:
    """The codes and the errors of a block of B columns, quantized one at a time from the last to the first.

    Column i quantizes `wanted[i] + Σ_{j > i} feedback[i, j] · errors[j]`, and its error is `reference[i]` less the
    quantized values. `feedback` is `[B, B]`. The other tensors and both results are `[B, N]` float32, except that the
    scales and zero points may be `[N]` if all columns share them.
    """
    scale, zero_point = _in_codes(scale, zero_point, args.grid)
    scales = scale.expand_as(wanted), None if zero_point is None else zero_point.expand_as(wanted)
    return _fastest_loop(wanted.device)(wanted, reference, feedback, *scales, args.grid)


def score_scales(
    wanted: Tensor,
    reference: Tensor,
    feedback: Tensor | None,
    costs: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    grid: Grid,
) -> Tensor:
    """The `[T, N]` loss of `quantize_columns` for each of T trials, in which all B columns share a row's scale.

    `scale` and `zero_point` are `[T, N]`. The loss is the sum of `costs`, which broadcasts to `[B, N]`, times the
    square of what rounding changes in each value. Without `feedback`, the columns are rounded to nearest.
    """
    scale, zero_point = _in_codes(scale, zero_point, grid)
    if _fastest_loop(wanted.device) is in_c and (wanted.is_cpu or feedback is not None):
        return scores_in_c(wanted, reference, feedback, costs, scale, zero_point, grid)
    return scores_in_torch(wanted, reference, feedback, costs, scale, zero_point, grid)


def _in_codes(scale: Tensor, zero_point: Tensor | None, grid: Grid) -> tuple[Tensor, Tensor | None]:
    """The scales and zero points as the loops below take them, for which a value is `(code - zero_point) * scale`."""
    if grid.has_signed_scales:
        scale = scale.masked_fill(scale == 0, _NEARLY_ZERO)
    return scale, zero_point / scale if grid.has_offset and zero_point is not None else zero_point


def _round(x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Grid) -> tuple[Tensor, Tensor]:
    """The nearest codes to `x`, and their values."""
    if zero_point is None:
        return (codes := grid.round(x / scale)), codes * scale
    return (codes := grid.round(x / scale + zero_point)), (codes - zero_point) * scale


def in_torch(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    """The codes and errors of `quantize_columns`, computed in torch. This is the reference for the compiled loops."""
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for i in reversed(range(len(wanted))):
        moved = wanted[i].addmv(errors[i + 1 :].T, feedback[i, i + 1 :])
        codes[i], values = _round(moved, scale[i], None if zero_point is None else zero_point[i], grid)
        torch.sub(reference[i], values, out=errors[i])
    return codes, errors


def scores_in_torch(
    wanted: Tensor,
    reference: Tensor,
    feedback: Tensor | None,
    costs: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    grid: Grid,
) -> Tensor:
    """The losses of `score_scales`. With feedback, the trials run side by side as the rows of one column loop."""
    if feedback is None:
        trials = zip(scale, [None] * len(scale) if zero_point is None else zero_point, strict=True)
        return torch.stack([_round(wanted, *own, grid)[1].sub_(wanted).square_().mul_(costs).sum(0) for own in trials])
    columns, count = len(wanted), len(scale)
    wanted, reference = wanted.repeat(1, count), reference.repeat(1, count)
    zero_point = None if zero_point is None else zero_point.flatten().expand(columns, -1)
    loop = in_triton if _fastest_loop(wanted.device) is in_triton else in_torch
    errors = loop(wanted, reference, feedback, scale.flatten().expand(columns, -1), zero_point, grid)[1]
    changes = torch.addmm(wanted.sub_(reference).add_(errors), feedback.triu(1), errors)
    return changes.square_().view(columns, count, -1).mul_(costs[:, None]).sum(0)


def in_c(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    """The codes and errors of `quantize_columns`, computed by the C extension on the host."""
    tensors = _with_outputs(*_on_host(wanted, reference, feedback, scale, zero_point))
    _run_in_c([*tensors, None], 0, grid)
    return tensors[-2].to(wanted.device), tensors[-1].to(wanted.device)


def scores_in_c(
    wanted: Tensor,
    reference: Tensor,
    feedback: Tensor | None,
    costs: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    grid: Grid,
) -> Tensor:
    """The losses of `score_scales`, computed by the C extension on the host."""
    given = _on_host(wanted, reference, feedback, scale, zero_point, costs.expand_as(wanted))
    *inputs, all_costs = _contiguous(*given)
    losses = all_costs.new_empty(scale.shape, dtype=torch.float32)
    _run_in_c([*inputs, None, losses, all_costs], len(scale), grid)
    return losses.to(wanted.device)


def _run_in_c(tensors: list[Any], trials: int, grid: Grid) -> None:
    """Run the C loop on the tensors of `hfq_column_loop`, in the order of its fields."""
    buffers = tuple((0, 0, 0) if t is None else (t.data_ptr(), t.nbytes, FLOAT_TYPES[t.dtype]) for t in tensors)
    levels = bytes(level % 256 for level in grid.levels or [0] * 16)
    shape, threads = (*tensors[0].shape, trials), torch.get_num_threads()
    native.extension.quantize_columns(native.choose_isa(), buffers, shape, grid.rounding_constants, levels, threads)


def in_triton(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Grid
) -> tuple[Tensor, Tensor]:
    """The codes and errors of `quantize_columns`, computed by a Triton kernel on a GPU."""
    from hf_quant_plugin.kernels.gpu import launch, quantize

    tensors = _with_outputs(wanted, reference, feedback, scale, zero_point)
    rounding = *grid.rounding_constants, grid.levels
    with launch.on_device(wanted.device):
        quantize.quantize_columns[(-(-wanted.shape[1] // 8),)](
            *tensors, *wanted.shape, *rounding, MAX_BLOCK_COLUMNS, 8, num_warps=1, **launch.OPTIONS
        )
    return tensors[-2], tensors[-1]


def _on_host(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.cpu() for tensor in tensors]


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    """The tensors as a compiled loop reads them: contiguous and in float32."""
    return [None if tensor is None else tensor.float().contiguous() for tensor in tensors]


def _with_outputs(wanted: Tensor, *others: Tensor | None) -> list[Any]:
    """A compiled loop's tensors: its inputs, then two empty ones for the codes and errors."""
    return [*_contiguous(wanted, *others), *(wanted.new_empty(wanted.shape, dtype=torch.float32) for _ in range(2))]


@cache
def _fastest_loop(device: torch.device) -> Callable[..., tuple[Tensor, Tensor]]:
    """The fastest loop that works for tensors on `device`. If that is not the device's own, a warning says why.

    Triton compiles on the user's machine, so its loop is first tried against torch's.
    """
    if device_for(device).column_loop == "triton":
        if (problem := _triton_problem(device)) is None:
            return in_triton
    elif native.MISSING:
        problem = f"the C extension is not built ({native.MISSING})"
    else:
        return in_c
    warnings.warn(f"A slower loop quantizes columns on {device}: {problem}.", FallbackWarning, stacklevel=2)
    return in_torch if native.MISSING else in_c


def _triton_problem(device: torch.device) -> str | None:
    """Why Triton's loop cannot be used on `device`, or None if it gives torch's result on a small example."""
    # Sums of quarters are exact in float32, so the two loops must give equal results.
    noise = torch.Generator("cpu").manual_seed(0)
    wanted, feedback = (torch.randint(-20, 20, (8, n), generator=noise, device="cpu").to(device) / 4 for n in (32, 8))
    arguments = wanted, wanted, feedback.sign(), torch.ones_like(wanted), None
    try:
        grids = INTEGER_GRIDS[4, True], GGML_GRIDS["IQ4_NL"]
        same = all(all(map(torch.equal, in_triton(*arguments, grid), in_torch(*arguments, grid))) for grid in grids)
    except Exception as failure:  # Triton's errors share no base class
        return f"Triton failed ({type(failure).__name__}: {str(failure)[:200]})"
    return None if same else "Triton's result differs from torch's"
