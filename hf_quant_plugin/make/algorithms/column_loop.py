"""The inner loop over columns that GPTQ and coordinate descent share, in torch, in C and in Triton.

In torch the loop is a few tiny operations per column, so a compiled version is used wherever one works.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_layer import FLOAT_TYPES

#: The most columns that one call takes.
MAX_BLOCK_COLUMNS = 128


def quantize_columns(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs
) -> tuple[Tensor, Tensor]:
    """The codes and the errors of a block of B columns, quantized one at a time from the last to the first.

    Column i quantizes `wanted[i] + Σ_{j > i} feedback[i, j] ·
    errors[j]`, and its error is `reference[i]` less the quantized values. `feedback` is `[B,
    B]`. The other tensors and both results are `[B, N]` float32.
    """
    if not _has_compiled_loop(wanted.device):
        return in_torch(wanted, reference, feedback, scale, zero_point, args)
    loop = in_c if wanted.is_cpu else in_triton
    return loop(wanted, reference, feedback, scale, zero_point, args)


def in_torch(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs
) -> tuple[Tensor, Tensor]:
    """The codes and errors of `quantize_columns`, computed in torch. This is the reference for the compiled loops."""
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for i in reversed(range(len(wanted))):
        scales = scale[i], None if zero_point is None else zero_point[i]
        codes[i] = code = args.grid.to_codes(wanted[i].addmv(errors[i + 1 :].T, feedback[i, i + 1 :]), *scales)
        torch.sub(reference[i], args.grid.from_codes(code, *scales), out=errors[i])
    return codes, errors


def in_c(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs
) -> tuple[Tensor, Tensor]:
    """The codes and errors of `quantize_columns`, computed by the C extension on the CPU."""
    tensors = _with_outputs(wanted, reference, feedback, scale, zero_point)
    buffers = tuple((0, 0, 0) if t is None else (t.data_ptr(), t.nbytes, FLOAT_TYPES[t.dtype]) for t in tensors)
    native.extension.quantize_columns(
        native.choose_isa(), buffers, tuple(wanted.shape), args.grid.rounding_constants, torch.get_num_threads()
    )
    return tensors[-2], tensors[-1]


def in_triton(
    wanted: Tensor, reference: Tensor, feedback: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs
) -> tuple[Tensor, Tensor]:
    """The codes and errors of `quantize_columns`, computed by a Triton kernel on a GPU."""
    from hf_quant_plugin.kernels.gpu import launch, quantize

    tensors = _with_outputs(wanted, reference, feedback, scale, zero_point)
    grid = (-(-wanted.shape[1] // 8),)
    with torch.cuda.device_of(wanted):
        quantize.quantize_columns[grid](
            *tensors, *wanted.shape, *args.grid.rounding_constants, MAX_BLOCK_COLUMNS, 8, num_warps=1, **launch.OPTIONS
        )
    return tensors[-2], tensors[-1]


def _with_outputs(wanted: Tensor, *others: Tensor | None) -> list[Any]:
    """A compiled loop's tensors: its inputs as contiguous float32, then two empty ones for the codes and errors."""
    inputs = [None if tensor is None else tensor.float().contiguous() for tensor in (wanted, *others)]
    return [*inputs, *(wanted.new_empty(wanted.shape, dtype=torch.float32) for _ in range(2))]


@cache
def _has_compiled_loop(device: torch.device) -> bool:
    """Whether a compiled loop works on `device`. If none does, a warning says why.

    Triton compiles on the user's machine, so its loop is first tried against torch's.
    """
    if device.type == "cpu":
        problem = f"the C extension is not built ({native.MISSING})" if native.MISSING else None
    elif device.type != "cuda" or not find_spec("triton"):
        problem = "it needs CUDA and Triton"
    else:
        problem = _triton_problem(device)
    if problem:
        warnings.warn(f"A slower loop quantizes columns on {device}: {problem}.", FallbackWarning, stacklevel=2)
    return not problem


def _triton_problem(device: torch.device) -> str | None:
    """Why Triton's loop cannot be used on `device`, or None if it gives torch's result on a small example."""
    # Sums of quarters are exact in float32, so the two loops must give equal results.
    noise = torch.Generator("cpu").manual_seed(0)
    wanted, feedback = (torch.randint(-20, 20, (8, n), generator=noise, device="cpu").to(device) / 4 for n in (32, 8))
    arguments = wanted, wanted, feedback.sign(), torch.ones_like(wanted), None, PRESETS["W4A16"].weights
    try:
        same = all(map(torch.equal, in_triton(*arguments), in_torch(*arguments)))
    except Exception as failure:  # Triton's errors share no base class
        return f"Triton failed ({type(failure).__name__}: {str(failure)[:200]})"
    return None if same else "Triton's result differs from torch's"
