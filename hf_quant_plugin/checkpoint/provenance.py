"""What a model was made from, and finding that dense model again from a checkpoint."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants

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


@dataclass
class Provenance:
    """What is written along with a model's weights."""

    #: Where the model was read from. It supplies config.json and the auxiliary files.
    source: CheckpointSource | None = None
    #: The model of which this is a plain quantization, and so the one to credit and to measure against.
    base: CheckpointSource | None = None
    report: Report | None = None
    recipe: str | None = None
    #: A tokenizer or processor to save in place of the source's.
    tokenizer: Any = None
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
    values = [record.get(key) for key in _ORIGIN_KEYS]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    return [name for name in names if isinstance(name, str)]


def record_repositories(report: Report, repositories: list[str]) -> None:
    """Add to `made_from` those that the report does not name yet."""
    names = dict.fromkeys([*report.made_from, *repositories])
    report.made_from = [name for name in names if name not in (report.base_model, report.merged_into)]


def cache_folder(purpose: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "hf-quant-plugin" / purpose


def credit(report: Report, base: CheckpointSource | None) -> None:
    """Name `base` in the report, or no model. A report holds no path, so a folder is noted in the user's cache."""
    repositories = Provenance(None, base, report).repositories
    report.base_model, report.base_revision = base.hub_id if base else None, None
    report.base_subfolder, report.base_variant = (base.subfolder or None, base.variant) if base else (None, None)
    merged_into = base.base if isinstance(base, AdapterSource) else None
    report.merged_adapter, report.merged_into = merged_into is not None, merged_into.hub_id if merged_into else None
    record_repositories(report, repositories)
    # A save must not fail because the base is out of reach. If the note cannot be written, a push asks instead.
    with suppress(OSError, HfQuantError):
        report.base_revision = base.commit if base else None
        if base is not None and report.modifiers and base.is_quantized:
            _describe_quantized(report, base)
        report.merged_into_revision = merged_into.commit if merged_into else None
        for role, source in {"": base, ".merged": merged_into}.items():
            if source is not None and not source.hub_id and report.modifiers:
                note = _note(report.without_local_names(), role)
                replace_file(note, f"{Path(source.name).resolve()}\n{source.stamp()}")


def _describe_quantized(report: Report, base: CheckpointSource) -> None:
    base = base.base if isinstance(base, AdapterSource) else base
    info = inspect_checkpoint(base)
    name = f"The source, {base.hub_id}," if base.hub_id else "The source"
    schemes = "; ".join(dict.fromkeys(group.scheme for group in info.groups))
    note = (
        f"{name} was already quantized ({info.dialect}: {schemes}). "
        "Its weights were expanded and rounded again, and the figures compare with it, not with the original model."
    )
    report.notes, report.bytes_before = list(dict.fromkeys([*report.notes, note])), info.file_bytes


def _note(report: Report, role: str = "") -> Path:
    fields = {"layers", "data", "seconds", "bytes_before", *["weights_changed"] * report.weights_changed}
    # The notes of earlier releases are named for reports without `name_digest`.
    key = report.model_dump_json(include=fields, exclude={"data": {"name_digest"}})
    return cache_folder("bases") / (hashlib.sha256(key.encode()).hexdigest() + role)


def _merged_into(checkpoint: CheckpointSource, report: Report) -> CheckpointSource | None:
    if hub_id(report.merged_into):
        return checkpoint.other(str(report.merged_into), revision=report.merged_into_revision)
    with suppress(OSError, HfQuantError):
        return checkpoint.other(_note(report, ".merged").read_text("utf-8").partition("\n")[0])
    return None


def find_base(checkpoint: CheckpointSource) -> CheckpointSource | None:
    """The dense model that its report names, or else its card."""
    if (report := checkpoint.report()) is not None:
        inner = {"subfolder": inside(checkpoint.name, report.base_subfolder or ""), "variant": report.base_variant}

        def reach(name: str, revision: str | None = None) -> CheckpointSource:
            base = checkpoint.other(name, revision=revision, **inner)
            return with_adapter(base, _merged_into(checkpoint, report)) if report.merged_adapter else base

        if hub_id(report.base_model):
            return reach(str(report.base_model), report.base_revision)
        with suppress(OSError, HfQuantError):
            folder, _, stamp = _note(report).read_text("utf-8").partition("\n")
            base = reach(folder)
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
