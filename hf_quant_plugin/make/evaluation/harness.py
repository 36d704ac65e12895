"""Scoring a model and its base model on the tasks of lm-evaluation-harness, which is imported only when it is used."""

import copy
import gc
import io
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from statistics import fmean, stdev
from typing import Any, NamedTuple, TypeAlias, Unpack

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.task_scores import TaskScore
from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer
from hf_quant_plugin.errors import DataError, HfQuantError
from hf_quant_plugin.kernels.devices import CPU, device_for
from hf_quant_plugin.loading.auto import load_source
from hf_quant_plugin.loading.device_choice import device_to_run, schemes_and_bytes
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.options.declaration import checked_values, options_in
from hf_quant_plugin.make.options.pushing import TaskOptions
from hf_quant_plugin.modeling.model_inputs import reads_text
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.wording import hub_id, size_text

#: A model that is to be run whole: one in memory, or a checkpoint to load.
Runnable: TypeAlias = nn.Module | CheckpointSource
_Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin | None
#: The harness's own default seed for choosing the solved examples.
_SHOTS_SEED = 1234
#: The number of resamplings for the standard error of a metric that is not a mean.
_RESAMPLINGS = 1000


class _Result(NamedTuple):
    """One model's result for one metric of one task."""

    score: TaskScore
    higher_is_better: bool | None
    #: The value for each question, if the score is their mean.
    values: list[float] | None


#: One model's results, by the names of the task and of the metric.
_Results: TypeAlias = dict[tuple[str, str], _Result]


class Harness:
    """The tasks that the options name. The object is false if they name none."""

    def __init__(self, **given: Unpack[TaskOptions]) -> None:
        self._values = checked_values(TaskOptions, given)
        if not self and (flags := self.flags):
            raise HfQuantError(f"{flags[0]} needs --tasks (tasks), such as --tasks arc_easy.")
        #: The harness's tasks and groups, once `check` has loaded them.
        self._loaded: Any = None
        #: The base model that was scored last, and its results. Several models are compared with one base.
        self._base: tuple[Runnable, _Results] | None = None
        self._dtype = "auto"

    def __bool__(self) -> bool:
        return self._values["tasks"] is not None

    @property
    def flags(self) -> list[str]:
        """The words of a command line that asks for the same scores."""
        values = self._values | {"tasks": ",".join(self._values["tasks"] or ())}
        return [word for name, option in options_in(TaskOptions).items() for word in option.words(values[name])]

    def check(self, model: nn.Module, tokenizer: _Tokenizer, largest: Runnable | None, options: Options) -> None:
        """Load the tasks and their data, and refuse what could not be scored. `model` may be on the meta device.

        `largest` is the largest model that is going to be run, which is usually the base model.
        """
        if not self or self._loaded is not None:
            return
        if find_spec("lm_eval") is None:
            raise HfQuantError("--tasks (tasks) needs lm-evaluation-harness: pip install lm-eval")
        if not (getattr(model, "can_generate", bool)() and reads_text(model) and text_tokenizer(tokenizer) is not None):
            raise HfQuantError("--tasks (tasks) is for models that write text and have a tokenizer; leave it out.")
        if isinstance(largest, CheckpointSource):
            self._dtype = _dtype_for(largest, options)
        with _output_on_stderr(options.progress):
            self._loaded = _load_tasks(list(self._values["tasks"]))

    def scores(
        self, model: Runnable, base: Runnable | None, tokenizer: _Tokenizer, options: Options
    ) -> list[TaskScore]:
        """The scores of a model, with those of its base model if there is one. `check` must have been called."""
        if not self:
            return []
        if base is not None and not (self._base is not None and _is_same(self._base[0], base)):
            self._base = base, self._run(base, tokenizer, options, "the base model")
        of_base = {} if base is None or self._base is None else self._base[1]
        own = self._run(model, tokenizer, options, "the quantized model")
        return [_beside_base(result, of_base.get(key)) for key, result in own.items()]

    def _run(self, model: Runnable, tokenizer: _Tokenizer, options: Options, title: str) -> _Results:
        """Run the harness on one model. A checkpoint is in memory only during this call."""
        from lm_eval.evaluator import evaluate

        if isinstance(model, CheckpointSource):
            gc.collect()  # The model before this one has cycles.
            device = device_to_run(model, options.device, self._dtype)
            model = load_source(model, dtype=self._dtype, device_map=device.device_map, use_kernels=False)
        runner: Any = model
        Progress(options.progress).say(f"Scoring {title} on the tasks, on {device_for(runner.device)}.")
        for task in self._loaded["tasks"].values():
            shots, own_shots = self._values["task_shots"], task.get_config("num_fewshot")
            # As in the harness, a task that asks for no examples gets none.
            task.set_config("num_fewshot", (own_shots or 0) if shots is None or own_shots == 0 else shots)
            task.set_fewshot_seed(_SHOTS_SEED)
        was_training = runner.training
        with _output_on_stderr(options.progress):
            wrapped = _wrapped(runner, tokenizer)
            output = evaluate(wrapped, self._loaded, self._values["task_limit"], bootstrap_iters=_RESAMPLINGS)
        runner.train(was_training)
        groups = output["group_subtasks"]
        members = {name for names in groups.values() for name in names}
        named = [name for name in (*groups, *self._loaded["tasks"]) if name not in members]
        return {(each.score.task, each.score.metric): each for name in named for each in _results_of(name, output)}


