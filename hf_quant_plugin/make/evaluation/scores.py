"""Computing a model's KL divergence, perplexity and agreement against its base model, in float32 and block by block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, pad
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.errors import CheckpointError, DataError, HfQuantError
from hf_quant_plugin.kernels.devices import device_for, widen
from hf_quant_plugin.kernels.devices.choice import held_device
from hf_quant_plugin.loading.streaming import StreamedModel
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, call, count_tokens, probes
from hf_quant_plugin.make.evaluation import agreement
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, evicting, isolated
from hf_quant_plugin.make.sequential.replay import on_entry
from hf_quant_plugin.make.sequential.sequential_pass import SequentialPass
from hf_quant_plugin.make.sequential.spill import Spill
from hf_quant_plugin.modeling.blocks import find_blocks
from hf_quant_plugin.modeling.embeddings import head_of, language_model
from hf_quant_plugin.utils.progress import Progress

#: Logits are scored this many at a time, which bounds the temporaries.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Scores:
    """A model's figures against its base model, as means over all predictions.

    A figure that cannot be measured is None. A model whose output is not finite gives NaN.
    """

    #: The KL divergence from the base model's distribution to this one's, in nats.
    kl: float | None
    perplexity: float | None
    base_perplexity: float | None
    #: The share of predictions in which both models rank the same token or label first.
    top1: float | None
    tokens: int
    #: The correlation of the two models' scores or logits over the rows.
    correlation: float | None = None
    #: The mean cosine similarity of the two models' embeddings.
    cosine: float | None = None
    #: The share of each embedding's nearest neighbours on which the models agree.
    neighbours: float | None = None


def compare_each(
    models: Sequence[nn.Module | StreamedModel],
    base: nn.Module | StreamedModel | None,
    batches: Sequence[Batch],
    device: str | torch.device | None = None,
    progress: Progress | bool | None = None,
    memory_budget: int | None = None,
    task: Task | None = None,
) -> list[Scores]:
    """The scores of each model against one base model on these batches.

    The base model runs once, beside the first model, and its outputs wait for the others in temporary files. So do
    activations past `memory_budget` bytes. Perplexity is given only for models that predict the next token. Their last
    position has no label, and is not scored.
    """
    if not batches:
        raise DataError("There is no text to evaluate on. Give a data set with at least one row.")
    first, *others = map(_streamed, models)
    device = torch.device(device or held_device(first.model))
    run = partial(
        _run,
        batches=batches,
        device=device,
        progress=progress if isinstance(progress, Progress) else Progress(bool(progress)),
        budget=device_for(device).activation_budget() if memory_budget is None else memory_budget,
        task=task or Task.of(first.model),
    )
    if base is None:
        return [run([side]) for side in (first, *others)]
    if not others:
        return [run([first, _streamed(base)])]
    with TemporaryDirectory(prefix="hf-quant-base-", ignore_cleanup_errors=True) as folder:
        kept = _KeptOutputs(Path(folder))
        return [run([first, _streamed(base)], kept=kept), *(run([side], kept=kept) for side in others)]


def _streamed(model: nn.Module | StreamedModel) -> StreamedModel:
    return model if isinstance(model, StreamedModel) else StreamedModel(model)


@dataclass(frozen=True)
class _KeptOutputs:
    """A folder with the base model's output for each batch."""

    folder: Path

    def write(self, number: int, output: Tensor) -> None:
        """Keep the output for the batch of this number."""
        try:
            save_file({"output": output.contiguous()}, self.folder / str(number))
        except (OSError, SafetensorError) as error:
            raise HfQuantError(
                f"The base model's outputs cannot be kept in {self.folder.parent} ({error}). Set TMPDIR to a folder "
                "with more room, or lower --num-samples (num_samples)."
            ) from None

    def read(self, number: int, device: torch.device) -> Tensor:
        """The output for the batch of this number."""
        return load_file(self.folder / str(number))["output"].to(device)


