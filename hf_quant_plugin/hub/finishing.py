"""From saved weights to a folder that may be published: complete, measured, described, and free of private things."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from hf_quant_plugin.checkpoint.auxiliary import copy_auxiliary_files
from hf_quant_plugin.checkpoint.provenance import remember_base
from hf_quant_plugin.checkpoint.report import REPORT_FILE, Report
from hf_quant_plugin.checkpoint.tensors import FLOATS, open_files
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, UnsupportedError
from hf_quant_plugin.evaluation.measure import measure, open_model, tokenizer_of
from hf_quant_plugin.evaluation.quality import DEFAULT_MAX_KL, Quality, check_limit
from hf_quant_plugin.evaluation.samples import Text
from hf_quant_plugin.hub import card, contents
from hf_quant_plugin.hub.source import Source
from hf_quant_plugin.loading.auto import load
from hf_quant_plugin.nn.experts import split_experts
from hf_quant_plugin.utils.files import replace_file
from hf_quant_plugin.utils.options import Options


@dataclass
class Checks:
    """What to measure on, and the limit. With none given, a push applies DEFAULT_MAX_KL."""

    text: Text = field(default_factory=Text)
    max_kl: float | None = None
    #: Its device and progress setting apply.
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        check_limit(self.max_kl)

    def fault(self, quality: Quality, pushing: bool) -> str | None:
        if not pushing or self.max_kl is not None:
            return quality.fault(self.max_kl)
        if quality.finite and quality.kl is None:
            cause = "its base model is unknown; name it with --base-model" if quality.tokens else quality.text
            warnings.warn(f"The model goes unchecked against its base: {cause}.", FallbackWarning, stacklevel=2)
            return None
        return quality.fault(DEFAULT_MAX_KL)


def finish(
    checkpoint: Source,
    name: str,
    report: Report,
    base: Source | None,
    checks: Checks | None,
    tags: Sequence[str] = (),
    home: Source | None = None,
) -> None:
    """Complete the folder of `checkpoint` in place, and update `report`.

    The card calls the model `name`. It takes its licence from `base`, or else from `home`, where the model was loaded.
    """
    folder = checkpoint.folder
    if base is not None:
        copy_auxiliary_files(base.folder, folder)
        report.base_model, report.base_revision = base.hub_id or report.base_model, base.commit or report.base_revision
        remember_base(report, base.name)
    options = checks.options if checks else Options()
    tokenizer = tokenizer_of(checkpoint, options)
    if options.tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
    contents.scrub(folder)
    model = open_model(checkpoint)
    if checks is not None:
        quality = _measure(folder, model, base, tokenizer, report, checks)
        report.quality = quality.model_dump()
    replace_file(folder / REPORT_FILE, report.model_dump_json(indent=1))
    if card.is_edited(folder):
        warnings.warn(f"{contents.CARD} is not a card of ours, or was edited, so it stays as it is.", stacklevel=2)
    else:
        split_experts(model.model)
        inherited = next((found.card_data for found in (base, home, checkpoint) if found and found.card_data), {})
        card.write_card(checkpoint, name, report, model.model, tokenizer, inherited, tags)


def check_reload(model: Any, checkpoint: Source) -> None:
    """Load what was saved as a user would, and compare every tensor with the model's."""
    expected = model.state_dict()
    found = load(checkpoint.name, dtype=model.dtype, **checkpoint.pinned_arguments).state_dict()
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found or not _same(expected[name], found[name]):
            raise CheckpointError(
                f"The saved model differs from the one in memory at {name}, so it was not pushed. "
                "If modules were added or replaced after loading, undo that first."
            )


def _same(held: torch.Tensor, reloaded: torch.Tensor) -> bool:
    if held.is_meta or held.shape != reloaded.shape:  # an offloaded tensor has only its shape to compare
        return held.shape == reloaded.shape
    return torch.equal(*(tensor.flatten().view(torch.uint8) for tensor in (held.to(reloaded), reloaded)))


def is_measured(folder: Path, report: Report) -> bool:
    """Whether the report's figures are those of these very files."""
    quality = Quality.of(report)
    return quality is not None and quality.digest == _digest(folder)


def _measure(folder: Path, model: Any, base: Source | None, tokenizer: Any, report: Report, checks: Checks) -> Quality:
    try:
        quality = measure(model, base, checks.text, tokenizer, report, checks.options)
    except UnsupportedError as error:
        quality = Quality(text=str(error).rstrip("."))
    # Text reaches neither every expert nor a vision tower. Infinities can be meant, as the bounds of a clip.
    tensors = open_files(folder / name for name in contents.shards(folder)).values()
    quality.finite &= not any(tensor.read_once().isnan().any() for tensor in tensors if tensor.dtype in FLOATS)
    quality.digest = _digest(folder)
    return quality


def _digest(folder: Path) -> str:
    total = hashlib.sha256()
    for name in ("config.json", *contents.shards(folder)):
        with (folder / name).open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
