"""The table of checkpoint formats, and the choice of a reader from a checkpoint's config and files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.readers import (
    auto_round,
    awq,
    fp8,
    gguf,
    gptq,
    mixed,
    modelopt,
    mxfp4,
    neural_compressor,
)
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, FormatReader, Opener
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.compressed_tensors import METHOD, CompressedConfig

#: A parsed quantization config: that of compressed-tensors, or the function that opens another format.
Settings: TypeAlias = CompressedConfig | Opener

_LEGACY_KEY = "compression_config"
CONFIG_KEYS = ("quantization_config", _LEGACY_KEY)


class CheckpointFormat(NamedTuple):
    """A format that can be read: its name, the test for its configs, and their parser."""

    name: str
    recognises: Callable[[Declaration], bool]
    parse: Callable[[Declaration], Settings]
    #: The packages that stock transformers needs to load the format.
    packages: tuple[str, ...] = ()
    #: Whether the format is another maker's. Such a checkpoint is left to transformers where that keeps it packed, and
    #: may be quantized again.
    is_foreign: bool = True


def _is_compressed_tensors(declared: Declaration) -> bool:
    return declared.method == METHOD or (declared.method in (None, "sparseml") and _has_groups(declared.raw))


def _parse_compressed_tensors(declared: Declaration) -> CompressedConfig:
    return CompressedConfig.from_dict(declared.raw, declared.legacy, declared.nested)


#: The formats that can be read. The first row that recognises a config reads it.
FORMATS = (
    CheckpointFormat("neural-compressor", neural_compressor.recognises, neural_compressor.parse, is_foreign=False),
    CheckpointFormat("gptq", gptq.recognises, gptq.parse, ("optimum", "gptqmodel")),
    CheckpointFormat("awq", awq.recognises, awq.parse, ("gptqmodel",)),
    CheckpointFormat("auto-round", auto_round.recognises, auto_round.parse, ("auto_round",)),
    CheckpointFormat("fp8 and nvfp4", mixed.recognises, mixed.parse),
    CheckpointFormat("fp8", fp8.recognises, fp8.parse),
    CheckpointFormat("modelopt", modelopt.recognises, modelopt.parse),
    CheckpointFormat("gguf", gguf.recognises, gguf.parse),
    CheckpointFormat("mxfp4", mxfp4.recognises, mxfp4.parse),
    CheckpointFormat(
        METHOD, _is_compressed_tensors, _parse_compressed_tensors, ("compressed_tensors",), is_foreign=False
    ),
)


class Declared(Declaration):
    """A model's quantization config, together with the means to find its format and parse it."""

    @property
    def format(self) -> CheckpointFormat | None:
        """The row of `FORMATS` that reads this config, or None for a method that has no reader here."""
        if not isinstance(self.raw, Mapping):
            return FORMATS[-1]  # The parser of compressed-tensors says what is wrong with such a config.
        return next((row for row in FORMATS if row.recognises(self)), None)

    @property
    def is_foreign(self) -> bool:
        """Whether the config is in another maker's format that can be read here, such as GPTQ or AWQ."""
        return self.format is not None and self.format.is_foreign

    def settings(self) -> Settings | None:
        """The parsed config, for `open_reader`, or None for a method that has no reader here."""
        return None if self.format is None else self.format.parse(self)


def _has_groups(raw: Any) -> bool:
    """Whether a value has the keys that mark a config of compressed-tensors."""
    return isinstance(raw, Mapping) and ("config_groups" in raw or "sparsity_config" in raw)


def config_parts(config: PreTrainedConfig | dict[str, Any]) -> list[dict[str, Any]]:
    """The fields of a model's config, and then those of its sub-configs that may hold a quantization config."""
    if isinstance(config, dict):
        return [config, *(value for value in config.values() if isinstance(value, dict))]
    return [vars(config), vars(config.get_text_config(decoder=True))]


def find_declared(config: PreTrainedConfig | dict[str, Any]) -> Declared | None:
    """The quantization config within a model's config or config.json, or None for a dense model."""
    parts = config_parts(config)
    model_type = str(config.get("model_type") if isinstance(config, dict) else config.model_type)
    for key in CONFIG_KEYS:
        for part in parts:
            raw: Any = part.get(key)
            # The old key is a common enough name for other things.
            if _has_groups(raw) or (key != _LEGACY_KEY and raw not in (None, {})):
                raw = raw.to_dict() if hasattr(raw, "to_dict") else raw
                return Declared(raw, legacy=key == _LEGACY_KEY, nested=part is not parts[0], model_type=model_type)
    return None


def remove_declared(config: PreTrainedConfig | dict[str, Any]) -> None:
    """Remove the quantization config from a model's config and from its sub-configs, in place."""
    for part in config_parts(config):
        part.pop("quantization_config", None)
        if _has_groups(part.get(_LEGACY_KEY)):
            del part[_LEGACY_KEY]


def has_neural_compressor_weights(files: Sequence[str | Path] | None) -> bool:
    """Whether the weight files include the pickle that Neural Compressor writes by default."""
    return any(Path(file).name == neural_compressor.WEIGHTS_FILE for file in files or ())


def open_reader(
    settings: Settings | None,
    files: Sequence[str | Path],
    tensors: Mapping[str, Stored],
    is_own: Callable[[str], bool] = lambda _: False,
) -> FormatReader:
    """The reader of a checkpoint's tensors, given its parsed config and its weight files.

    `is_own` tells the names of the model's own tensors, in case any is named like a scale.
    """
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
