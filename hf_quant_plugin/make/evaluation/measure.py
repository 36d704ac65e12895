"""Measuring checkpoints against their base model."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.kernels.devices.base import grids_of
from hf_quant_plugin.kernels.devices.choice import Choice, for_calibration
from hf_quant_plugin.loading.streaming import StreamedModel, open_streamed
from hf_quant_plugin.make.data.batches import needs_output, to_batches
from hf_quant_plugin.make.evaluation.harness import Harness, Runnable
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.evaluation.scores import Scores, compare_each
from hf_quant_plugin.make.options import ROW_LENGTH, Options
from hf_quant_plugin.make.sequential.answers import generate_answers, with_answers
from hf_quant_plugin.make.sequential.retreat import Attempt, with_retreat
from hf_quant_plugin.modeling.embeddings import text_config
from hf_quant_plugin.modeling.self_rescaling import stop_rescaling
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import kv_cache_scheme_of
from hf_quant_plugin.utils.memory import host_by_default
from hf_quant_plugin.utils.progress import Progress

_FIGURES = ("kl", "perplexity", "base_perplexity", "top1", "correlation", "cosine", "neighbours")


@dataclass(frozen=True)
class Subject:
    """A model that is to be measured."""

    #: The model in memory, or its checkpoint.
    origin: Runnable
    opened: StreamedModel
    #: The report of the run that made the model, which says which rows calibration has seen.
    report: Report | None

    @property
    def name(self) -> str:
        """The model's name in messages."""
        return self.origin.name if isinstance(self.origin, CheckpointSource) else "The model"


def _choose_device(sides: list[StreamedModel], options: Options) -> Choice:
    """The device on which these models are measured. If the first is in memory, they follow it."""
    model = sides[0]
    modules = [module for side in sides for module in side.model.modules()]
    grids = grids_of({module.scheme for module in modules if isinstance(module, PackedModule)})
    grids += set(map(kv_cache_scheme_of, modules))
    return for_calibration(options.device, grids, in_memory=model.model if model.weights is None else None)


@host_by_default()
def measure(
    subjects: Sequence[Subject],
    base: Runnable | None,
    data: EvaluationData,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    options: Options,
    harness: Harness,
) -> list[Quality]:
    """The quality of each model against one base model, on the rows that `data` chooses and on the harness's tasks.

    `UnsupportedError` is raised if the models have no inputs or outputs to measure on.
    """
    models = [subject.opened for subject in subjects]
    model, reference = models[0], None
    if base is not None:
        reference = open_streamed(base) if isinstance(base, CheckpointSource) else StreamedModel(base)
    _check_comparable(subjects, reference)
    sides = [*models, reference] if reference else models
    for opened in sides:
        stop_rescaling(opened.model)
    task = Task.of(model.model, data.source)
    progress = Progress(options.progress)
    rows, phrase = data.choose(model.model, tokenizer, *(subject.report for subject in subjects))
    harness.check(model.model, tokenizer, subjects[0].origin if base is None else base, options)
    choice = _choose_device(sides, options)
    progress.say(f"Measuring on {choice}.")

    def score(attempt: Attempt) -> tuple[list[Scores], list[str]]:
        completed, fallbacks = rows, list[str]()
        if wanted := {index: row for index, row in enumerate(rows) if needs_output(row, model.model)}:
            writer = model if reference is None else reference
            length = data.length or ROW_LENGTH
            answers, fallbacks = generate_answers(
                writer.model, wanted, length, attempt.device, writer.weights, progress
            )
            completed = with_answers(model.model, rows, answers)
        batches = to_batches(completed, model.model, 0) if attempt.is_frugal else to_batches(completed, model.model)
        budget = 0 if attempt.is_frugal else options.memory_budget
        return compare_each(models, reference, batches, attempt.device, progress, budget, task), fallbacks

    (all_scores, fallbacks), _ = with_retreat(choice.device, score)
    if fallbacks:
        phrase += ", without the model's answers"
    for message in fallbacks:
        warnings.warn(message, FallbackWarning, stacklevel=2)
    base_id = base.hub_id if isinstance(base, CheckpointSource) else None
    shared = Quality(task=task.kind, base_model=base_id, rows=len(rows), text=phrase)
    qualities = [shared.model_copy(update=_figures(scores)) for scores in all_scores]
    for subject, quality in zip(subjects, qualities, strict=True):
        quality.task_scores = harness.scores(subject.origin, base, tokenizer, options) if quality.finite else []
    return qualities


def _check_comparable(subjects: Sequence[Subject], base: StreamedModel | None) -> None:
    """Raise unless all models have the vocabulary of the base model, or without one, that of the first model."""
    wanted = getattr(text_config((base or subjects[0].opened).model), "vocab_size", None)
    for subject in subjects:
        if (size := getattr(text_config(subject.opened.model), "vocab_size", None)) != wanted:
            raise HfQuantError(
                f"{subject.name} has a vocabulary of {size} and {'the base model' if base else subjects[0].name} one "
                f"of {wanted}. Name the model that it was made from with --base-model (base_model=...)."
            )


def _figures(scores: Scores) -> dict[str, Any]:
    """The fields of a Quality that come from these scores. A figure that is not finite is left out."""
    figures = {name: getattr(scores, name) for name in _FIGURES}
    kept: dict[str, Any] = {
        name: max(value, 0.0) if name == "kl" else value
        for name, value in figures.items()
        if value is not None and math.isfinite(value)
    }
    finite = all(value is None or name in kept or name == "base_perplexity" for name, value in figures.items())
    return {**kept, "finite": finite, "tokens": scores.tokens}
