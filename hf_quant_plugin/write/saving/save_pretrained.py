"""The `save_pretrained` of a quantized model."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.provenance import Provenance, record_repositories, repositories_behind
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource, PathArgument
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, UnsupportedError
from hf_quant_plugin.loading.history import provenance_of
from hf_quant_plugin.loading.model_state import ModelState
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.utils.defaults import MAX_SHARD_SIZE
from hf_quant_plugin.utils.files import write_json
from hf_quant_plugin.utils.sizes import shard_size_in_bytes
from hf_quant_plugin.write.saving import save as saving
from hf_quant_plugin.write.saving.card.model_card import write_card


@dataclass(frozen=True)
class Saved:
    """What `save_model` has written, with the state from which a push can go on."""

    folder: Path
    state: LazyState
    provenance: Provenance
    max_shard_bytes: int
    variant: str | None


def save_model(
    model: PreTrainedModel,
    save_directory: PathArgument,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    variant: str | None = None,
    token: str | bool | None = None,
    distributed_checkpoint: bool = False,
    **others: Any,
) -> Saved | None:
    """Write a quantized model to a folder with its card. Returns None on the ranks that do not save.

    The arguments are those of `save_pretrained`. `push_to_hub` only makes sure that the folder has a report.
    """
    folder = Path(save_directory)
    max_shard_bytes = shard_size_in_bytes(max_shard_size)
    if folder.is_file():
        raise HfQuantError(f"{folder} is a file; save_pretrained needs a folder.")
    if distributed_checkpoint:
        raise UnsupportedError("A quantized model is not sharded over ranks; leave out distributed_checkpoint.")
    if not model.should_save_on_this_rank(is_main_process):
        return None
    _report_unhonoured(model, others)
    state = LazyState.of(model, state_dict)
    provenance = provenance_to_save(state, needs_report=push_to_hub, token=token)
    copies = saving.save(state, provenance, folder, max_shard_bytes, variant)
    if variant is None:
        write_card(folder, folder.resolve().name, model, provenance)
    if provenance.report is None and (repositories := [*provenance.repositories, *merged_adapters(model)]):
        # A later `hf-quant push` of the folder has to know whether the weights are private.
        write_json(folder / CONVERSION_FILE, {"version": 1, "made_from": repositories, "copied_files": copies})
    return Saved(folder, state, provenance, max_shard_bytes, variant)


def _report_unhonoured(model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    """Warn of those arguments of llm-compressor's `save_pretrained` that have no effect here."""
    config = saving.current_config(model) if arguments.keys() & {"save_compressed", "quantization_format"} else None
    stored = config.to_dict()["format"] if config else "dense"
    asked = getattr(arguments.get("quantization_format"), "value", arguments.get("quantization_format"))
    faults = []
    if config and arguments.get("save_compressed") is False:
        faults.append("save_compressed=False is not honoured; call model.dequantize() first to save floats.")
    if config and asked not in (None, stored):
        faults.append(f"quantization_format={asked!r} is not honoured; set `format` in the recipe's group instead.")
    for fault in faults:
        warnings.warn(f"{fault} The model is saved as {stored}.", FallbackWarning, stacklevel=2)


def provenance_to_save(state: LazyState, needs_report: bool, **access: Any) -> Provenance:
    """The model's provenance, with a report that names every repository behind the weights, changed or not."""
    provenance = provenance_of(state, **access)
    if provenance.report is None and needs_report:
        provenance.report = Report()
    if provenance.report is not None:
        record_repositories(provenance.report, [*provenance.repositories, *merged_adapters(state.model)])
    return provenance


def merged_adapters(model: nn.Module) -> list[str]:
    """The Hub repositories behind the adapters that were loaded into this model, and may have been merged."""
    found = []
    for name in ModelState(model).adapter_names:
        with suppress(HfQuantError):  # The folder is gone.
            found += repositories_behind(CheckpointSource.of(name))
    return found
