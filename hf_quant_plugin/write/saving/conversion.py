"""Rewriting a quantized checkpoint as a dense one, or as compressed-tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.provenance import Provenance, repositories_behind, source_folders
from hf_quant_plugin.checkpoint.quantization_config import is_portable
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE
from hf_quant_plugin.checkpoint.source import CheckpointSource, GgufSource, PathArgument
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.auto import load_source
from hf_quant_plugin.loading.history import provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.utils.files import write_json
from hf_quant_plugin.write.saving.save import current_config, save
from hf_quant_plugin.write.saving.staging import Staging


@dataclass(frozen=True)
class Conversion:
    """The result of `convert`: the folder that was written, and its format."""

    output: Path
    #: The `format` of the quantization config that was written, or "dense".
    format: str
    #: Whether readers without the plugin can load the result.
    portable: bool


def convert(
    source: CheckpointSource,
    output: PathArgument,
    dense: bool | None = None,
    overwrite: bool = False,
    finish: Callable[[Path, PreTrainedModel, Provenance], None] | None = None,
    **kwargs: Any,
) -> Conversion:
    """Rewrite a quantized checkpoint as a dense one or as compressed-tensors. The folder appears whole or not at all.

    If `dense` is None, Neural Compressor's checkpoints stay packed and all others become dense. `overwrite` replaces a
    folder that this package wrote. `finish` is called on the complete draft before it becomes the output. Other
    arguments go to `from_pretrained`.
    """
    with Staging(output, source_folders(source), overwrite) as staging:
        kind = inspect_checkpoint(source).dialect
        if kind == "dense" and not isinstance(source, GgufSource):
            raise HfQuantError(f"{source.name} is not quantized, so there is nothing to convert.")
        model = load_source(source, "reference", **kwargs)
        if kind != "dense" and (dense or (dense is None and kind != "neural-compressor")):
            model.dequantize()
        config = current_config(model)
        state = LazyState.of(model)
        result = Conversion(staging.output, config.to_dict()["format"] if config else "dense", is_portable(config))
        provenance = replace(provenance_of(state, token=source.token), source=source)
        copies = save(state, provenance, staging.draft())
        record = {"version": 1, "from": kind, "to": result.format, "copied_files": copies}
        write_json(staging.draft() / CONVERSION_FILE, record | {"made_from": repositories_behind(source)})
        if finish is not None:
            finish(staging.draft(), model, provenance)
        staging.publish()
    return result
