"""A packed Linear on a GPU. Importing this needs Triton."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from hf_quant_plugin.formats.grids import FP8, fake_quantize_activations, rounding_constants
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, is_packed_int, tile_counts
from hf_quant_plugin.kernels import triton_programs as programs
from hf_quant_plugin.kernels.layout import FLOAT_TYPES
from hf_quant_plugin.kernels.native import PLAIN_TYPES, is_traced
from hf_quant_plugin.kernels.reference import ReferenceKernel, full_precision, warn_of_reference

#: From here on, dequantizing the weight once for the dense product costs less than doing so per block of tokens.
MANY_TOKENS = 17
#: Up to here, each token is a GEMV of its own.
FEW_TOKENS = 2
_BLOCK_N = 64
_GEMV_TILE = {"BLOCK_N": 4, "BLOCK_K": 2048}

#: Whether a configuration has matched the reference. Layers of one scheme and shape share it.
_verdicts: dict[tuple[Any, ...], bool] = {}


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def _describe(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> dict[str, Any]:
    """The arguments that both `gemm` and `dequantize` take. Raises ValueError for what they cannot read."""
    args, packed = scheme.weights, is_packed_int(scheme)
    if packed and args.num_bits not in (4, 8):
        raise ValueError("packed integers must have 4 or 8 bits")
    weight, scale = tensors["weight_packed" if "weight_packed" in tensors else "weight"], tensors["weight_scale"]
    zero_point, g_idx = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
    if not all(tensor.is_contiguous() for tensor in tensors.values()):
        raise ValueError("its tensors must be contiguous")
    rows, bits = len(weight), args.num_bits if packed or args.is_fp4 else 8
    (height, group_size), (bands, groups) = args.tile(rows, columns), tile_counts(args, rows, columns)
    packs_zero_points = zero_point is not None and zero_point.dtype == torch.int32
    sizes = [
        (scale, bands * groups),
        (g_idx, columns),
        (zero_point, (cdiv(rows * bits, 32) if packs_zero_points else bands) * groups),
    ]
    if weight.nbytes * 8 < rows * columns * bits or any(t is not None and t.numel() != size for t, size in sizes):
        raise ValueError("its tensors do not match its shape")
    if args.type == "float":
        codes = programs.FP4 if args.is_fp4 else programs.FP8
    else:
        codes = programs.INT4 if bits == 4 else programs.OFFSET_INT8 if packed else programs.INT8
    scales = {FP8: programs.E4M3, torch.uint8: programs.E8M0}.get(scale.dtype, programs.FLOAT)
    zero_points = (
        programs.NO_ZEROS if zero_point is None else programs.PACKED_ZEROS if packs_zero_points else programs.BYTE_ZEROS
    )
    return {
        **{"weight": weight.view(torch.uint8), "scales": scale.view(torch.uint8) if scale.dtype == FP8 else scale},
        **{"zero_points": zero_point, "g_idx": g_idx, "N": rows, "K": columns, "row_bytes": weight.nbytes // rows},
        **{"height": height, "group_size": group_size, "groups": groups},
        **{"CODES": codes.value, "SCALES": scales.value, "ZEROS": zero_points.value},
        "divisor": tensors.get("weight_global_scale"),
    }


def _has_one_scale_per_token(inputs: QuantArgs) -> bool:
    return inputs.num_bits == 8 and inputs.symmetric and inputs.strategy == ("token" if inputs.dynamic else "tensor")


class _Launcher:
    """A program with its last arguments bound, for first arguments that keep their types and alignment.

    Triton's own dispatch takes several times as long as a layer's product for one token.
    """

    def __init__(self, program: Any, **bound: Any) -> None:
        self._program = program
        self._bound = [bound[name] for name in program.arg_names if name in bound]
        self._compiled: Any = None

    def __call__(self, grid: tuple[int, int, int], first: Tensor, *others: Any) -> None:
        if not first.is_cuda:  # the interpreter
            self._program[grid](first, *others, *self._bound, **programs.OPTIONS)
            return
        if self._compiled is None:
            self._compiled = self._program.warmup(first, *others, *self._bound, grid=grid, **programs.OPTIONS)
        self._compiled[grid](first, *others, *self._bound)


class TritonKernel:
    """Fused dequantization for int4, int8, FP4 and FP8 weights. Each configuration is checked on its first use."""

    def __init__(self, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, quantize_activations: bool) -> None:
        self.name, self._scheme, self._tensors = "triton", scheme, tensors
        self._reference = ReferenceKernel(scheme, tensors, quantize_activations)
        self._weight = weight = _describe(scheme, tensors, columns)
        self._rows, self._columns, inputs = weight["N"], columns, self._reference.inputs
        fitting = [size for size in (64, 32) if weight["groups"] == 1 or weight["group_size"] % size == 0]
        self._aligned, self._block_k = bool(fitting) and weight["g_idx"] is None, (*fitting, 64)[0]
        #: The program that quantizes the inputs, where there is one.
        self._quantizer, self._in_integers = None, False
        if inputs is not None and inputs.is_nvfp4:
            self._quantizer = "quantize_nvfp4"
        elif inputs is not None and _has_one_scale_per_token(inputs):
            self._quantizer = "quantize_token"
            self._in_integers = (
                inputs.type == scheme.weights.type == "int" and scheme.weights.symmetric and self._aligned
            )
        runs = [size for size in (32, 16) if weight["groups"] == 1 or weight["group_size"] % size == 0]
        self._run = runs[0] if runs and weight["g_idx"] is None else None
        self._device = weight["weight"].device
        # A few tokens give too few blocks to occupy the device, so their columns are split.
        self._splits = max(1, min(cdiv(4 * _processors(self._device), cdiv(self._rows, _BLOCK_N)), 16, columns // 256))
        # Triton specializes on each tensor's presence, dtype and alignment. A string is hashed only once.
        stored = sorted((name, t.shape, t.dtype, t.data_ptr() % 16 == 0) for name, t in tensors.items())
        self._key = repr((scheme, inputs is None, columns, stored))
        self._launchers: dict[tuple[Any, ...], _Launcher] = {}

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        device = self._device
        if type(x) not in PLAIN_TYPES or is_traced() or x.dtype not in FLOAT_TYPES or not x.numel():
            return self._reference(x, bias)
        if x.device != device or x.shape[-1] != self._columns:
            raise RuntimeError(f"Expected [..., {self._columns}] on {device}, got {list(x.shape)} on {x.device}.")
        if bias is not None and (bias.device, bias.shape) != (device, (self._rows,)):
            raise RuntimeError(f"Expected a bias of [{self._rows}] on {device}, got {list(bias.shape)}.")
        if x.is_cuda and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(x, bias)
        return self.run(x, bias) if self._is_trusted(x, bias) else self._reference(x, bias)

    def _is_trusted(self, x: Tensor, bias: Tensor | None) -> bool:
        bias_type = None if bias is None else bias.dtype
        key = self._key, self._device, x.dtype, bias_type, self._block_m(x.numel() // self._columns)
        if (verdict := _verdicts.get(key)) is None:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                return False  # a check has to wait for the device
            problem = self._check(x, bias)
            verdict = _verdicts[key] = problem is None
            if problem:
                warn_of_reference(f"the Triton kernel for {self._scheme} {problem}")
        if not verdict:
            self.name = "reference"
        return verdict

    def _check(self, like: Tensor, bias: Tensor | None) -> str | None:
        shape = min(like.numel() // self._columns, MANY_TOKENS), self._columns
        x = torch.randn(shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu").to(like)
        try:
            with full_precision(self._device):
                expected = self._reference(x.float(), bias)
                error = (self.run(x, bias).float() - expected).norm() / expected.norm().clamp(min=1e-30)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Triton's errors share no base class
            return f"failed ({type(failure).__name__}: {str(failure)[:200]})"
        return None if error <= max(2e-3, 2 * torch.finfo(x.dtype).eps) else f"differs from it by {float(error):.1e}"

    def _block_m(self, tokens: int) -> int | None:
        """The tokens that one program takes. None means the dense product."""
        if tokens <= FEW_TOKENS and self._run:
            return 1
        return 16 if tokens < MANY_TOKENS else 64 if self._in_integers else None

    def _launcher(self, name: str, *dtypes: torch.dtype | None, block_m: int = 1) -> _Launcher:
        """One for each program, block of tokens and combination of dtypes."""
        if (launcher := self._launchers.get(key := (name, block_m, dtypes))) is None:
            launcher = self._launchers[key] = _Launcher(getattr(programs, name), **self._bound(name, block_m))
        return launcher

    def _bound(self, name: str, block_m: int) -> dict[str, Any]:
        tensors, inputs, columns, block_k = self._tensors, self._reference.inputs, self._columns, self._block_k
        if name == "quantize_token":
            assert inputs is not None
            grid = dict(zip(("BOTTOM", "TOP", "FIRST_POWER", "MAGIC"), rounding_constants(inputs), strict=True))
            stored = None if inputs.dynamic else tensors["input_scale"]
            return {"stored_scale": stored, "K": columns, "BLOCK_K": 2048, **grid}
        if name == "quantize_nvfp4":
            return {"global_scale": tensors["input_global_scale"], "K": columns, "BLOCK_K": 1024}
        if name == "dequantize":
            return {**self._weight, "BLOCK_N": _BLOCK_N, "BLOCK_K": 128}
        if name == "gemv":
            return {**self._weight, **_GEMV_TILE, "RUN": self._run}
        if self._in_integers and self._weight["groups"] == 1:
            block_k = 128
        span = cdiv(columns, (self._splits if block_m == 16 else 1) * block_k) * block_k
        tile = {"BLOCK_M": block_m, "BLOCK_N": _BLOCK_N, "BLOCK_K": block_k}
        return {**self._weight, **tile, "span": span, "ALIGNED": self._aligned}

    def _quantize_input(self, x: Tensor, tokens: int) -> tuple[Tensor, Tensor | None]:
        """The input as it is multiplied, and each token's float32 factor that the product still needs."""
        tensors, inputs = self._tensors, self._reference.inputs
        if self._scheme.has_channel_scale:
            x = (x * tensors[CHANNEL_SCALE]).to(x.dtype)
        if inputs is not None and self._quantizer is None:
            x = fake_quantize_activations(x, inputs, tensors).to(x.dtype)
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        if self._quantizer is None:
            return x, None
        quantized = torch.empty_like(x, dtype=torch.int8 if self._in_integers else x.dtype)
        token_scales = x.new_empty(tokens, dtype=torch.float32)
        parts = 1 if self._quantizer == "quantize_token" else -(-self._columns // 1024)
        self._launcher(self._quantizer, x.dtype)((tokens, parts, 1), x, quantized, token_scales)
        return quantized, token_scales

    def run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The unchecked product."""
        rows, tokens, shape = self._rows, x.numel() // self._columns, (*x.shape[:-1], self._rows)
        (quantized, token_scales), block_m = self._quantize_input(x, tokens), self._block_m(tokens)
        if block_m is None:
            if token_scales is not None:
                quantized.mul_(token_scales.view(*x.shape[:-1], 1))
            dense = x.new_empty(rows, self._columns)
            self._launcher("dequantize", x.dtype)((-(-self._columns // 128), -(-rows // _BLOCK_N), 1), dense)
            return torch.nn.functional.linear(quantized, dense, None if bias is None else bias.to(x.dtype)).to(x.dtype)
        bias, bias_type = (None, None) if bias is None else (bias.contiguous(), bias.dtype)
        name, height = ("gemv", _GEMV_TILE["BLOCK_N"]) if block_m == 1 else ("gemm", _BLOCK_N)
        splits = self._splits if block_m == 16 else 1
        out = x.new_empty(shape) if splits == 1 else x.new_empty((splits, *shape), dtype=torch.float32)
        grid = -(-tokens // block_m), -(-rows // height), splits
        self._launcher(name, x.dtype, bias_type, block_m=block_m)(grid, quantized, token_scales, bias, out, tokens)
        # Partial sums rather than atomic additions, which would make results vary from run to run.
        return out if splits == 1 else out.sum(0).to(x.dtype)
