"""Measuring a checkpoint against its base model."""

import math
import warnings
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.provenance import Provenance, find_base
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.kernels.devices.base import grids_of
from hf_quant_plugin.kernels.devices.choice import Choice, for_calibration
from hf_quant_plugin.loading.history import possible_sources, provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.loading.streaming import StreamedModel, open_streamed
from hf_quant_plugin.make.data.batches import needs_output, to_batches
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.evaluation.scores import Scores, compare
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
#: A model as `evaluate` takes it: a Hub id, a folder or a model in memory.
Model = str | PathLike[str] | nn.Module


@host_by_default()
def evaluate(
    checkpoint: Model,
    base_model: Model | None = None,
    *,
    dataset: Any = None,
    text_column: str | None = None,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | str | PathLike[str] | None = None,
    num_samples: int | None = None,
    max_length: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Quality:
    """Measure how closely a checkpoint follows its base model, in float32 and by the measure that suits its task.

    Each model is a Hub id, a folder or a model in memory. The first two are read one block at a time. By default
    `base_model` is the one that the checkpoint's report or card names.

    `dataset` takes the same forms as for `quantize`, and defaults to a few built-in passages. Unless `num_samples` and
    `max_length` say otherwise, 16 rows of 512 tokens are used, or 128 rows for a model with one result per row.
    """
    options = Options(
        tokenizer=tokenizer, num_samples=num_samples, max_length=max_length, device=device, progress=progress
    )
    access: dict[str, Any] = {"token": token, "trust_remote_code": trust_remote_code}
    if isinstance(checkpoint, nn.Module):
        found = provenance_of(LazyState.of(checkpoint), **access)
    else:
        source = CheckpointSource.of(checkpoint, revision=revision, **access)
        found = Provenance(source, find_base(source) if base_model is None else None, source.report())

    base: CheckpointSource | nn.Module | None = found.base
    if isinstance(base_model, nn.Module):
        base = base_model
        found.base = next(possible_sources(base_model, access), None)
    elif base_model is not None:
        base = found.base = with_adapter(CheckpointSource.of(base_model, **access))
    elif base is None:
        changed = ""
        if found.report is not None and found.report.weights_changed:
            changed = ", as the weights were changed after loading"
        message = f"The base model is unknown{changed}, so there is no KL; name it with --base-model (base_model=...)."
        warnings.warn(message, FallbackWarning, stacklevel=2)

    if isinstance(checkpoint, nn.Module):
        opened = StreamedModel(checkpoint)
    else:
        opened = open_streamed(replace(source, fallback=found.base))
    tokenizer = find_tokenizer(found.tokenizer if tokenizer is None else tokenizer, found.source, found.base)
    data = EvaluationData(dataset, None, num_samples, max_length, text_column, found.source or found.base)
    return measure(opened, base, data, tokenizer, found.report, options)


def _choose_device(model: StreamedModel, base: StreamedModel | None, options: Options) -> Choice:
    """The device on which a model and its base are measured."""
    modules = [module for side in (model, base) if side is not None for module in side.model.modules()]
    grids = grids_of({module.scheme for module in modules if isinstance(module, PackedModule)})
    grids += set(map(kv_cache_scheme_of, modules))
    return for_calibration(options.device, grids, in_memory=model.model if model.weights is None else None)


@host_by_default()
def measure(
    model: StreamedModel,
    base: CheckpointSource | nn.Module | None,
    data: EvaluationData,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    report: Report | None,
    options: Options,
) -> Quality:
    """The quality of a model against its base model, on the rows that `data` chooses.

    `report` says which rows calibration has seen. `UnsupportedError` is raised if the model has no inputs or outputs to
    measure on.
    """
    reference = None
    if isinstance(base, CheckpointSource):
        reference = open_streamed(base)
    elif base is not None:
        reference = StreamedModel(base)
    if reference is not None:
        sizes = [getattr(text_config(opened.model), "vocab_size", None) for opened in (model, reference)]
        if sizes[0] != sizes[1]:
            raise HfQuantError(
                f"The checkpoint has a vocabulary of {sizes[0]} and the base model one of {sizes[1]}. "
                "Name the model that it was made from with --base-model (base_model=...)."
            )
    for opened in filter(None, (model, reference)):
        stop_rescaling(opened.model)
    task = Task.of(model.model, data.source)
    progress = Progress(options.progress)
    rows, phrase = data.choose(model.model, tokenizer, report)
    choice = _choose_device(model, reference, options)
    progress.say(f"Measuring on {choice}.")

    def score(attempt: Attempt) -> tuple[Scores, list[str]]:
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
        return compare(model, reference, batches, attempt.device, progress, budget, task), fallbacks

    (scores, fallbacks), _ = with_retreat(choice.device, score)
    if fallbacks:
        phrase += ", without the model's answers"
    for message in fallbacks:
        warnings.warn(message, FallbackWarning, stacklevel=2)
    figures = {name: getattr(scores, name) for name in _FIGURES}
    kept: dict[str, Any] = {
        name: max(value, 0.0) if name == "kl" else value
        for name, value in figures.items()
        if value is not None and math.isfinite(value)
    }
    finite = all(value is None or name in kept or name == "base_perplexity" for name, value in figures.items())
    base_id = base.hub_id if isinstance(base, CheckpointSource) else None
    return Quality(
        **kept, task=task.kind, finite=finite, base_model=base_id, tokens=scores.tokens, rows=len(rows), text=phrase
    )
