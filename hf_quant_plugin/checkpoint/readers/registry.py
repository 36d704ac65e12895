"""Telling a checkpoint's format from its config and its files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from hf_quant_plugin.checkpoint.readers import auto_round, awq, fp8, gptq, mixed, modelopt, mxfp4, neural_compressor
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, FormatReader, Opener
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.compressed_tensors import METHOD, CompressedConfig

Settings: TypeAlias = CompressedConfig | Opener

_LEGACY_KEY = "compression_config"
CONFIG_KEYS = ("quantization_config", _LEGACY_KEY)


class CheckpointFormat(NamedTuple):
    name: str
    recognises: Callable[[Declaration], bool]
    parse: Callable[[Declaration], Settings]
    #: What transformers needs, besides itself, to load the format.
    packages: tuple[str, ...] = ()
    #: Whether it is another maker's: left to transformers where that keeps it packed, and a source for `quantize`.
    is_foreign: bool = True


def _is_compressed_tensors(declared: Declaration) -> bool:
    return declared.method == METHOD or (declared.method in (None, "sparseml") and _has_groups(declared.raw))


def _parse_compressed_tensors(declared: Declaration) -> CompressedConfig:
    return CompressedConfig.from_dict(declared.raw, declared.legacy, declared.nested)


#: The first row that recognises a config reads it.
FORMATS = (
    CheckpointFormat("neural-compressor", neural_compressor.recognises, neural_compressor.parse, is_foreign=False),
    CheckpointFormat("gptq", gptq.recognises, gptq.parse, ("optimum", "gptqmodel")),
    CheckpointFormat("awq", awq.recognises, awq.parse, ("gptqmodel",)),
    CheckpointFormat("auto-round", auto_round.recognises, auto_round.parse, ("auto_round",)),
    CheckpointFormat("fp8 and nvfp4", mixed.recognises, mixed.parse),
    CheckpointFormat("fp8", fp8.recognises, fp8.parse),
    CheckpointFormat("modelopt", modelopt.recognises, modelopt.parse),
    CheckpointFormat("mxfp4", mxfp4.recognises, mxfp4.parse),
    CheckpointFormat(
        METHOD, _is_compressed_tensors, _parse_compressed_tensors, ("compressed_tensors",), is_foreign=False
    ),
)


class Declared(Declaration):
    @property
    def format(self) -> CheckpointFormat | None:
        """None for a method that has no reader here."""
        if not isinstance(self.raw, Mapping):
            return FORMATS[-1]  # whose parser says what is wrong
        return next((row for row in FORMATS if row.recognises(self)), None)

    @property
    def is_foreign(self) -> bool:
        return self.format is not None and self.format.is_foreign

    def settings(self) -> Settings | None:
        return None if self.format is None else self.format.parse(self)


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
    model_type = str(config.get("model_type") if isinstance(config, dict) else config.model_type)
    for key in CONFIG_KEYS:
        for part in parts:
            raw: Any = part.get(key)
            # The old key is a common enough name for other things.
            if _has_groups(raw) or (key != _LEGACY_KEY and raw not in (None, {})):
                raw = raw.to_dict() if hasattr(raw, "to_dict") else raw
                return Declared(raw, key == _LEGACY_KEY, part is not parts[0], model_type)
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
        return settings(tensors, is_own)
    raise HfQuantError(
        "This checkpoint has no quantization_config, so there is nothing to keep packed. "
        "Pass HfQuantConfig(recipe='W4A16') to quantize it while it loads, or leave out HfQuantConfig."
    )
