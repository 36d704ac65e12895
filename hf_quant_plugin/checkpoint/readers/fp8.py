"""The reader of FP8 as transformers, DeepSeek and vLLM store it: a float8_e4m3fn `weight` `[N, K]` times its scales.

A scale covers a block of `weight_block_size`, a channel or the tensor. Exponents for blocks of `[1, 32]` are MXFP8.
An int8 `weight` `[N, K / 2]` with exponents for scales is MXFP4, as in the experts of DeepSeek-V4.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.kv_scales import FP8_CACHE, take_kv_scales
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener
from hf_quant_plugin.checkpoint.readers.translating import EXPONENT_DTYPES, Forms, Found, Translating
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import validate
from hf_quant_plugin.formats.grids import FP8
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import tile_counts

#: The setting that leaves a checkpoint's activations unrounded.
WEIGHT_ONLY = {"activation_scheme": "none"}
#: The spellings of each scale. `scale_inv` follows the name of a stack.
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
#: The model types that are published with stacked experts, whose first outputs are the gate's.
_STACKED_BY_HALVES = ("llama4", "llama4_text", "mistral3", "mistral4", "qwen3_vl_moe")
_PER_TENSOR = PRESETS["FP8"].weights
_PER_CHANNEL = PRESETS["FP8_DYNAMIC"].weights
_MX_BLOCK = (1, 32)
_PER_TOKEN = _PER_TENSOR.replace(strategy="token", dynamic=True)


class _Fp8Settings(BaseModel):
    """The keys of an FP8 config that say how its tensors are to be read."""

    #: How activations are scaled. If the config does not say, they are static where the layers have input scales.
    activation_scheme: Literal["dynamic", "static", "none"] | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    expert_dtype: str | None = None
    #: The quantized embeddings, which may have a single scale whatever the other layers have.
    modules_to_convert: list[str] | None = None


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config names the method `fp8` or `mxfp8`."""
    return declared.method in ("fp8", "mxfp8")


def parse(declared: Declaration) -> Opener:
    """The function that opens an FP8 checkpoint."""
    if "weight_scale_semantics" in declared.raw:
        raise UnsupportedError("GPTQModel's FP8 (weight_scale_semantics) is not supported; load it with GPTQModel.")
    settings = dict(declared.raw)
    settings["activation_scheme"] = str(settings.get("activation_scheme") or "").lower() or None
    if declared.method == "mxfp8" and not settings.get("weight_block_size"):
        settings["weight_block_size"] = _MX_BLOCK
    return partial(Fp8, validate(_Fp8Settings, settings, "quantization_config"), declared.model_type)