def _run(
    sides: list[StreamedModel],
    batches: Sequence[Batch],
    device: torch.device,
    progress: Progress,
    budget: int,
    task: Task,
    kept: _KeptOutputs | None = None,
) -> Scores:
    """The scores of the first of `sides`. The second is the base model, if that is to be run.

    `kept` gets the outputs of a base model that is run, and otherwise supplies them.
    """
    count = len(sides) if kept is None else 2
    totals = _RowTotals(task) if task.scores_rows else _TokenTotals(language_model(sides[0].model), count)
    with ExitStack() as stack:
        stack.enter_context(isolated(device, seed=0))
        spill = stack.enter_context(Spill(budget))
        # A model that is compared with itself can be open only once.
        distinct = {id(side.model): side for side in sides}
        passes = [_ModelPass(side, task, batches, device, spill, stack) for side in distinct.values()]
        advance = stack.enter_context(progress.stage("Evaluating", sum(len(one.pause_points) for one in passes)))
        for one in passes:
            for _ in one.sequential:
                advance(1)
        for number, *logits in _outputs_by_batch(passes, len(batches)):
            if len(passes) < len(sides):  # the model is its own base
                logits.append(logits[0])
            if kept is not None and len(sides) == 1:
                logits.append(kept.read(number, logits[0].device))
            elif kept is not None:
                kept.write(number, logits[1])
            totals.add(batches[number], logits)
            del logits
    return totals.scores()


def _predicts_next_token(model: PreTrainedModel) -> bool:
    config = getattr(model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False) or hasattr(config, "canvas_length"):
        return False
    return bool(model.can_generate())


class _ModelPass:
    """One model's sequential pass, which leaves the batches waiting before the head, or else before the last block."""

    def __init__(
        self,
        side: StreamedModel,
        task: Task,
        batches: Sequence[Batch],
        device: torch.device,
        spill: Spill,
        stack: ExitStack,
    ):
        self.lazy_weights = lazy_weights = stack.enter_context(LazyWeights(side.model, device, side.weights))
        self.task = task
        #: The outputs of the batches that have run to their end, by the batch's number.
        self.logits: dict[int, Tensor] = {}
        blocks = list(find_blocks(side.model).values())
        head = head_of(side.model)
        order: dict[nn.Module, None] = {}
        places = list(blocks)
        if isinstance(head, nn.Module):
            places.append(head)
        if not places:
            places.append(side.model)
        with on_entry(places, lambda module, *_: order.setdefault(module)), evicting(lazy_weights, blocks):
            for probe in probes(batches):
                self._predict(probe)
        lazy_weights.evict()
        self.pause_points = list(order)

        def forward(number: int) -> None:
            self.logits[number] = self._predict(batches[number])

        self.sequential = stack.enter_context(
            SequentialPass(lazy_weights, self.pause_points, range(len(batches)), forward, spill)
        )

    def _predict(self, batch: Batch) -> Tensor:
        """The model's output for a batch, as its task defines it: logits, scores or pooled vectors."""
        model = self.lazy_weights.model
        is_causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
        output = call(model.base_model if self.task.steps else model, batch, self.lazy_weights.device)  # type: ignore[arg-type]
        return self.task.output(output, batch.get("attention_mask"), is_causal)


def _outputs_by_batch(passes: list[_ModelPass], count: int) -> Iterator[tuple[Any, ...]]:
    """The number of each batch, followed by its output in every model. Only one batch's logits exist at a time."""
    waiting = [{run.number: run for run in one.sequential.waiting_runs()} for one in passes]
    for number in range(count):
        for one, runs in zip(passes, waiting, strict=True):
            if number in runs:
                one.sequential.resume(runs[number])
        yield number, *(one.logits.pop(number) for one in passes)


def _unpadded_mask(batch: Batch, outputs: list[Tensor]) -> Tensor:
    """A mask of the positions in the models' outputs that are not padding. Outputs of unequal shapes raise."""
    shape = outputs[0].shape
    if outputs[-1].shape != shape:
        raise CheckpointError(
            f"The model gives {shape[-1]} logits for a token and its base gives {outputs[-1].shape[-1]}, so one was "
            "not made from the other. Name the right base model with --base-model (base_model=...)."
        )
    mask = batch.get("decoder_attention_mask" if "decoder_input_ids" in batch else "attention_mask")
    if mask is not None and mask.shape == shape[:-1]:
        return mask.bool().cpu()
    return torch.ones(shape[:-1], dtype=torch.bool)


