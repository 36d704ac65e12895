"""NVIDIA ModelOpt's FP8 and NVFP4. The codes are in `weight`, and every scale multiplies.

NVFP4's `weight_scale_2` and `input_scale` are thus the reciprocals of the global scales of compressed-tensors.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.base import Declaration, Opener
from hf_quant_plugin.checkpoint.readers.kv_scales import FP8_CACHE, take_kv_scales
from hf_quant_plugin.checkpoint.readers.translating import Forms, Found, Translating
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.modeling.blocks import ancestors

_SCHEMES = {
    "FP8": PRESETS["FP8"],
    "FP8_PER_CHANNEL_PER_TOKEN": PRESETS["FP8_DYNAMIC"],
    "FP8_PB_WO": Scheme(weights=PRESETS["FP8_BLOCK"].weights),
    "MXFP8": PRESETS["MXFP8"],
    "NVFP4": PRESETS["NVFP4"],
    "W4A16_NVFP4": PRESETS["NVFP4A16"],
}
#: Ours for theirs, where they differ.
_RENAMED = {"weight_packed": "weight", "weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
#: The model types whose experts stay stacked, as `[E, K, N]`, and whether gate and up take turns there.
_INTERLEAVED = {"gpt_oss": True, "llama4": False, "llama4_text": False}


def recognises(declared: Declaration) -> bool:
    """Its config_groups only look like those of compressed-tensors, and older releases name no method."""
    if declared.method is None:
        return "quant_algo" in _settings(declared.raw)
    return declared.method.startswith("modelopt")


def _settings(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """hf_quant_config.json nests them."""
    return raw["quantization"] if isinstance(raw.get("quantization"), Mapping) else raw


def _scheme(settings: Any) -> Scheme:
    algorithm = str(settings.get("quant_algo") if isinstance(settings, Mapping) else settings).upper()
    if algorithm not in _SCHEMES:
        raise UnsupportedError(f"ModelOpt's quant_algo {algorithm!r:.80} is not supported; {', '.join(_SCHEMES)} are.")
    return _SCHEMES[algorithm]


def parse(declared: Declaration) -> Opener:
    settings = _settings(declared.raw)
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, Mapping) and (cache.get("type"), cache.get("num_bits")) == ("float", 8):
        cache = "FP8"
    if cache and str(cache).upper() not in ("FP8", "NONE"):
        raise UnsupportedError(f"ModelOpt's key-value cache in {cache!r:.80} is not supported; only FP8 is.")
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        schemes = {"": _scheme(settings)}
    elif isinstance(layers := settings.get("quantized_layers"), Mapping):
        schemes = {name: _scheme(entry) for name, entry in layers.items()}
    else:
        raise CheckpointError("quant_algo MIXED_PRECISION needs quantized_layers; correct config.json.")
    return partial(ModelOpt, schemes, str(cache).upper() == "FP8", declared.model_type)


class ModelOpt(Translating):
    """`schemes` are by the name of a layer or of a module that holds it. The whole model has the empty name."""

    marks = ("weight_scale", "weight_scale_2", "pre_quant_scale", "k_bias", "v_bias")

    def __init__(
        self,
        schemes: dict[str, Scheme],
        has_cache: bool,
        model_type: str,
        tensors: Mapping[str, Stored],
        is_own: Callable[[str], bool],
    ) -> None:
        self._schemes, self._has_cache, self._model_type = schemes, has_cache, model_type
        super().__init__("ModelOpt", tensors, is_own)

    def sort(self, is_own: Callable[[str], bool]) -> None:
        # What calibration has seen, from which the stored scales were worked out.
        self.dense = {key: stored for key, stored in self.dense.items() if not key.endswith("_quantizer._amax")}
        self.kv = take_kv_scales(self.dense, is_own)
        self.kv_cache_scheme = FP8_CACHE if self.kv else None
        if self._has_cache and not self.kv:
            message = "The config asks for an FP8 key-value cache, but no k_scale is stored, so it is not rounded."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        super().sort(is_own)
        if self.stacks and self._model_type not in _INTERLEAVED:
            raise UnsupportedError(f"{min(self.stacks)} stacks experts, which is not supported for {self._model_type}.")
        self.split_stacks(transposed=True, interleaved=_INTERLEAVED.get(self._model_type, False))
        for module, found in self.quantized.items():
            inputs = self.scheme_of(module, found).input_activations
            if inputs is None or inputs.dynamic is True:
                found.pop("input_scale", None)

    def scheme_of(self, module: str, found: Found) -> Scheme:
        for name in (*ancestors(module), ""):
            if name in self._schemes:
                return self._schemes[name]
        # The names may be those of another release of transformers.
        is_fp4 = "weight" in found and found["weight"].dtype == torch.uint8
        fitting = {scheme for scheme in self._schemes.values() if scheme.weights.is_fp4 == is_fp4}
        if len(fitting) != 1:
            raise checks.fault(self.name(module, min(found)), "is unexpected: quantized_layers lacks that layer")
        return fitting.pop()

    def shape(self, module: str) -> tuple[int, int]:
        rows, width = self.header(module, "weight")
        return rows, width * (2 if self.quantized[module]["weight"].dtype == torch.uint8 else 1)

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        forms = {_RENAMED.get(leaf, leaf): ours for leaf, ours in checks.layer_forms(scheme, rows, columns).items()}
        tiles, dtype = forms["weight_scale"][0]
        if scheme.weights.strategy == "channel":
            forms["weight_scale"].append(((rows,), dtype))
        elif scheme.weights.strategy == "block":
            forms["weight_scale"].append(((tiles[0], 1, tiles[1], 1), dtype))
        return {"weight": forms.pop("weight"), **forms}

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        tensors = {}
        for leaf, (shape, _) in tensor_specs(scheme, rows, columns, torch.float32).items():
            theirs, is_global = _RENAMED.get(leaf, leaf), leaf.endswith("global_scale")
            if leaf == "weight_packed":
                tensors[leaf] = found[theirs].read()
                continue
            tensor = self.checked(module, theirs, found[theirs], positive=is_global or leaf == "input_scale")
            tensors[leaf] = (1 / tensor.float() if is_global else tensor).reshape(shape)
        return scheme, tensors
