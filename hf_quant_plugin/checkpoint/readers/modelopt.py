"""The reader of NVIDIA ModelOpt's floats and integers. The codes are in `weight`, and every scale multiplies.

NVFP4's `weight_scale_2` and `input_scale` are thus the reciprocals of the global scales of compressed-tensors.
Integers are signed: int8 `[N, K]`, or at 4 bits uint8 `[N / 2, K]` with the even output in the low nibble.
`pre_quant_scale` `[K]` multiplies a layer's input.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.kv_scales import FP8_CACHE, take_kv_scales
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener, StoredLayer
from hf_quant_plugin.checkpoint.readers.translating import Forms, Found, Translating
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import validate
from hf_quant_plugin.formats.grids import FP8, NVFP4
from hf_quant_plugin.formats.packing import pack_fields
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import PACKED_INT, SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, is_packed_int, tensor_specs
from hf_quant_plugin.modeling.blocks import ancestors

_STATIC_FP8 = PRESETS["FP8"].input_activations
_INT8 = PRESETS["W8A8"].weights
#: The scheme for each of ModelOpt's values of `quant_algo`.
_SCHEMES = {
    "FP8": PRESETS["FP8"],
    "FP8_PER_CHANNEL_PER_TOKEN": PRESETS["FP8_DYNAMIC"],
    "FP8_PB_WO": Scheme(weights=PRESETS["FP8_BLOCK"].weights),
    "MXFP8": PRESETS["MXFP8"],
    "NVFP4": PRESETS["NVFP4"],
    "W4A16_NVFP4": PRESETS["NVFP4A16"],
    "W4A8_NVFP4_FP8": Scheme(weights=PRESETS["NVFP4"].weights, input_activations=_STATIC_FP8),
    "MXFP4": PRESETS["MXFP4"],
    "W4A16_MXFP4": PRESETS["MXFP4A16"],
    "W4A8_MXFP4_FP8": Scheme(weights=PRESETS["MXFP4"].weights, input_activations=_STATIC_FP8),
    "W8A16": Scheme(weights=_INT8),
    "W8A8_SQ_PER_CHANNEL": Scheme(weights=_INT8, input_activations=QuantArgs(num_bits=8)),
    "W4A16_AWQ": PRESETS["W4A16"],
    "W4A8_AWQ": Scheme(weights=PRESETS["W4A16"].weights, input_activations=_STATIC_FP8, format=PACKED_INT),
}
#: The algorithms whose stacks of experts can be read. ModelOpt packs the others along another axis.
_STACKABLE = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4", "W4A16_NVFP4")
#: ModelOpt's name for each of our tensors, where it differs.
_RENAMED = {
    "weight_packed": "weight",
    "weight_global_scale": "weight_scale_2",
    "input_global_scale": "input_scale",
    CHANNEL_SCALE: "pre_quant_scale",
}
#: The model types whose experts stay stacked, as `[E, K, N]`, and whether gate and up take turns there.
_INTERLEAVED = {"gpt_oss": True, "llama4": False, "llama4_text": False}
_NVFP4_GROUP = 16


class _Algorithm(NamedTuple):
    """What a `quant_algo` and its `group_size` say about a layer."""

    name: str
    scheme: Scheme
    #: How many of NVFP4's groups of 16 share one stored scale.
    groups_per_scale: int = 1

    @property
    def codes_dtype(self) -> torch.dtype:
        """The dtype in which ModelOpt stores the codes of this algorithm."""
        weights = self.scheme.weights
        if weights.num_bits == 4:
            return torch.uint8
        return torch.int8 if weights.type == "int" else FP8

    def without_input_scale(self) -> "_Algorithm":
        """This algorithm for weights only, if it needs a stored input scale, and otherwise unchanged."""
        return self._replace(scheme=Scheme(weights=self.scheme.weights)) if self.scheme.has_static_inputs else self


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is ModelOpt's.

    Older releases name no method, and their `config_groups` only look like those of compressed-tensors.
    """
    if declared.method is None:
        return "quant_algo" in _settings(declared.raw)
    return declared.method.startswith("modelopt")