class Fp8(Translating):
    """The reader of FP8 checkpoints, which tells each layer's scheme from the shape and dtype of its scales."""

    marks = ("weight_scale_inv", "weight_scale", "scale_inv")

    def __init__(
        self, options: _Fp8Settings, model_type: str, tensors: Mapping[str, Stored], is_own: Callable[[str], bool]
    ) -> None:
        self._options = options
        self._model_type = model_type
        super().__init__("FP8", tensors, is_own)

    def sort_tensors(self, is_own: Callable[[str], bool]) -> None:
        """Sort the tensors, set the cache's scales aside, split stacks of experts, and settle how inputs are scaled."""
        self.kv = take_kv_scales(self.dense, is_own)
        self.kv_cache_scheme = FP8_CACHE if self.kv else None
        super().sort_tensors(is_own)
        if self._model_type in _STACKED_BY_HALVES:
            self._split_stacks_at_a_blocks_edge()
        self._all_leaves = {leaf for found in self.quantized.values() for leaf in found}
        self._activations = self._settle_activations()

    def _settle_activations(self) -> str:
        """The `activation_scheme` that applies. Input scales for which it has no use are removed."""
        declared = self._options.activation_scheme
        scaled = [module for module, found in self.quantized.items() if self._scale_leaf(_INPUT_SCALES, found) in found]
        if declared == "static" or (declared is None and scaled):
            return "static"
        if scaled and declared == "dynamic":
            warnings.warn(
                f"The config says that activations are scaled dynamically, so the stored input scales of {scaled[0]} "
                "and its like are left out. To use them, set activation_scheme to 'static' in config.json.",
                FallbackWarning,
                stacklevel=2,
            )
        for module in scaled:
            del self.quantized[module][self._scale_leaf(_INPUT_SCALES, self.quantized[module])]
        return declared or "dynamic"

    def _split_stacks_at_a_blocks_edge(self) -> None:
        """Split the stacks of experts into layers, if gate and up meet at the edge of a block of scales.

        A stack that is left whole is dequantized on loading.
        """
        gate_up = next((stack for stack in self.stacks if stack.endswith("gate_up_proj")), "")
        if (down := gate_up.replace("gate_up_proj", "down_proj")) not in self.stacks:
            return
        _, first, second = self.stored_shape(gate_up, "weight", 3)
        # Stacks are stored either way round. Transposed, `[hidden, 2 * width]` goes with `[width, hidden]`.
        transposed = self.stored_shape(down, "weight", 3)[1:] == (second // 2, first)
        height, width = self._options.weight_block_size or (1, 1)
        outputs = second if transposed else first
        if (height == width or not transposed) and outputs % (2 * height) == 0:
            self.split_stacks(transposed, interleaved=False)

    def _scale_leaf(self, spellings: tuple[str, ...], found: Found) -> str:
        """The one of several spellings under which a layer stores a scale.

        If the layer lacks the scale, the result is the spelling that the other layers use, for the error to name.
        """
        return next((leaf for names in (found, self._all_leaves) for leaf in spellings if leaf in names), spellings[0])

    def scheme_of(self, module: str, found: Found) -> Scheme:
        """A layer's scheme: FP8 per tensor, channel or block, MXFP8, or MXFP4, with the config's scaling of inputs."""
        options = self._options
        block = options.weight_block_size
        codes = found.get("weight")
        scale = found.get(self._scale_leaf(_WEIGHT_SCALES, found))
        has_exponents = scale is not None and scale.dtype in EXPONENT_DTYPES
        # DeepSeek-V4 has its `expert_dtype` beside the quantization_config, so the tensors must suffice.
        if codes is not None and codes.dtype == torch.int8 and (has_exponents or options.expert_dtype == "fp4"):
            return PRESETS["MXFP4XFP8"]
        if block == _MX_BLOCK and has_exponents and self._activations != "static":
            return PRESETS["MXFP8A16" if self._activations == "none" else "MXFP8"]
        shape = () if scale is None else scale.shape
        if self.stacks.get(module) == module:
            shape = shape[1:]
        if prod(shape) == 1 and (block is None or (options.modules_to_convert and len(shape) < 2)):
            weights = _PER_TENSOR
        elif block is None and codes is not None and shape in (codes.shape[-2:-1], (*codes.shape[-2:-1], 1)):
            weights = _PER_CHANNEL
        else:
            weights = QuantArgs(num_bits=8, type="float", strategy="block", block_structure=block or (128, 128))
        if self._activations == "none":
            return Scheme(weights=weights)
        if self._activations == "static":
            inputs = _PER_TENSOR
        elif weights.block_structure:
            inputs = QuantArgs(num_bits=8, type="float", group_size=weights.block_structure[1], dynamic=True)
        else:
            inputs = _PER_TOKEN
        return Scheme(weights=weights, input_activations=inputs)

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`, from its `weight`. An int8 weight holds two MXFP4 codes in each byte."""
        rows, width = self.stored_shape(module, "weight")
        return rows, width * (2 if self.quantized[module]["weight"].dtype == torch.int8 else 1)

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes that the writers of FP8 give a layer's codes and scales."""
        args = scheme.weights
        single = [(), (1,), (1, 1)]
        shapes = {"tensor": single, "channel": [(rows, 1), (rows,)]}.get(
            args.strategy, [tile_counts(args, rows, columns)]
        )
        dtypes = EXPONENT_DTYPES if args.grid.has_exponent_scales else (checks.ANY_FLOAT, *EXPONENT_DTYPES)
        forms: Forms = {
            "weight": [((rows, columns // 2), torch.int8) if args.num_bits == 4 else ((rows, columns), FP8)],
            self._scale_leaf(_WEIGHT_SCALES, found): [(shape, dtype) for shape in shapes for dtype in dtypes],
        }
        if scheme.input_activations == _PER_TENSOR:
            forms[self._scale_leaf(_INPUT_SCALES, found)] = [(shape, checks.ANY_FLOAT) for shape in single]
        return forms

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout. Exponents become float scales unless the grid is an MX format."""
        args = scheme.weights
        leaf = self._scale_leaf(_WEIGHT_SCALES, found)
        scale = self.read_checked(module, leaf, found[leaf])
        if args.num_bits == 4:
            return scheme, {"weight_packed": found["weight"].read().view(torch.uint8), "weight_scale": scale}
        if scale.dtype == torch.uint8 and not args.grid.has_exponent_scales:
            scale = torch.exp2(scale.float() - 127)
        scale = scale.reshape((1,) if args.strategy == "tensor" else tile_counts(args, rows, columns))
        tensors = {"weight": self.read_checked(module, "weight", found["weight"]), "weight_scale": scale}
        if scheme.input_activations == _PER_TENSOR:
            leaf = self._scale_leaf(_INPUT_SCALES, found)
            tensors["input_scale"] = self.read_checked(module, leaf, found[leaf], positive=True).reshape(1)
        return scheme, tensors
