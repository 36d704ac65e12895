"""Rewriting a quantized checkpoint as a dense one, or a Neural Compressor folder as safetensors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_quant_plugin.checkpoint.auxiliary import copy_auxiliary_files, download_companions
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.staging import Staging, check_output
from hf_quant_plugin.checkpoint.unused import add_dropped
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.auto import Source, hub_options, load

#: Marks a folder as ours, and so as one that may be overwritten.
RECORD_FILE = "hf_quant_conversion.json"


@dataclass(frozen=True)
class Conversion:
    output: Path
    #: "dense", or the `format` of the config that was written.
    format: str
    #: Whether readers without the plugin can load it.
    portable: bool


def _copy_companions(source: Source, folder: Path, options: dict[str, Any]) -> None:
    if Path(source).is_dir():
        home = Path(source, options.get("subfolder", ""))
    else:
        home = download_companions(str(source), **{key: value for key, value in options.items() if key != "proxies"})
    copy_auxiliary_files(home, folder)


def _describe(model: Any, output: Path) -> Conversion:
    if not model.is_quantized:
        return Conversion(output, "dense", portable=True)
    config = model.config.quantization_config.checkpoint
    portable = not config.module_layout and not any(group.scheme.has_channel_scale for group in config.groups)
    return Conversion(output, config.to_dict()["format"], portable)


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
    that this package wrote. Other arguments go to `load`.
    """
    options = hub_options(kwargs)
    check_output(output, base_model, overwrite)
    with Staging(output, source, overwrite) as staging:
        dialect = inspect_checkpoint(source, **options).dialect
        if dialect == "dense":
            raise HfQuantError(f"{source} is not quantized, so there is nothing to convert.")
        model = load(source, base_model, backend="reference", **kwargs)
        if dense or (dense is None and dialect == "compressed-tensors"):
            model.dequantize()
        result, draft = _describe(model, staging.output), staging.draft()
        model.save_pretrained(draft)
        _copy_companions(source, draft, options)
        if dialect == "compressed-tensors" and "subfolder" not in options:
            access = {key: kwargs[key] for key in ("revision", "token", "trust_remote_code") if key in kwargs}
            add_dropped(draft, source, **access)
        if base_model is not None:
            _copy_companions(
                base_model, draft, {k: v for k, v in options.items() if k not in ("revision", "subfolder")}
            )
        (draft / RECORD_FILE).write_text(json.dumps({"version": 1, "from": dialect, "to": result.format}) + "\n")
        staging.publish()
    return result
