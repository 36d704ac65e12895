"""A packed Linear on a GPU. Importing this needs Triton."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from hf_quant_plugin.formats.grids import FP8, round_activations
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, is_packed_int, tile_counts
from hf_quant_plugin.kernels import triton_programs as programs
from hf_quant_plugin.kernels.layout import FLOAT_TYPES
from hf_quant_plugin.kernels.native import PLAIN_TYPES, is_traced
from hf_quant_plugin.kernels.reference import ReferenceKernel, warn_of_reference

#: From here on, expanding the weight once for the dense product costs less than decoding it for each block of tokens.
MANY_TOKENS = 129
_BLOCK_N = 64
#: Triton warns where this is left to its default.
_OPTIONS = {"enable_fp_fusion": True}

#: Whether a configuration has matched the reference. Layers of one scheme and shape share it.
_verdicts: dict[tuple[Any, ...], bool] = {}


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def _describe(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> dict[str, Any]:
    """The arguments that both `multiply` and `expand` take. Raises ValueError for what they cannot read."""
    args, packed = scheme.weights, is_packed_int(scheme)
    if packed and args.num_bits not in (4, 8):
        raise ValueError("packed integers must have 4 or 8 bits")
    weight, scale = tensors["weight_packed" if "weight_packed" in tensors else "weight"], tensors["weight_scale"]
    zero, g_idx = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
    if not all(tensor.is_contiguous() for tensor in tensors.values()):
        raise ValueError("its tensors must be contiguous")
    rows, bits = len(weight), args.num_bits if packed or args.is_fp4 else 8
    (height, group_size), (bands, groups) = args.tile(rows, columns), tile_counts(args, rows, columns)
    packs_zeros = zero is not None and zero.dtype == torch.int32
    sizes = [
        (scale, bands * groups),
        (g_idx, columns),
        (zero, (cdiv(rows * bits, 32) if packs_zeros else bands) * groups),
    ]
    if weight.nbytes * 8 < rows * columns * bits or any(t is not None and t.numel() != size for t, size in sizes):
        raise ValueError("its tensors do not match its shape")
    if args.type == "float":
        codes = programs.FP4 if args.is_fp4 else programs.FP8
    else:
        codes = programs.INT4 if bits == 4 else programs.OFFSET_INT8 if packed else programs.INT8
    scales = {FP8: programs.E4M3, torch.uint8: programs.E8M0}.get(scale.dtype, programs.FLOAT)
    zeros = programs.NO_ZEROS if zero is None else programs.PACKED_ZEROS if packs_zeros else programs.BYTE_ZEROS
    return {
        **{"weight": weight.view(torch.uint8), "scale": scale.view(torch.uint8) if scale.dtype == FP8 else scale},
        **{"zero": zero, "g_idx": g_idx, "N": rows, "K": columns, "row_bytes": weight.nbytes // rows},
        **{"height": height, "group_size": group_size, "groups": groups},
        **{"CODES": codes.value, "SCALES": scales.value, "ZEROS": zeros.value, "BLOCK_N": _BLOCK_N},
    }


class TritonKernel:
    """Fused dequantization for int4, int8, FP4 and FP8 weights. Each configuration is checked on its first use."""

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, quantize_activations: bool) -> None:
        self.name, self._scheme, self._tensors = "triton", scheme, tensors
        self._reference = ReferenceKernel(scheme, tensors, quantize_activations)
        self._weight = weight = _describe(scheme, tensors, columns)
        self._rows, self._columns, inputs = weight["N"], columns, self._reference.inputs
        fitting = [size for size in (64, 32) if weight["groups"] == 1 or weight["group_size"] % size == 0]
        self._aligned, self._block_k = bool(fitting) and weight["g_idx"] is None, (*fitting, 64)[0]
        self._in_integers = (
            inputs is not None
            and (inputs.type, inputs.num_bits, inputs.symmetric) == ("int", 8, True)
            and inputs.strategy == ("token" if inputs.dynamic else "tensor")
            and scheme.weights.type == "int"
            and scheme.weights.symmetric
            and self._aligned
        )
        self._in_nvfp4 = inputs is not None and inputs.is_nvfp4
        self._key = str(scheme), scheme.format, inputs is None, self._rows, columns, tensors["weight_scale"].dtype

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        device = self._weight["weight"].device
        if type(x) not in PLAIN_TYPES or is_traced() or x.dtype not in FLOAT_TYPES or not x.numel():
            return self._reference(x, bias)
        if x.device != device or x.shape[-1] != self._columns:
            raise RuntimeError(f"Expected [..., {self._columns}] on {device}, got {list(x.shape)} on {x.device}.")
        if bias is not None and (bias.device, bias.shape) != (device, (self._rows,)):
            raise RuntimeError(f"Expected a bias of [{self._rows}] on {device}, got {list(bias.shape)}.")
        tokens = x.reshape(-1, self._columns).contiguous()
        with torch.cuda.device(device) if x.is_cuda else nullcontext():
            if not self._is_trusted(tokens, bias):
                return self._reference(x, bias)
            return self.run(tokens, bias).view(*x.shape[:-1], self._rows)

    def _is_trusted(self, x: Tensor, bias: Tensor | None) -> bool:
        key = self._key, x.device, x.dtype, bias is None, self._tiling(len(x))
        if key not in _verdicts:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return False  # a check has to wait for the device
            problem = self._check(x, bias)
            _verdicts[key] = problem is None
            if problem:
                warn_of_reference(f"the Triton kernel for {self._scheme} {problem}")
        if not _verdicts[key]:
            self.name = "reference"
        return _verdicts[key]

    def _check(self, like: Tensor, bias: Tensor | None) -> str | None:
        values = torch.randn(like.shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
        x = values.to(like.device, like.dtype)
        expected = self._reference(x.float(), bias)
        try:
            error = (self.run(x, bias).float() - expected).norm() / expected.norm().clamp(min=1e-30)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's errors share no base class
            return f"failed ({type(failure).__name__}: {str(failure)[:200]})"
        return None if error <= max(2e-3, 2 * torch.finfo(x.dtype).eps) else f"differs from it by {float(error):.1e}"

    def _tiling(self, tokens: int) -> tuple[int, int] | None:
        """Tokens in a block, and the parts that the columns are split into. None means the dense product."""
        if tokens >= MANY_TOKENS and not self._in_integers:
            return None
        if tokens > 16:
            return 64, 1
        # A few tokens give too few blocks to occupy the device.
        wanted = cdiv(4 * _processors(self._weight["weight"].device), cdiv(self._rows, _BLOCK_N))
        return 16, max(1, min(wanted, 16, self._columns // 256))

    def _round(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The input as it is multiplied, and the float32 factor that the product still needs, per token or for all."""
        tensors, inputs, columns = self._tensors, self._reference.inputs, self._columns
        if self._scheme.has_channel_scale:
            x = (x * tensors[CHANNEL_SCALE]).to(x.dtype)
        if self._in_integers:
            codes, steps = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
            stored = None if inputs is None or inputs.dynamic else tensors["input_scale"]
            programs.round_to_int8[(len(x),)](x, codes, steps, stored, columns, BLOCK_K=1024, **_OPTIONS)
            return codes, steps
        if self._in_nvfp4:
            rounded, divisor = torch.empty_like(x), tensors["input_global_scale"]
            programs.round_to_nvfp4[(len(x), cdiv(columns, 1024))](
                x, rounded, divisor, columns, BLOCK_K=1024, **_OPTIONS
            )
            return rounded, 1 / divisor.float()
        return (x if inputs is None else round_activations(x, inputs, tensors).to(x.dtype).contiguous()), None

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The unchecked product for a contiguous `[tokens, K]`."""
        rounded, factor = self._round(x)
        divisor, tiling = self._tensors.get("weight_global_scale"), self._tiling(len(x))
        if tiling is None:
            rounded = rounded if factor is None else (rounded * factor).to(x.dtype)
            dense, grid = x.new_empty(self._rows, self._columns), (cdiv(self._columns, 128), cdiv(self._rows, _BLOCK_N))
            programs.expand[grid](dense, divisor, **self._weight, BLOCK_K=128, **_OPTIONS)
            return torch.nn.functional.linear(rounded, dense, None if bias is None else bias.to(x.dtype)).to(x.dtype)
        (block_m, splits), block_k = tiling, self._block_k
        out = x.new_empty(splits, len(x), self._rows, dtype=x.dtype if splits == 1 else torch.float32)
        programs.multiply[(cdiv(len(x), block_m), cdiv(self._rows, _BLOCK_N), splits)](
            x=rounded,
            token_step=None if factor is None else factor.expand(len(x)).contiguous(),
            divisor=divisor,
            bias=None if bias is None else bias.contiguous(),
            out=out,
            M=len(x),
            span=cdiv(self._columns, splits * block_k) * block_k,
            **self._weight,
            BLOCK_K=block_k,
            BLOCK_M=block_m,
            ALIGNED=self._aligned,
            **_OPTIONS,
        )
        # Partial sums rather than atomic additions, which would make results vary from run to run.
        return out[0] if splits == 1 else out.sum(0).to(x.dtype)
