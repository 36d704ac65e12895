"""From a saved checkpoint to one that may be published: complete, measured and described."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from hf_quant_plugin.checkpoint.auxiliary import CARD
from hf_quant_plugin.checkpoint.copying import write_auxiliary
from hf_quant_plugin.checkpoint.provenance import Provenance, credit
from hf_quant_plugin.checkpoint.quality import DEFAULT_MAX_KL, Quality, check_limit
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import FLOATS
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.loading.streaming import Opened, open_streamed
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.evaluation.measure import measure
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.utils.options import Options
from hf_quant_plugin.write.saving.card import model_card
from hf_quant_plugin.write.saving.ownership import has_edited_card


@dataclass
class Checks:
    """What to measure on, and the limit. With none given, each task has its own."""

    text: EvaluationData = field(default_factory=EvaluationData)
    max_kl: float | None = None
    #: Its device and progress setting apply.
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        check_limit(self.max_kl)

    def fault(self, quality: Quality, pushing: bool) -> str | None:
        if not pushing or self.max_kl is not None:
            return quality.fault(self.max_kl)
        if quality.finite and not quality.is_compared:
            few = "the rows are too few or too alike, or " * (quality.task == "scores")
            unknown = f"{few}its base model is unknown; name it with --base-model (base_model=...)"
            cause = unknown if quality.tokens else quality.text
            warnings.warn(f"The model goes unchecked against its base: {cause}.", FallbackWarning, stacklevel=2)
            return None
        return quality.fault(None) or quality.fault(DEFAULT_MAX_KL)


def finish(
    checkpoint: CheckpointSource, name: str, provenance: Provenance, checks: Checks | None, tags: Sequence[str] = ()
) -> None:
    """Complete the folder in place, measure it if there are `checks`, and write its report and its card.

    The card calls the model `name`.
    """
    folder, base, report = checkpoint.folder, provenance.base, provenance.report
    assert report is not None
    if base is not None:
        report.copied_files = write_auxiliary(folder, base.auxiliary(), replace_copies=False)
        credit(report, base)
    opened = open_streamed(checkpoint)
    if checks is not None:
        report.quality = _measure(checkpoint, opened, base, report, checks).model_dump()
    report.save(folder)
    if has_edited_card(folder):
        warnings.warn(f"{CARD} is not a card of ours, or was edited, so it stays as it is.", stacklevel=2)
    model_card.write_card(folder, name, opened.model, provenance, tags)


def _measure(
    checkpoint: CheckpointSource, opened: Opened, base: CheckpointSource | None, report: Report, checks: Checks
) -> Quality:
    tokenizer, checks.text.source = find_tokenizer(checks.options.tokenizer, checkpoint), checkpoint
    try:
        quality = measure(opened, base, checks.text, tokenizer, report, checks.options)
    except UnsupportedError as error:
        quality = Quality(text=str(error).rstrip("."))
    # Text reaches neither every expert nor a vision tower. Infinities can be meant, as the bounds of a clip.
    floats = (tensor for tensor in checkpoint.tensors().values() if tensor.dtype in FLOATS)
    quality.finite &= not any(tensor.read().isnan().any() for tensor in floats)
    quality.digest = checkpoint.digest()
    return quality
