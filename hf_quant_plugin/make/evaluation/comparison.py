"""The function `evaluate`: opening the models that a user names, and finding their base model."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, TypeAlias, overload

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.provenance import Provenance, find_base
from hf_quant_plugin.checkpoint.quality import Quality, check_limit_applies
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.errors import FallbackWarning, HfQuantError
from hf_quant_plugin.loading.history import possible_sources, provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.loading.streaming import StreamedModel, open_streamed
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.evaluation.harness import Harness, Runnable
from hf_quant_plugin.make.evaluation.measure import Subject, measure
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.utils.memory import host_by_default
from hf_quant_plugin.utils.wording import some

#: A model as `evaluate` takes it: a Hub id, a folder, a GGUF file or a model in memory.
Model: TypeAlias = str | PathLike[str] | nn.Module


@overload
def evaluate(checkpoint: list[Any], base_model: Model | None = None, **options: Any) -> list[Quality]: ...
@overload
def evaluate(checkpoint: Model, base_model: Model | None = None, **options: Any) -> Quality: ...
def evaluate(  # type: ignore[misc]
    checkpoint: Model | list[Model],
    base_model: Model | None = None,
    *,
    dataset: Any = None,
    text_column: str | None = None,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | str | PathLike[str] | None = None,
    num_samples: int | None = None,
    max_length: int | None = None,
    tasks: str | Sequence[str] | None = None,
    task_limit: int | None = None,
    task_shots: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Quality | list[Quality]:
    """Measure how closely a checkpoint follows its base model, in float32 and by the measure that suits its task.

    The result is a `Quality`. For a list of checkpoints it is a list of those, which were all measured on the same
    tokens, with the base model run once.

    Args:
        checkpoint: A Hub id, a folder, a GGUF file or a model in memory, or a list of these. Files are read one block
            at a time.
        base_model: The dense model, in any of those forms. Default: the one that the reports or the cards name.
        dataset: The data to measure on, in any form that `quantize` takes. Default: a few built-in passages.
        text_column: The column of `dataset` that holds the text. Default: found by name or content.
        tokenizer: The tokenizer, or its folder or Hub id. Default: the checkpoint's, or for a list the base model's.
        num_samples: The number of rows. Default: 16, or 128 for a model with one result per row.
        max_length: Rows are cut to this many tokens. Default: 512.
        tasks: The tasks of lm-evaluation-harness to score each model on, by name or as YAML files. The scores are in
            the result's `task_scores`. Each model is then loaded whole, one after the other.
        task_limit: Use only the first so many questions of each task. Default: all.
        task_shots: The number of solved examples before each question. Default: the task's.
        device: Where to compute. Default: the fastest device with room, or where a model in memory is.
        progress: Whether to show progress on standard error.
        revision: The branch, tag or commit of a single checkpoint on the Hub.
        token: The token for the Hub. Default: HF_TOKEN, or that of `hf auth login`.
        trust_remote_code: Run the Python code that comes with the models.
    """
    options = Options(
        dataset,
        text_column=text_column,
        tokenizer=tokenizer,
        num_samples=num_samples,
        max_length=max_length,
        device=device,
        progress=progress,
    )
    harness = Harness(tasks=tasks, task_limit=task_limit, task_shots=task_shots)
    is_list = isinstance(checkpoint, list | tuple)
    models: Any = checkpoint if is_list else [checkpoint]
    access = {"token": token, "trust_remote_code": trust_remote_code}
    qualities = Comparison(models, base_model, revision, access).run(options, harness)
    return qualities if is_list else qualities[0]


class Comparison:
    """Models that have been opened, and the one base model that they are measured against.

    `access` has the arguments with which checkpoints are opened.
    """

    @host_by_default()
    def __init__(
        self, models: Sequence[Model], base_model: Model | None, revision: str | None, access: dict[str, Any]
    ) -> None:
        if not models:
            raise HfQuantError("There is nothing to measure. Name at least one checkpoint.")
        if revision is not None and len(models) > 1:
            raise HfQuantError("--revision (revision) is for a single checkpoint. Download the others, and name those.")
        self._origins = [_origin_of(model, base_model is None, revision, access) for model in models]
        #: The checkpoint of the base model, even if the base model was given in memory.
        self.base_source: CheckpointSource | None
        self.base: Runnable | None
        if isinstance(base_model, nn.Module):
            self.base, self.base_source = base_model, next(possible_sources(base_model, access), None)
        elif base_model is not None:
            self.base = self.base_source = with_adapter(CheckpointSource.of(base_model, **access))
        else:
            self.base = self.base_source = _shared_base(self._origins)
        self.subjects = [self._open(model, origin) for model, origin in zip(models, self._origins, strict=True)]

    @property
    def sources(self) -> list[CheckpointSource]:
        """The checkpoints of those models that were not given in memory."""
        return [subject.origin for subject in self.subjects if isinstance(subject.origin, CheckpointSource)]

    def _open(self, model: Model, origin: Provenance) -> Subject:
        if isinstance(model, nn.Module):
            return Subject(model, StreamedModel(model), origin.report)
        assert origin.source is not None
        source = replace(origin.source, fallback=self.base_source)
        return Subject(source, open_streamed(source), origin.report)

    @host_by_default()
    def run(self, options: Options, harness: Harness, max_kl: float | None = None) -> list[Quality]:
        """The quality of each model. A `max_kl` that could not be applied to the results is refused first."""
        first = self._origins[0]
        # Several models must read the same tokens, and their base is the one that they have in common.
        sources = [first.source, self.base_source] if len(self._origins) == 1 else [self.base_source, first.source]
        source = sources[0] or sources[1]
        check_limit_applies(max_kl, Task.of(self.subjects[0].opened.model, source).kind, self.base is not None)
        if self.base is None:
            is_changed = first.report is not None and first.report.weights_changed
            cause = ", as the weights were changed after loading" if is_changed else ""
            remedy = "name it with --base-model (base_model=...)"
            message = f"The base model is unknown{cause}, so there is no KL; {remedy}."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        tokenizer = find_tokenizer(first.tokenizer if options.tokenizer is None else options.tokenizer, *sources)
        rows, length = options.num_samples, options.max_length
        data = EvaluationData(options.dataset, None, rows, length, options.text_column, source)
        return measure(self.subjects, self.base, data, tokenizer, options, harness)


def _origin_of(model: Model, wants_base: bool, revision: str | None, access: dict[str, Any]) -> Provenance:
    """The checkpoint and the report of a model, and the base model that they name if that is wanted."""
    if isinstance(model, nn.Module):
        return provenance_of(LazyState.of(model), **access)
    source = CheckpointSource.of(model, revision=revision, **access)
    source.refuse_local_revision("--revision (revision)")
    return Provenance(source, find_base(source) if wants_base else None, source.report())


def _shared_base(origins: list[Provenance]) -> CheckpointSource | None:
    """The base model that the models name, or None if none of them names one. It is an error if they name several."""
    named = {origin.base.name: origin.base for origin in reversed(origins) if origin.base is not None}
    if len(named) > 1:
        raise HfQuantError(
            f"The checkpoints name different base models ({some(reversed(named))}). Choose the one to compare them "
            "with by --base-model (base_model=...)."
        )
    return next(iter(named.values()), None)
