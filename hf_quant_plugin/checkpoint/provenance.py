"""What a model was made from, and finding that dense model again from a checkpoint."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource, with_adapter
from hf_quant_plugin.checkpoint.fold_record import Folds
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.report import RECORDS, Report
from hf_quant_plugin.checkpoint.shards import inside
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.files import read_json, replace_file
from hf_quant_plugin.utils.wording import hub_id

_ORIGIN_KEYS = ("base_model", "merged_into", "made_from")
#: These words mark the note about a quantized base. Stored reports hold them, so they must not change.
_QUANTIZED_SOURCE = " was already quantized ("


@dataclass
class Provenance:
    """The origin of a model and the records of its making, which are saved along with its weights."""

    #: The checkpoint that the model was read from, which supplies config.json and the auxiliary files.
    source: CheckpointSource | None = None
    #: The model of which this is a plain quantization, and so the one to credit and to measure against.
    base: CheckpointSource | None = None
    report: Report | None = None
    recipe: str | None = None
    #: A tokenizer or processor to save in place of the source's.
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None
    #: The source's tensors that transformers does not load.
    unused: dict[str, Stored] = field(default_factory=dict)
    folds: Folds = field(default_factory=Folds)

    @property
    def repositories(self) -> list[str]:
        """The ids of all Hub repositories that the weights are known to come from."""
        named = _named_in(self.report.model_dump(include=set(_ORIGIN_KEYS))) if self.report else []
        return list(dict.fromkeys([*repositories_behind(self.source), *repositories_behind(self.base), *named]))


def source_folders(source: CheckpointSource | None) -> list[str]:
    """The folders that a checkpoint is read from: its own, and that of an adapter's base."""
    if source is None:
        return []
    return [str(source.folder), *source_folders(source.fallback)]


def repositories_behind(source: CheckpointSource | None) -> list[str]:
    """The Hub ids of a checkpoint and of an adapter's base. A folder stands for the ids that its records name."""
    if source is None:
        return []
    if source.hub_id:
        return [source.hub_id, *repositories_behind(source.fallback)]
    found = []
    if cached := re.search("/models--([^/]+)/snapshots/", source.folder.resolve().as_posix()):
        found.append(cached[1].replace("--", "/"))
    for record in RECORDS:
        with suppress(HfQuantError):
            found += _named_in(read_json(source.folder / record))
    return [*found, *repositories_behind(source.fallback)]


def _named_in(record: dict[str, Any]) -> list[str]:
    """The Hub ids that a stored report names as the origins of its weights."""
    values = [record.get(key) for key in _ORIGIN_KEYS]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    return [name for name in names if isinstance(name, str)]


def record_repositories(report: Report, repositories: list[str]) -> None:
    """Add to a report's `made_from` the Hub ids that the report does not name yet."""
    names = dict.fromkeys([*report.made_from, *repositories])
    report.made_from = [name for name in names if name not in (report.base_model, report.merged_into)]


def cache_folder(purpose: str) -> Path:
    """This package's folder for one purpose within the Hugging Face assets cache."""
    return Path(constants.HF_ASSETS_CACHE) / "hf-quant-plugin" / purpose


def credit(report: Report, base: CheckpointSource | None) -> None:
    """Record `base` in a report as the model that was quantized, or record that there is none.

    A report holds no path, so the place of a local base is written to a note in the user's cache.
    """
    repositories = Provenance(None, base, report).repositories
    merged_into = base.base if isinstance(base, AdapterSource) else None
    report.base_model = base.hub_id if base else None
    report.base_revision = None
    report.base_subfolder = base.subfolder if base and base.subfolder else None
    report.base_variant = base.variant if base else None
    report.merged_adapter = merged_into is not None
    report.merged_into = merged_into.hub_id if merged_into else None
    record_repositories(report, repositories)
    # A save must not fail because the base is out of reach. If the note cannot be written, a push asks instead.
    with suppress(OSError, HfQuantError):
        report.base_revision = base.commit if base else None
        if base is not None and report.modifiers and base.is_quantized:
            _describe_quantized(report, base)
        report.merged_into_revision = merged_into.commit if merged_into else None
        for role, source in {"": base, ".merged": merged_into}.items():
            if source is not None and not source.hub_id and report.modifiers:
                note = _note_path(report.without_local_names(), role)
                replace_file(note, f"{Path(source.name).resolve()}\n{source.stamp()}")


def _describe_quantized(report: Report, base: CheckpointSource) -> None:
    """Note in a report that its base was quantized already, and record the base's stored size."""
    base = base.base if isinstance(base, AdapterSource) else base
    info = inspect_checkpoint(base)
    name = f"The source, {base.hub_id}," if base.hub_id else "The source"
    schemes = "; ".join(dict.fromkeys(group.scheme for group in info.groups))
    note = (
        f"{name}{_QUANTIZED_SOURCE}{info.dialect}: {schemes}). "
        "Its weights were expanded and rounded again, and the figures compare with it, not with the original model."
    )
    report.notes = list(dict.fromkeys([*report.notes, note]))
    report.bytes_before = info.file_bytes


def source_notes(report: Report) -> list[str]:
    """Those of a report's notes that say that its base was quantized already."""
    return [note for note in report.notes if _QUANTIZED_SOURCE in note]


def _note_path(report: Report, role: str = "") -> Path:
    """The file in the user's cache that says in which local folder a report's base lies.

    With `role` ".merged", the file is that for the model which an adapter was merged into.
    """
    fields = {"layers", "data", "seconds", "bytes_before"}
    if report.weights_changed:
        fields.add("weights_changed")
    # The notes of earlier releases are named for reports without `name_digest`.
    key = report.model_dump_json(include=fields, exclude={"data": {"name_digest"}})
    return cache_folder("bases") / (hashlib.sha256(key.encode()).hexdigest() + role)


def _merged_into(checkpoint: CheckpointSource, report: Report) -> CheckpointSource | None:
    """The model that a report's adapter was merged into, or None if it cannot be found."""
    if hub_id(report.merged_into):
        return checkpoint.other(str(report.merged_into), revision=report.merged_into_revision)
    with suppress(OSError, HfQuantError):
        return checkpoint.other(_note_path(report, ".merged").read_text("utf-8").partition("\n")[0])
    return None


def find_base(checkpoint: CheckpointSource) -> CheckpointSource | None:
    """The model that a checkpoint was quantized from, as its report or else its card names it, or None."""
    if (report := checkpoint.report()) is not None:
        inner = {"subfolder": inside(checkpoint.name, report.base_subfolder or ""), "variant": report.base_variant}

        def open_base(name: str, revision: str | None = None) -> CheckpointSource:
            base = checkpoint.other(name, revision=revision, **inner)
            return with_adapter(base, _merged_into(checkpoint, report)) if report.merged_adapter else base

        if hub_id(report.base_model):
            return open_base(str(report.base_model), report.base_revision)
        with suppress(OSError, HfQuantError):
            folder, _, stamp = _note_path(report).read_text("utf-8").partition("\n")
            base = open_base(folder)
            # A note of 0.1.0 has no stamp.
            if base.raw_config and stamp in ("", base.stamp()):
                return base
        if report.weights_changed or report.merged_adapter:
            return None
    named = checkpoint.card_data.get("base_model")
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    # A card that was copied along with the tokenizer names the base of the base, under another relation or none.
    if checkpoint.card_data.get("base_model_relation", "quantized") == "quantized" and hub_id(named):
        return checkpoint.other(str(named))
    return None