def _settings(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings within a config. hf_quant_config.json nests them under `quantization`."""
    return raw["quantization"] if isinstance(raw.get("quantization"), Mapping) else raw


def _config_groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = settings.get("config_groups")
    return [group for group in groups.values() if isinstance(group, Mapping)] if isinstance(groups, Mapping) else []


def _group_size(settings: Mapping[str, Any]) -> Any:
    """The unchecked group size in the settings, or None. Older releases give it only within `config_groups`."""
    grids = [settings, *(group.get("weights") for group in _config_groups(settings))]
    return next((grid["group_size"] for grid in grids if isinstance(grid, Mapping) and grid.get("group_size")), None)


def _algorithm(entry: Any) -> _Algorithm:
    """The algorithm that a config names, or that one value of its `quantized_layers` does."""
    settings = entry if isinstance(entry, Mapping) else {"quant_algo": entry}
    name = str(settings.get("quant_algo")).upper()
    size = _group_size(settings)
    if name not in _SCHEMES:
        raise UnsupportedError(f"ModelOpt's quant_algo {name!r:.80} is not supported; {', '.join(_SCHEMES)} are.")
    if settings.get("has_zero_point"):
        raise UnsupportedError(f"ModelOpt's {name} with has_zero_point is not supported; only symmetric grids are.")
    scheme = _SCHEMES[name]
    weights = scheme.weights
    if size is None or not (weights.group_size or weights.block_structure):
        return _Algorithm(name, scheme)
    if weights.grid is NVFP4 and isinstance(size, int) and size > 0 and size % _NVFP4_GROUP == 0:
        return _Algorithm(name, scheme, size // _NVFP4_GROUP)
    change = {"block_structure": (size, size)} if weights.block_structure else {"group_size": size}
    weights = validate(QuantArgs, weights.model_dump() | change, "quantization_config")
    return _Algorithm(name, scheme.model_copy(update={"weights": weights}))


def _declares_weights_only(settings: Mapping[str, Any]) -> bool:
    """Whether the config says that no input scales are stored, although its `quant_algo` may have them."""
    if "with_input_scale" in settings:
        return settings["with_input_scale"] is False
    groups = _config_groups(settings)
    return bool(groups) and not any(group.get("input_activations") for group in groups)


def parse(declared: Declaration) -> Opener:
    """The function that opens a ModelOpt checkpoint. Unknown algorithms and caches other than FP8 are refused."""
    settings = _settings(declared.raw)
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(cache, Mapping) and (cache.get("type"), cache.get("num_bits")) == ("float", 8):
        cache = "FP8"
    if cache and str(cache).upper() not in ("FP8", "NONE"):
        raise UnsupportedError(f"ModelOpt's key-value cache in {cache!r:.80} is not supported; only FP8 is.")
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        algorithm = _algorithm(settings)
        algorithms = {"": algorithm.without_input_scale() if _declares_weights_only(settings) else algorithm}
    elif isinstance(layers := settings.get("quantized_layers"), Mapping):
        algorithms = {name: _algorithm(entry) for name, entry in layers.items()}
    else:
        raise CheckpointError("quant_algo MIXED_PRECISION needs quantized_layers; correct config.json.")
    return partial(ModelOpt, algorithms, str(cache).upper() == "FP8", declared.model_type)


class ModelOpt(Translating):
    """The reader of ModelOpt's checkpoints.

    `algorithms` are keyed by the name of a layer or of a module that holds it. The whole model has the empty name.
    """

    marks = ("weight_scale", "weight_scale_2", "pre_quant_scale", "k_bias", "v_bias")

    def __init__(
        self,
        algorithms: dict[str, _Algorithm],
        has_cache: bool,
        model_type: str,
        tensors: Mapping[str, Stored],
        is_own: Callable[[str], bool],
    ) -> None:
        self._declared = algorithms
        self._has_cache = has_cache
        self._model_type = model_type
        #: The algorithm of each quantized layer, corrected by the tensors that the layer has.
        self._algorithms: dict[str, _Algorithm] = {}
        super().__init__("ModelOpt", tensors, is_own)

    def sort_tensors(self, is_own: Callable[[str], bool]) -> None:
        """Sort the tensors, split stacks of experts, settle each layer's algorithm, and drop scales of no use."""
        # An `_amax` is a range that calibration saw. The stored scales were worked out from it, so it is not needed.
        self.dense = {key: stored for key, stored in self.dense.items() if not key.endswith("_quantizer._amax")}
        self.kv = take_kv_scales(self.dense, is_own)
        self.kv_cache_scheme = FP8_CACHE if self.kv else None
        if self._has_cache and not self.kv:
            message = "The config asks for an FP8 key-value cache, but no k_scale is stored, so it is not rounded."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        super().sort_tensors(is_own)
        for stack in self.stacks:
            name = self._declared_for(stack).name
            if self._model_type not in _INTERLEAVED or name not in _STACKABLE:
                raise UnsupportedError(f"{stack} stacks experts, which is not read for {self._model_type} in {name}.")
        self.split_stacks(transposed=True, interleaved=_INTERLEAVED.get(self._model_type, False))
        self._algorithms = {module: self._declared_for(module) for module in self.quantized}
        self._find_weights_only()
        self._find_channel_scales()
        for module, found in self.quantized.items():
            if not self._algorithms[module].scheme.has_static_inputs:
                found.pop("input_scale", None)
            if self._algorithms[module].name == "W4A8_AWQ":
                # TensorRT-LLM's kernel rounds the decoded weights to FP8 with it. The codes do not depend on it.
                found.pop("weight_scale_2", None)

    def _declared_for(self, module: str) -> _Algorithm:
        """The algorithm that the config gives a layer: by its name, or else by the dtype of its codes."""
        for name in (*ancestors(module), ""):
            if name in self._declared:
                return self._declared[name]
        # The names may be those of another release of transformers.
        found = self.quantized[module]
        dtype = found["weight"].dtype if "weight" in found else None
        fitting = {algorithm for algorithm in self._declared.values() if algorithm.codes_dtype == dtype}
        if len(fitting) != 1:
            raise checks.fault(self.stored_name(module, min(found)), "is unexpected: quantized_layers lacks that layer")
        return fitting.pop()

    def _find_weights_only(self) -> None:
        """Treat an algorithm as quantizing only weights if none of its layers has an input scale.

        ModelOpt has named such checkpoints `NVFP4` and `FP8` too. Where only some layers lack one, they are damaged.
        """
        scaled = {self._algorithms[module] for module, found in self.quantized.items() if "input_scale" in found}
        unscaled = {algorithm for algorithm in self._algorithms.values() if algorithm.scheme.has_static_inputs} - scaled
        for name in sorted({algorithm.name for algorithm in unscaled}):
            message = f"No layer in ModelOpt's {name} has an input_scale, so their activations are not rounded."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        for module, algorithm in self._algorithms.items():
            if algorithm in unscaled:
                self._algorithms[module] = algorithm.without_input_scale()

    def _find_channel_scales(self) -> None:
        """Give the integer layers with a `pre_quant_scale` the format that keeps it, which cannot round activations."""
        unrounded = []
        for module, algorithm in self._algorithms.items():
            if "pre_quant_scale" in self.quantized[module] and algorithm.scheme.weights.type == "int":
                scheme = Scheme(weights=algorithm.scheme.weights, format=SCALED_PACKED_INT)
                self._algorithms[module] = algorithm._replace(scheme=scheme)
                if algorithm.scheme.has_static_inputs:
                    unrounded.append(module)
        if unrounded:
            message = f"{len(unrounded)} layers, such as {unrounded[0]}, have a pre_quant_scale"
            warnings.warn(f"{message}, so their activations are not rounded.", FallbackWarning, stacklevel=2)

    def scheme_of(self, module: str, found: Found) -> Scheme:
        """The scheme of the algorithm that was settled for a layer."""
        return self._algorithms[module].scheme

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`. A byte holds two inputs of FP4, but two outputs of 4-bit integers."""
        rows, width = self.stored_shape(module, "weight")
        weights = self._algorithms[module].scheme.weights
        if weights.num_bits == 8:
            return rows, width
        return (rows, 2 * width) if weights.type == "float" else (2 * rows, width)

    def layer(self, module: str, scheme: Scheme, found: Found, rows: int, columns: int) -> StoredLayer:
        """A checked, unread layer. NVFP4 scales of wider groups are repeated to cover groups of 16."""
        repeats = self._algorithms[module].groups_per_scale
        scale = found.get("weight_scale")
        if repeats > 1 and scale is not None and len(scale.shape) == 2:
            found = {**found, "weight_scale": _repeated(scale, repeats)}
        return super().layer(module, scheme, found, rows, columns)

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes that ModelOpt's releases give a layer's tensors, under ModelOpt's names."""
        forms = {
            _RENAMED.get(leaf, leaf): allowed for leaf, allowed in checks.layer_forms(scheme, rows, columns).items()
        }
        weights = scheme.weights
        tiles, dtype = forms["weight_scale"][0]
        if weights.type == "int":
            forms.pop("weight_shape", None)
            is_nibbles = weights.num_bits == 4
            forms["weight"] = [((rows // 2, columns), torch.uint8) if is_nibbles else ((rows, columns), torch.int8)]
        if scheme.has_channel_scale:
            forms["pre_quant_scale"] = [((columns,), checks.ANY_FLOAT)]
        if weights.strategy == "channel":
            forms["weight_scale"].append(((rows,), dtype))
        elif weights.strategy == "block":
            # Some releases drop the axes of length one, and others add two.
            forms["weight_scale"].append((tuple(count for count in tiles if count > 1), dtype))
            forms["weight_scale"].append(((tiles[0], 1, tiles[1], 1), dtype))
        return {"weight": forms.pop("weight"), **forms}

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout: global scales are inverted, and integers are packed again."""
        tensors = {}
        for leaf, (shape, _) in tensor_specs(scheme, rows, columns, torch.float32).items():
            stored_leaf = _RENAMED.get(leaf, leaf)
            if leaf == "weight_shape":
                tensors[leaf] = torch.tensor([rows, columns])
            elif leaf == "weight_packed" and is_packed_int(scheme):
                tensors[leaf] = _packed_integers(found[stored_leaf].read_once(), scheme.weights.num_bits)
            elif leaf == "weight_packed":
                tensors[leaf] = found[stored_leaf].read()
            elif leaf.endswith("global_scale"):
                tensors[leaf] = 1 / self.read_checked(
                    module, stored_leaf, found[stored_leaf], positive=True
                ).float().reshape(shape)
            elif leaf == CHANNEL_SCALE:
                tensors[leaf] = self.read_checked(module, stored_leaf, found[stored_leaf]).float()
            else:
                values = self.read_checked(module, stored_leaf, found[stored_leaf], positive=leaf == "input_scale")
                tensors[leaf] = values.reshape(shape)
        return scheme, tensors


def _repeated(scales: Stored, repeats: int) -> Stored:
    """The scales of wide groups, each repeated for the narrower groups that make it up. They stay unread."""
    shape = (scales.shape[0], scales.shape[1] * repeats)
    return Stored.computed(shape, scales.dtype, lambda: scales.read_once().repeat_interleave(repeats, 1))


def _packed_integers(codes: Tensor, bits: int) -> Tensor:
    """ModelOpt's signed codes as our `weight_packed`. Flipping the sign bit adds the offset that ours have."""
    fields = codes.view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], 1).flatten(0, 1)
    return pack_fields(fields ^ (1 << (bits - 1)), bits)
