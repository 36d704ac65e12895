"""Telling whose checkpoint this is: ours to keep packed, the stock loader's, or dense."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.base import FormatReader
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored, open_files
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, RecipeError, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import METHOD, CompressedConfig, StockFeatureError
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer

#: A compressed-tensors config, or the `quantization_config` of Neural Compressor's huggingface format.
Settings: TypeAlias = CompressedConfig | Mapping[str, Any]
_LEGACY_KEY = "compression_config"
_KEYS = ("quantization_config", _LEGACY_KEY)


def find_settings(holders: Sequence[Mapping[str, Any]]) -> tuple[Any, bool, bool]:
    """What a config, or else its text config, says; whether under the key of 2024; and whether in the text config."""
    for key in _KEYS:
        for holder in holders:
            raw = holder.get(key)
            # The old key is a common enough name for other things.
            ours = isinstance(raw, Mapping) and bool(raw.keys() & {"config_groups", "sparsity_config"})
            if ours or (key != _LEGACY_KEY and raw not in (None, {})):
                content = raw.to_dict() if isinstance(raw, QuantizationConfigMixin) else raw
                return content, key == _LEGACY_KEY, holder is not holders[0]
    return None, False, False


def read_settings(raw: Any, legacy: bool, nested: bool = False) -> Settings | None:
    """None if the checkpoint is dense, or belongs to another method."""
    if raw is None:
        return None
    if neural_compressor.is_huggingface_format(raw):
        return raw
    if isinstance(raw, Mapping):
        method = raw.get("quant_method")
        spelling = str(getattr(method, "value", method)).lower().replace("_", "-")
        unnamed = method in (None, "sparseml") and ("config_groups" in raw or "sparsity_config" in raw)
        if spelling != METHOD and not unnamed:
            return None
    return CompressedConfig.from_dict(raw, legacy, nested)


def choose(config: Any, passed: HfQuantConfig | None) -> PackedQuantizer | None:
    """Our quantizer, or None to leave the load to transformers. `config` is the load's own copy."""
    holders = [vars(config), vars(config.get_text_config(decoder=True))]
    raw, legacy, nested = find_settings(holders)
    if passed is not None and passed.recipe is not None and raw is not None:
        raise _already_quantized()
    try:
        settings = read_settings(raw, legacy, nested)
        if getattr(config, "distributed_config", None) is not None and (settings is not None or passed is not None):
            raise StockFeatureError("Packed layers cannot be sharded over ranks (tp_plan, distributed_config).")
    except StockFeatureError as error:
        _fall_back(error, raw, possible=passed is None and not legacy)
        return None
    if settings is None and passed is None:
        return None
    if settings is None and raw is not None:
        method = raw.get("quant_method")
        raise UnsupportedError(f"This checkpoint's quant_method is {method!r}; leave out HfQuantConfig to load it.")
    for holder in holders:
        for key in _KEYS if settings is not None else ():
            holder.pop(key, None)
    options = copy.copy(passed or HfQuantConfig())
    options.checkpoint = None
    return PackedQuantizer(options, settings)


def _fall_back(error: StockFeatureError, raw: Any, possible: bool) -> None:
    """transformers would load any config but a plainly labelled one as random weights."""
    if not possible or raw.get("quant_method") != METHOD:
        raise UnsupportedError(str(error)) from None
    if find_spec("compressed_tensors") is None:
        raise UnsupportedError(f"{error} Install compressed-tensors, and the stock loader will try.") from None
    warnings.warn(f"{error} The stock loader takes over, and does not keep weights packed.", FallbackWarning, 2)


def _already_quantized() -> RecipeError:
    return RecipeError(
        "This checkpoint is quantized already, so a recipe cannot run on it. Leave out the recipe and the calibration "
        "options to load it, or start from the dense model."
    )


def _is_neural_compressor(files: Sequence[str | Path] | None) -> bool:
    return any(Path(file).name == neural_compressor.WEIGHTS_FILE for file in files or ())


def refuse_quantized(settings: Settings | None, files: Sequence[str] | None) -> None:
    if settings is not None or _is_neural_compressor(files):
        raise _already_quantized()


def open_reader(
    settings: Settings | None,
    files: Sequence[str | Path],
    tensors: Mapping[str, Stored],
    is_own: Callable[[str], bool] = lambda _: False,
) -> FormatReader:
    if _is_neural_compressor(files):
        return neural_compressor.NeuralCompressor(Path(files[0]).with_name(neural_compressor.CONFIG_FILE), tensors)
    if isinstance(settings, CompressedConfig):
        return CompressedTensors(settings, tensors, is_own)
    if settings is not None:
        return neural_compressor.NeuralCompressor(settings, tensors)
    raise HfQuantError(
        "This checkpoint has no quantization_config, so there is nothing to keep packed. "
        "Pass HfQuantConfig(recipe='W4A16') to quantize it while it loads, or leave out HfQuantConfig."
    )


def stored_dtype(files: Sequence[str]) -> torch.dtype:
    """The dtype of the largest ordinary tensor. Scales may have another one than the model."""
    floats = [stored for key, stored in open_files(files).items() if stored.dtype in FLOATS and key.endswith("weight")]
    return max(floats, key=lambda stored: stored.nbytes).dtype if floats else torch.get_default_dtype()
