"""Telling a checkpoint's format from its config and its files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.base import FormatReader
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.compressed_tensors import METHOD, CompressedConfig

#: A compressed-tensors config, or the `quantization_config` of Neural Compressor's huggingface format.
Settings: TypeAlias = CompressedConfig | Mapping[str, Any]

_LEGACY_KEY = "compression_config"
CONFIG_KEYS = ("quantization_config", _LEGACY_KEY)


class Declared(NamedTuple):
    """The `quantization_config` of a model's config, of any method."""

    raw: Any
    #: Whether it stands under the key of 2024.
    legacy: bool
    #: Whether it stands in the config of a part, such as `text_config`.
    nested: bool

    def settings(self) -> Settings | None:
        """None if it belongs to a method that has no reader here."""
        if neural_compressor.is_huggingface_format(self.raw):
            return self.raw
        if isinstance(self.raw, Mapping):
            method = self.raw.get("quant_method")
            spelling = str(getattr(method, "value", method)).lower().replace("_", "-")
            if spelling != METHOD and not (method in (None, "sparseml") and _has_groups(self.raw)):
                return None
        return CompressedConfig.from_dict(*self)


def _has_groups(raw: Any) -> bool:
    return isinstance(raw, Mapping) and ("config_groups" in raw or "sparsity_config" in raw)


def config_parts(config: Any) -> list[dict[str, Any]]:
    """The values of a config object or of config.json, and then those of the parts that may be quantized."""
    if isinstance(config, dict):
        return [config, *(value for value in config.values() if isinstance(value, dict))]
    return [vars(config), vars(config.get_text_config(decoder=True))]


def find_declared(config: Any) -> Declared | None:
    """None for a dense model."""
    parts = config_parts(config)
    for key in CONFIG_KEYS:
        for part in parts:
            raw: Any = part.get(key)
            # The old key is a common enough name for other things.
            if _has_groups(raw) or (key != _LEGACY_KEY and raw not in (None, {})):
                return Declared(
                    raw.to_dict() if hasattr(raw, "to_dict") else raw, key == _LEGACY_KEY, part is not parts[0]
                )
    return None


def remove_declared(config: Any) -> None:
    for part in config_parts(config):
        part.pop("quantization_config", None)
        if _has_groups(part.get(_LEGACY_KEY)):
            del part[_LEGACY_KEY]


def has_neural_compressor_weights(files: Sequence[str | Path] | None) -> bool:
    return any(Path(file).name == neural_compressor.WEIGHTS_FILE for file in files or ())


def open_reader(
    settings: Settings | None,
    files: Sequence[str | Path],
    tensors: Mapping[str, Stored],
    is_own: Callable[[str], bool] = lambda _: False,
) -> FormatReader:
    if has_neural_compressor_weights(files):
        return neural_compressor.NeuralCompressor(Path(files[0]).with_name(neural_compressor.CONFIG_FILE), tensors)
    if isinstance(settings, CompressedConfig):
        return CompressedTensors(settings, tensors, is_own)
    if settings is not None:
        return neural_compressor.NeuralCompressor(settings, tensors)
    raise HfQuantError(
        "This checkpoint has no quantization_config, so there is nothing to keep packed. "
        "Pass HfQuantConfig(recipe='W4A16') to quantize it while it loads, or leave out HfQuantConfig."
    )
