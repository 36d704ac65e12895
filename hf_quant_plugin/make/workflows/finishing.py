"""Making a saved checkpoint fit to publish: complete, measured and described by a card."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.auxiliary import CARD
from hf_quant_plugin.checkpoint.provenance import Provenance, credit
from hf_quant_plugin.checkpoint.quality import DEFAULT_MAX_KL, Quality, check_limit, check_limit_applies
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.checkpoint.tensors import FLOATS
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.loading.streaming import StreamedModel, open_streamed
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.evaluation.harness import Harness
from hf_quant_plugin.make.evaluation.measure import Subject, measure
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.utils.progress import step
from hf_quant_plugin.write.saving.card import model_card
from hf_quant_plugin.write.saving.ownership import has_edited_card
from hf_quant_plugin.write.saving.users_files import write_auxiliary


@dataclass
class Checks:
    """The data that a checkpoint is measured on, and the limit that it must keep to."""

    data: EvaluationData = field(default_factory=EvaluationData)
    #: The limit on the KL from the base model. If it is None, each task has limits of its own.
    max_kl: float | None = None
    #: The run's options, whose tokenizer, device, memory budget and progress setting apply to the measuring too.
    options: Options = field(default_factory=Options)
    #: The tasks that the model is scored on. No limit applies to those scores.
    harness: Harness = field(default_factory=Harness)

    def __post_init__(self) -> None:
        check_limit(self.max_kl)

    def prepare(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
        source: CheckpointSource | None,
        base: CheckpointSource | None,
    ) -> None:
        """Read the data and the tasks, and refuse any check that would fail only after a long run.

        `model` may be on the meta device, and `source` is the checkpoint that it comes from.
        """
        check_limit_applies(self.max_kl, Task.of(model, source).kind, base is not None)
        self.data.source = source
        self.data.check(model, tokenizer)
        self.harness.check(model, tokenizer, base, self.options)

    def fault(self, quality: Quality, pushing: bool) -> str | None:
        """The reason why a model of this quality fails the checks, or None if it passes.

        A push goes ahead with a warning if the model could not be compared with its base, unless a limit is given.
        """
        if not pushing or self.max_kl is not None:
            return quality.fault(self.max_kl)
        if quality.finite and not quality.is_compared:
            message = f"The model goes unchecked against its base: {_why_not_compared(quality)}."
            warnings.warn(message, FallbackWarning, stacklevel=2)
            return None
        return quality.fault(None) or quality.fault(DEFAULT_MAX_KL)


def _why_not_compared(quality: Quality) -> str:
    if not quality.tokens:
        return quality.text
    cause = "its base model is unknown; name it with --base-model (base_model=...)"
    if quality.task == "scores":
        return f"the rows are too few or too alike, or {cause}"
    return cause


def finish(
    checkpoint: CheckpointSource, name: str, provenance: Provenance, checks: Checks | None, tags: Sequence[str] = ()
) -> None:
    """Complete a checkpoint's folder in place, measure it if there are `checks`, and write its report and card.

    The card calls the model `name`.
    """
    folder, base, report = checkpoint.folder, provenance.base, provenance.report
    assert report is not None
    if base is not None:
        report.copied_files = write_auxiliary(folder, base.auxiliary(), replace_copies=False)
        credit(report, base)
    opened = open_streamed(checkpoint)
    if checks is not None:
        if not checks.harness and (earlier := Quality.of(report)) and earlier.task_scores:
            warnings.warn("The model is measured anew, and without --tasks it loses its scores on tasks.", stacklevel=2)
        report.quality = _measure(checkpoint, opened, base, report, checks).model_dump()
    report.save(folder)
    if has_edited_card(folder):
        warnings.warn(f"{CARD} is not a card of ours, or was edited, so it stays as it is.", stacklevel=2)
    model_card.write_card(folder, name, opened.model, provenance, tags)


def _measure(
    checkpoint: CheckpointSource, opened: StreamedModel, base: CheckpointSource | None, report: Report, checks: Checks
) -> Quality:
    """The quality of a checkpoint against its base. If it cannot be measured, the result gives the reason."""
    tokenizer = find_tokenizer(checks.options.tokenizer, checkpoint)
    checks.data.source = checkpoint
    subject = Subject(checkpoint, opened, report)
    try:
        with step("measuring"):
            (quality,) = measure([subject], base, checks.data, tokenizer, checks.options, checks.harness)
    except UnsupportedError as error:
        quality = Quality(text=str(error).rstrip("."))
    # The rows reach neither every expert nor a vision tower, so all tensors are searched for NaN. Infinities are
    # allowed, since they can be meant as the bounds of a clip.
    floats = (tensor for tensor in checkpoint.tensors().values() if tensor.dtype in FLOATS)
    quality.finite &= not any(tensor.read().isnan().any() for tensor in floats)
    quality.digest = checkpoint.digest()
    return quality
