"""The ways to multiply by a packed weight on a GPU: which suit how many tokens, their tiles, and their launches."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE
from hf_quant_plugin.kernels.gpu import gemm, gemv, launch, quantize
from hf_quant_plugin.kernels.gpu.tiling import CHUNK, FLOATS, describe

#: The most tokens for which the GEMV is preferred. Its work grows with each token, while the GEMM takes up to 16
#: tokens for about the instructions of two.
GEMV_TOKENS = 2
#: The most tokens for which the GEMV stands in for a GEMM that fails its check.
MAX_GEMV_TOKENS = 8
#: The most tokens for which the GEMM is preferred. For more, dequantizing the weight once for torch's product costs
#: less than doing so for each block of tokens.
GEMM_TOKENS = 256
_BLOCK_K = 128
#: The bits of float32's 1.0.
_ONE = 0x3F800000


class Method(NamedTuple):
    """One compiled way to multiply: "gemv", "gemm", "dequantize", "int_mm" or "scaled_mm"."""

    name: str
    #: The tokens that one program of the GEMM takes.
    block_m: int = 0

    @property
    def block_n(self) -> int:
        """The weight rows that one program of the GEMM takes."""
        return max(self.block_m, 64)

    @property
    def trial_tokens(self) -> int:
        """The tokens in the method's first-use check. For the GEMM, they are one whole block and part of another."""
        return self.block_m + 3 if self.name in ("gemv", "gemm") else 32


GEMV, DEQUANTIZE, INT_MM, SCALED_MM = map(Method, ("gemv", "dequantize", "int_mm", "scaled_mm"))


