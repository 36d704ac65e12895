"""What a model was made from, and finding that dense model again from a checkpoint."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from hf_quant_plugin.checkpoint.adapter import AdapterSource, with_adapter
from hf_quant_plugin.checkpoint.folds import Folds
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.shards import inside
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.files import replace_file
from hf_quant_plugin.utils.text import hub_id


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
    def dense_repository(self) -> str | None:
        """The Hub id of the dense model behind this one, whose weights a push must not replace."""
        dense = self.base or (self.source if self.source and not self.source.is_quantized else None)
        return dense.hub_id if dense else None


def cache_folder(purpose: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "hf-quant-plugin" / purpose


def credit(report: Report, base: CheckpointSource | None) -> None:
    """Name `base` in the report, or no model. A report holds no path, so a folder is noted in the user's cache."""
    report.base_model, report.base_revision = base.hub_id if base else None, None
    report.base_subfolder, report.base_variant = (base.subfolder or None, base.variant) if base else (None, None)
    merged_into = base.base if isinstance(base, AdapterSource) else None
    report.merged_adapter, report.merged_into = merged_into is not None, merged_into.hub_id if merged_into else None
    # A save must not fail because the base is out of reach. If the note cannot be written, a push asks instead.
    with suppress(OSError, HfQuantError):
        report.base_revision = base.commit if base else None
        if base is not None and report.modifiers and base.is_quantized:
            _describe_quantized(report, base)
        report.merged_into_revision = merged_into.commit if merged_into else None
        for role, source in {"": base, ".merged": merged_into}.items():
            if source is not None and not source.hub_id and report.modifiers:
                replace_file(_note(report, role), f"{Path(source.name).resolve()}\n{source.stamp()}")


def _describe_quantized(report: Report, base: CheckpointSource) -> None:
    base = base.base if isinstance(base, AdapterSource) else base
    info, name = inspect_checkpoint(base), base.hub_id or Path(base.name).resolve().name
    schemes = "; ".join(dict.fromkeys(group.scheme for group in info.groups))
    note = (
        f"The source, {name}, was already quantized ({info.dialect}: {schemes}). "
        "Its weights were expanded and rounded again, and the figures compare with it, not with the original model."
    )
    report.notes, report.bytes_before = list(dict.fromkeys([*report.notes, note])), info.file_bytes


def _note(report: Report, role: str = "") -> Path:
    fields = {"layers", "data", "seconds", "bytes_before", *["weights_changed"] * report.weights_changed}
    return cache_folder("bases") / (hashlib.sha256(report.model_dump_json(include=fields).encode()).hexdigest() + role)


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