def _wrapped(model: Any, tokenizer: _Tokenizer) -> Any:
    """The model as the harness takes it."""
    from lm_eval.models.huggingface import HFLM

    # The harness warns that it is given a model and not a name, which is no concern of the user's.
    logger = logging.getLogger(HFLM.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        # The harness may give its tokenizer a padding token.
        reader = copy.deepcopy(text_tokenizer(tokenizer))
        return HFLM(model, tokenizer=reader, batch_size=1 if device_for(model.device).is_host else "auto")
    finally:
        logger.disabled = was_disabled


def _is_same(one: Runnable, other: Runnable) -> bool:
    if isinstance(one, CheckpointSource) and isinstance(other, CheckpointSource):
        return one.location == other.location
    return one is other


def _dtype_for(largest: CheckpointSource, options: Options) -> str:
    """The dtype in which all models are scored, given the largest. It raises if that one does not fit in memory.

    On a CPU the dtype is float32 if there is room, since most CPUs multiply 16-bit floats slowly.
    """
    if not device_for(device_to_run(largest, options.device, "auto").device).is_host:
        return "auto"
    free, needed = device_for(CPU).free_memory(), schemes_and_bytes(largest, "auto")[1]
    if needed > free:
        raise HfQuantError(
            f"--tasks (tasks) loads {largest.name} whole, which takes {size_text(needed)}, and {size_text(free)} of "
            "memory is free. Leave it out, or use a larger machine."
        )
    return "float32" if 4 * needed < free else "auto"


def _load_tasks(names: list[str]) -> Any:
    """The harness's tasks and groups of these names or files, with their data read."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager()
    try:
        loaded = manager.load(names)
    except Exception as error:  # A task can fail in its own code, in datasets or in the Hub client.
        raise DataError(
            f"--tasks (tasks) cannot be loaded ({type(error).__name__}: {error!s:.300}). Name a task's YAML file, or "
            "tasks that `lm-eval ls tasks` lists and whose data can be downloaded."
        ) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise DataError(f"The task {name} runs the model's code or reads media. Run it with hf-quant-lm-eval.")
    return loaded


@contextmanager
def _output_on_stderr(shown: bool) -> Iterator[None]:
    """A context in which all that the harness prints goes to standard error, or nowhere. Warnings always show."""
    sink = sys.stderr if shown else io.StringIO()
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(sink), redirect_stderr(sink):
        yield
    for warning in caught:
        warnings.warn(warning.message, stacklevel=1)


def _results_of(name: str, output: dict[str, Any]) -> Iterator[_Result]:
    """The results of a task or a group in the harness's output. A group without a score gives those of its members."""
    figures = {key: value for key, value in output["results"].get(name, {}).items() if "," in key and _is_number(value)}
    if not figures:
        for member in output["group_subtasks"].get(name, ()):
            yield from _results_of(member, output)
    tasks = list(_tasks_in(name, output))
    dataset, dataset_config = _data_of([output["configs"][task] for task in tasks])
    for key, value in figures.items():
        metric, _, filter_name = key.partition(",")
        if metric.endswith("_stderr"):
            continue
        score = TaskScore(
            task=name,
            metric=key.removesuffix(",none"),
            value=value,
            stderr=figures.get(f"{metric}_stderr,{filter_name}"),
            questions=sum(output["n-samples"][task]["effective"] for task in tasks),
            shots=output["n-shot"].get(name),
            dataset=dataset,
            dataset_config=dataset_config,
        )
        values = [row.get(metric) for task in tasks for row in output["samples"][task] if row["filter"] == filter_name]
        is_mean = len(values) > 1 and all(map(_is_number, values)) and math.isclose(fmean(values), value, abs_tol=1e-9)
        yield _Result(score, output["higher_is_better"].get(name, {}).get(metric), values if is_mean else None)


def _data_of(configs: list[dict[str, Any]]) -> tuple[str | None, str | None]:
    """The Hub id of the data that all these tasks read, and the name of its part if they share that too."""
    paths, parts = ({config.get(key) for config in configs} for key in ("dataset_path", "dataset_name"))
    path = hub_id(paths.pop()) if len(paths) == 1 else None
    # A name without an owner, such as "json", stands for local files.
    if path is None or "/" not in path:
        return None, None
    return path, parts.pop() if len(parts) == 1 else None


def _tasks_in(name: str, output: dict[str, Any]) -> Iterator[str]:
    """The names of the tasks in a group, at any depth. A task stands for itself."""
    if name in output["samples"]:
        yield name
    for member in output["group_subtasks"].get(name, ()):
        yield from _tasks_in(member, output)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _beside_base(own: _Result, base: _Result | None) -> TaskScore:
    """A model's score with the base model's, and with the recovery where the two have a meaningful ratio."""
    if base is None:
        return own.score
    score = own.score.model_copy(update={"base_value": base.score.value, "base_stderr": base.score.stderr})
    above, below = (own, base) if own.higher_is_better else (base, own)
    if own.higher_is_better is not None and above.score.value >= 0 and below.score.value > 0:
        score.recovery = above.score.value / below.score.value
        if above.values and below.values:
            # If no answer differs, the estimate is 0, which would claim a certainty that the questions do not give.
            score.recovery_stderr = ratio_error(above.values, below.values) or None
    return score


def ratio_error(above: list[float], below: list[float]) -> float:
    """The standard error of the ratio of two means over the same questions, by the delta method.

    Both models get most questions right or wrong alike, so this is far smaller than their two errors suggest.
    """
    ratio = fmean(above) / fmean(below)
    residuals = [one - ratio * other for one, other in zip(above, below, strict=True)]
    return stdev(residuals) / math.sqrt(len(residuals)) / fmean(below)