def _cdiv(count: int, size: int) -> int:
    return -(-count // size)


def _quantizer(inputs: QuantArgs | None) -> tuple[Any, dict[str, Any]] | None:
    """The Triton program that quantizes such inputs and its constants, or None if there is no such program."""
    if inputs is None or not inputs.symmetric:
        return None
    grid = dict(zip(("BOTTOM", "TOP", "FIRST_POWER", "MAGIC"), inputs.grid.rounding_constants, strict=True))
    if inputs.strategy == ("token" if inputs.dynamic else "tensor"):
        return quantize.quantize_token, {**grid, "BLOCK_K": 2048, "DYNAMIC": bool(inputs.dynamic)}
    if inputs.group_size not in (16, 32, 64, 128):
        return None
    scales = "float"
    if inputs.grid.has_global_scale:
        scales = "e4m3"
    elif inputs.grid.has_exponent_scales:
        scales = "e8m0"
    return quantize.quantize_groups, {**grid, "BLOCK_K": 1024, "GROUP": inputs.group_size, "SCALES": scales}


class TritonProduct:
    """The launches that compute `x @ weight.T + bias` for one layer, by any `Method` and with no first-use check.

    A layer that the programs cannot read raises ValueError. With a `table` of addresses (see `experts.py`), the product
    is that of the chosen experts, whose layers are all laid out like this one.
    """

    def __init__(
        self,
        scheme: Scheme,
        tensors: Mapping[str, Tensor],
        columns: int,
        inputs: QuantArgs | None,
        table: Tensor | None = None,
        bias_stride: int = 1,
    ) -> None:
        self.scheme = scheme
        self.tensors = tensors
        self.inputs = inputs
        self._table = table
        self._bias_stride = bias_stride
        self.device = tensors["weight_scale"].device
        self._hardware = launch.hardware(self.device)
        self.layout = describe(scheme, tensors, columns, has_fp8=self._hardware.architecture >= 89)
        self.format = format = self.layout.format
        self.shape = format.N, format.K
        self.quantizer = _quantizer(inputs)
        if inputs is not None and inputs.dynamic is not True and self.layout.tensors["input_scale"].dtype not in FLOATS:
            raise ValueError("it has no input scale")
        # Where both sides have one scale for each row, the codes themselves can be multiplied.
        by_rows = self.quantizer is not None and self.quantizer[0] is quantize.quantize_token
        by_rows = by_rows and format.groups == 1 and format.zeros == "none"
        input_type = None if inputs is None else inputs.type
        # An int32 holds the sum of fewer than 2**17 products of bytes.
        self._in_int8 = by_rows and (format.codes, input_type) == ("signed", "int") and columns < 2**17
        self._in_fp8 = by_rows and (format.codes, format.scales, input_type) == ("e4m3_native", "float", "float")
        self._in_fp8 = self._in_fp8 and self._hardware.architecture >= 90 and format.height in (1, format.N)
        self._fits_torch = format.N % 16 == columns % 16 == self.layout.tensors["weight"].data_ptr() % 16 == 0
        # Triton specializes on each tensor's presence, dtype and alignment. A string is hashed only once.
        stored = [(t.dtype, t.data_ptr() % 16 == 0) for t in self.layout.tensors.values()]
        experts = None if table is None else len(table)
        #: Products with equal keys run the same compiled programs.
        self.key = repr((scheme, inputs, format, stored, self.device, experts, bias_stride))
        self._launchers: dict[tuple[Any, ...], launch.Launcher] = {}

    def gemm_for(self, tokens: int, dtype: torch.dtype) -> Method:
        """The GEMM method whose tile suits this many tokens of `dtype`.

        Float32 runs without the matrix units, and has no registers for tiles above 16 tokens. Only Hopper has the
        registers for 128.
        """
        if tokens <= 16 or dtype == torch.float32:
            return Method("gemm", 16)
        return Method("gemm", 128 if tokens > 64 and self._hardware.architecture == 90 else 64)

    def methods(self, tokens: int, dtype: torch.dtype) -> list[Method]:
        """The methods that can multiply this many tokens of `dtype`, best first."""
        if not self._hardware.suits_gemm:
            if tokens <= MAX_GEMV_TOKENS:
                return [GEMV, DEQUANTIZE]
            # torch's int8 product takes no fewer tokens.
            return [INT_MM, DEQUANTIZE] if self._in_int8 and self._fits_torch and tokens > 16 else [DEQUANTIZE]
        tiled = self.gemm_for(tokens, dtype)
        if tokens <= GEMV_TOKENS:
            return [GEMV, tiled, DEQUANTIZE]
        if tokens <= MAX_GEMV_TOKENS:
            return [tiled, GEMV, DEQUANTIZE]
        if tokens <= (16 if dtype == torch.float32 else GEMM_TOKENS):
            return [tiled, DEQUANTIZE]
        if self._in_int8 and self._fits_torch:
            return [INT_MM, tiled]
        if self._in_fp8 and self._fits_torch and dtype == torch.bfloat16:
            return [SCALED_MM, DEQUANTIZE]
        return [DEQUANTIZE, tiled]

    def methods_for_experts(self, outputs: int, experts: int, dtype: torch.dtype) -> list[Method]:
        """The methods for this many pairs of token and expert, best first.

        The GEMV comes first while each expert gets about one token, since sorting the tokens would then save few reads.
        """
        if not self._hardware.suits_gemm:
            return [GEMV]
        tiled = self.gemm_for(outputs // experts, dtype)
        return [GEMV, tiled] if outputs <= experts else [tiled, GEMV]

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded."""
        return launch.is_capturing(self.device)

    def only_launches(self, method: Method, x: Tensor, bias: Tensor | None) -> bool:
        """Whether `run` does nothing for this call but launch programs, so that a `Repeat` can stand for it."""
        needs_torch = self.scheme.has_channel_scale or (self.inputs is not None and self.quantizer is None)
        is_plain = x.is_contiguous() and x.data_ptr() % 16 == 0
        is_plain &= bias is None or bias.contiguous() is bias
        return method.name in ("gemv", "gemm") and is_plain and not needs_torch

    def run(
        self,
        method: Method,
        x: Tensor,
        bias: Tensor | None,
        chosen: Tensor | None = None,
        launches: list[launch.Launch] | None = None,
    ) -> Tensor:
        """Multiply an input `[M, K]` by the given method, and return `[M, N]`.

        With a table of experts, `chosen` is int64 `[M * share]`, and each of its entries gets a row of the output.
        The launches are added to `launches`, if that is given.
        """

        def start(launcher: launch.Launcher, grid: launch.Grid, *arguments: Any) -> None:
            launcher(grid, *arguments)
            if launches is not None:
                launches.append(launch.Launch(launcher, grid, arguments))

        tokens = len(x if chosen is None else chosen)
        in_int8 = self._in_int8 and method.name in ("gemm", "int_mm")
        codes_type = x.dtype
        if in_int8:
            codes_type = torch.int8
        elif method == SCALED_MM:
            codes_type = FP8
        codes, token_scale = self._quantize(x, chosen, codes_type, start)
        if method == DEQUANTIZE:
            return self._dequantize(codes, token_scale, bias)
        if method == SCALED_MM:
            return self._scaled_mm(codes, token_scale, bias)
        if bias is not None and chosen is None:
            bias = bias.contiguous()
        out = x.new_empty(tokens, self.format.N)
        types = x.dtype, None if bias is None else bias.dtype
        if method == GEMV:
            launcher = self._launcher(gemv.gemv, method, types)
            grid = tokens * _cdiv(self.format.N, launcher.bound["ROWS"]), 1, 1
            start(launcher, grid, codes, token_scale, bias, out, chosen, tokens, tokens // len(codes))
            return out
        if method == INT_MM:
            parts = torch._int_mm(codes, self.tensors["weight"].T)
        else:
            splits = self._splits(method)
            parts = out if splits == 1 else x.new_empty((splits, *out.shape), dtype=torch.float32)
            blocks = _cdiv(tokens, method.block_m)
            order = bounds = None
            if chosen is not None:
                order, bounds = self._sort(chosen)
                blocks = min(tokens, blocks + len(bounds) - 1)
                out.zero_()
            grid = blocks, _cdiv(self.format.N, method.block_n), splits
            launcher = self._launcher(gemm.gemm, method, types)
            start(launcher, grid, codes, token_scale, bias, parts, order, bounds, tokens, tokens // len(codes))
        if parts is not out:
            launcher = self._launcher(gemm.gather, method, types)
            grid = tokens, _cdiv(self.format.N, launcher.bound["BLOCK_N"]), 1
            start(launcher, grid, parts, token_scale, bias, out, tokens)
        return out

    def _sort(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The indices of the outputs sorted by expert, and the position at which each expert's outputs begin.

        Nothing is read back to the host, so a CUDA graph can hold this.
        """
        assert self._table is not None
        experts, order = chosen.sort()
        indices = torch.arange(len(self._table) + 1, device=self.device)
        return order, torch.searchsorted(experts, indices, out_int32=True)

    def _quantize(
        self, x: Tensor, chosen: Tensor | None, dtype: torch.dtype, start: Callable[..., None]
    ) -> tuple[Tensor, Tensor | None]:
        """The input as it is multiplied, and each token's float32 scale if the product still has to apply one."""
        if self.scheme.has_channel_scale:
            x = (x * self.tensors[CHANNEL_SCALE]).to(x.dtype)
        if self.inputs is not None and self.quantizer is None:
            x = fake_quantize_activations(x, self.inputs, self.tensors).to(x.dtype)
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        if self.quantizer is None:
            return x, None
        program, constants = self.quantizer
        tokens = len(x if chosen is None else chosen)
        codes = x.new_empty((tokens, self.format.K), dtype=dtype)
        token_scale = None
        if constants.get("SCALES", "e4m3") == "e4m3":
            token_scale = x.new_empty(tokens, dtype=torch.float32)
        grid = tokens, _cdiv(self.format.K, constants["BLOCK_K"]) if "GROUP" in constants else 1, 1
        start(self._launcher(program, None, (x.dtype, dtype)), grid, x, codes, token_scale, chosen, tokens // len(x))
        return codes, token_scale

    def _dequantize(self, x: Tensor, token_scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """Expand the weight into a dense copy, and multiply by that with torch."""
        if token_scale is not None:
            x.mul_(token_scale[:, None])
        bias = None if bias is None else bias.to(x.dtype)
        return torch.nn.functional.linear(x, self.expand(x.dtype), bias).to(x.dtype)

    def expand(self, dtype: torch.dtype) -> Tensor:
        """The dense `[N, K]` weight in `dtype`, without any scales of the input channels."""
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        launcher = self._launcher(gemm.dequantize, None, (dtype,))
        launcher((_cdiv(self.format.N * _cdiv(self.format.K, CHUNK), launcher.bound["CHUNKS"]), 1, 1), dense)
        return dense

    def _scaled_mm(self, codes: Tensor, token_scale: Tensor | None, bias: Tensor | None) -> Tensor:
        assert token_scale is not None
        scales = self.tensors["weight_scale"].float().reshape(1, -1).expand(1, self.format.N).contiguous()
        bias = None if bias is None else bias.to(torch.bfloat16).contiguous()
        weight = self.tensors["weight"].T
        return torch._scaled_mm(codes, weight, token_scale[:, None], scales, bias, out_dtype=torch.bfloat16)

    def _splits(self, method: Method) -> int:
        """The number of GEMM programs that share the columns of one tile.

        Few tokens give too few tiles to occupy the device, so their columns are split.
        """
        if method.name != "gemm" or self._table is not None:
            return 1
        programs = {16: 4, 64: 2, 128: 1}[method.block_m] * self._hardware.processors
        wanted = min(programs // _cdiv(self.format.N, method.block_n), self.format.K // (2 * _BLOCK_K), 16)
        return 1 << (max(wanted, 1).bit_length() - 1)

    def _launcher(self, program: Any, method: Method | None, types: tuple[Any, ...]) -> launch.Launcher:
        """The launcher of a program for a method and a combination of dtypes. It is made at first use and kept."""
        if (launcher := self._launchers.get(key := (id(program), method, types))) is None:
            experts = 0 if self._table is None else len(self._table)
            bound = {**self.layout.tensors, "table": self._table, "EXPERTS": experts, "F": self.format, "one": _ONE}
            bound["BIAS_STRIDE"] = self._bias_stride
            tile, options = self._tile(program, method, types[0], experts)
            launcher = self._launchers[key] = launch.Launcher(program, bound | tile, **options)
        return launcher

    def _tile(
        self, program: Any, method: Any, dtype: torch.dtype, experts: int
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """A program's compile-time constants and Triton's options for it.

        Both follow from the layer's shape, so nothing is tuned at run time.
        """
        rows, columns = self.format.N, self.format.K
        if program is gemv.gemv:
            # A scale for every few columns takes the registers that more rows would need.
            height = min(8 if self.format.run >= 16 else 2, 1 << (rows.bit_length() - 1))
            # There are as many warps as keep the device busy, if the columns give each of them work.
            wanted = _cdiv(16 * self._hardware.processors * height, rows * (4 if experts else 1))
            lanes = self._hardware.lanes
            warps = 1 << (max(min(wanted, columns // (lanes * CHUNK), 4), 1).bit_length() - 1)
            tile = {"ROWS": height, "THREADS": lanes * warps, "X_VECTOR": math.gcd(16 // dtype.itemsize, columns)}
            return tile | {"steps": _cdiv(columns, lanes * warps * CHUNK)}, {"num_warps": warps, "num_stages": 1}
        if program is gemm.gemm:
            splits = self._splits(method)
            tile = {
                "BLOCK_M": method.block_m,
                "BLOCK_N": method.block_n,
                "SPLITS": splits,
                "PADDED": 1 << experts.bit_length(),
            }
            options = {"num_warps": method.block_n // 16, "num_stages": 3 if method.block_m == 16 else 2}
            return tile | {"steps": _cdiv(columns, splits * _BLOCK_K)}, options
        if program is gemm.gather:
            return {"SPLITS": self._splits(method), "BLOCK_N": 1024}, {}
        if program is gemm.dequantize:
            return {"CHUNKS": 128}, {}
        assert self.quantizer is not None
        return {**self.quantizer[1], "K": columns}, {}