class _RowTotals:
    """The accumulator for models that give labels, scores or vectors, which are few enough to keep whole."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.tokens = 0
        self.outputs: list[list[Tensor]] = []

    def add(self, batch: Batch, outputs: list[Tensor]) -> None:
        """Keep one batch's `outputs`: the model's, then the base model's if there is one."""
        kept = _unpadded_mask(batch, outputs)
        self.outputs.append([output.cpu()[kept] for output in outputs])
        self.tokens += count_tokens(batch) or len(outputs[0])

    def scores(self) -> Scores:
        """The figures that suit the task, over all rows added so far."""
        # The labels of question answering are positions, of which short rows have fewer.
        width = max(outputs[0].shape[1] for outputs in self.outputs)
        padded = [[pad(o, (0, width - o.shape[1]), value=-torch.inf) for o in outputs] for outputs in self.outputs]
        own, *others = (torch.cat(side).double() for side in zip(*padded, strict=True))
        if not all(outputs[0].isfinite().all() for outputs in self.outputs):
            return Scores(torch.nan, None, None, None, self.tokens)
        blank = Scores(None, None, None, None, self.tokens)
        if not others:
            return blank
        (base,) = others
        if self.task.kind == "scores":
            return replace(blank, correlation=agreement.rank_correlation(own, base))
        if self.task.kind == "embeddings":
            cosine = cosine_similarity(own, base).mean().clamp(max=1).item()
            return replace(blank, cosine=cosine, neighbours=agreement.neighbour_agreement(own, base))
        own_log, base_log = own.log_softmax(-1), base.log_softmax(-1)
        labels = base.argmax(-1)
        kl = (base_log.exp() * (base_log - own_log)).nansum(-1).mean().item()
        # If the base gives every row the same label, so may a model that reads nothing.
        top1 = (own.argmax(-1) == labels).double().mean().item() if len(labels.unique()) > 1 else None
        centred = [
            (side - side.where(side.isfinite(), torch.nan).nanmean(-1, True)).nan_to_num(0, 0, 0)
            for side in (own, base)
        ]
        return replace(blank, kl=kl, top1=top1, correlation=agreement.correlation(*centred))


class _TokenTotals:
    """The accumulator for models that give a distribution over tokens, of which only running sums are kept."""

    def __init__(self, model: PreTrainedModel, model_count: int) -> None:
        self.next_token = _predicts_next_token(model)
        self.config = getattr(model, "config", None)
        self.tokens = 0
        self.kl = 0.0
        #: The number of positions at which both models rank the same token first.
        self.agreed = 0.0
        #: Each model's summed negative log-likelihood of the next token.
        self.log_losses = [0.0] * model_count

    def add(self, batch: Batch, logits: list[Tensor]) -> None:
        """Add one batch to the sums. `logits` has the model's, then the base model's if there is one."""
        shape = logits[0].shape
        ids = batch.get("input_ids")
        scored = _unpadded_mask(batch, logits)
        self.next_token &= ids is not None and ids.shape == scored.shape
        labels = None
        if self.next_token and ids is not None:
            next_ids = ids.roll(-1, 1).cpu()
            labels = next_ids.flatten()
            scored = scored & scored.roll(-1, 1)
            scored[:, -1] = False
            if batch.keys() - TEXT_KEYS:
                # No model is asked to predict the tokens that stand for an image or a clip.
                for name in ("image_token_id", "audio_token_id"):
                    if placeholder := getattr(self.config, name, None):
                        scored &= next_ids != placeholder
        for rows in scored.flatten().nonzero().flatten().split(max(_CHUNK // shape[-1], 1)):
            own, *base = logs = [each.flatten(0, -2)[rows].float().log_softmax(-1) for each in logits]
            self.tokens += len(rows)
            if labels is not None:
                for index, log in enumerate(logs):
                    self.log_losses[index] -= widen(log.gather(1, labels[rows, None].to(log.device))).sum().item()
            for wanted in base:
                # Some models forbid tokens outright.
                terms = torch.where(wanted == -torch.inf, 0.0, wanted.exp() * (wanted - own))
                self.kl += widen(terms.sum(1)).sum().item()
                self.agreed += (own.argmax(-1) == wanted.argmax(-1)).sum().item()

    def scores(self) -> Scores:
        """The mean KL divergence, perplexities and top-1 agreement over all tokens added so far."""
        if not self.tokens:
            raise DataError("No row of the text has two tokens, so there is nothing to predict. Give longer rows.")
        means = torch.tensor(self.log_losses, dtype=torch.float64) / self.tokens
        perplexities = means.exp().tolist() if self.next_token else []
        own, base, *_ = [*perplexities, None, None]
        if len(self.log_losses) == 1:
            return Scores(None, own, None, None, self.tokens)
        return Scores(self.kl / self.tokens, own, base, self.agreed / self.tokens, self.tokens)
