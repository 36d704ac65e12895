"""Rewriting a quantized checkpoint as a dense one, or a Neural Compressor folder as safetensors."""

import shutil
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import snapshot_download

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.formats.scheme import SCALED_PACKED_INT
from hf_quant_plugin.loading.auto import Source, hub_options, load
from hf_quant_plugin.loading.inspection import inspect_checkpoint

#: What a model needs beside its weights and configs.
_COMPANIONS = (
    "*token*.json",
    "*processor*.json",
    "*vocab*",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "merges.txt",
    "normalizer.json",
    "tekken.json",
    "tokenization_*.py",
    "*processing_*.py",
    "LICENSE*",
    "NOTICE*",
)


@dataclass(frozen=True)
class Conversion:
    output: Path
    #: "dense", or the `format` of the config that was written.
    format: str
    #: Whether readers without the plugin can load it.
    portable: bool


def _check_output(output: Path, sources: list[Source], overwrite: bool) -> None:
    for source in map(Path, sources):
        if source.is_dir() and source.resolve().is_relative_to(output):
            raise HfQuantError(f"{output} holds the source {source}; choose another output folder.")
    if output.exists() and not output.is_dir():
        raise HfQuantError(f"{output} is a file; choose another output folder.")
    if output.exists() and any(output.iterdir()):
        if not overwrite:
            raise HfQuantError(f"{output} is not empty; choose another output folder, or ask to overwrite it.")
        if not (output / "config.json").is_file() or not any(output.glob("*.safetensors")):
            raise HfQuantError(f"{output} holds no model, so it is not overwritten; choose another output folder.")


def _copy_companions(source: Source, folder: Path, options: dict[str, Any]) -> None:
    home, subfolder = Path(source), options.get("subfolder", "")
    if not home.is_dir():
        accepted = {key: value for key, value in options.items() if key not in ("subfolder", "proxies")}
        patterns = [(Path(subfolder) / pattern).as_posix() for pattern in _COMPANIONS]
        home = Path(snapshot_download(str(source), allow_patterns=patterns, **accepted))
    for file in (home / subfolder).glob("*"):
        wanted = file.is_file() and any(fnmatch(file.name, pattern) for pattern in _COMPANIONS)
        if wanted and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def convert(
    source: Source,
    output: Source,
    dense: bool | None = None,
    base_model: Source | None = None,
    overwrite: bool = False,
    **kwargs: Any,
) -> Conversion:
    """Write `source` anew, with its tokenizer. The folder appears whole or not at all.

    Left to itself, Neural Compressor stays packed and compressed-tensors becomes dense. `overwrite` replaces a folder
    that holds a model. Other arguments go to `load`.
    """
    target, options = Path(output).expanduser().resolve(), hub_options(kwargs)
    _check_output(target, [source, *filter(None, [base_model])], overwrite)
    dialect = inspect_checkpoint(source, **options).dialect
    if dialect == "dense":
        raise HfQuantError(f"{source} is not quantized, so there is nothing to convert.")
    model = load(source, base_model, backend="reference", **kwargs)
    stored_as, portable = "dense", True
    if dense or (dense is None and dialect == "compressed-tensors"):
        model.dequantize()
    else:
        config = model.config.quantization_config.checkpoint
        stored_as = config.to_dict()["format"]
        portable = not config.module_layout and all(g.scheme.format != SCALED_PACKED_INT for g in config.groups)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new = Path(scratch, "new")
        model.save_pretrained(new)
        _copy_companions(source, new, options)
        if base_model is not None:
            _copy_companions(base_model, new, {k: v for k, v in options.items() if k not in ("revision", "subfolder")})
        if target.exists():
            target.rename(Path(scratch, "old"))
        new.rename(target)
    return Conversion(target, stored_as, portable)
