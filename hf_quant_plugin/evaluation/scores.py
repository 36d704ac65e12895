"""KL divergence, perplexity and top-1 agreement of a model against its base, in float32 and block by block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.calibration.engine.lazy_weights import LazyWeights, isolated
from hf_quant_plugin.calibration.engine.sequential import SequentialPass
from hf_quant_plugin.calibration.engine.spill import Spill
from hf_quant_plugin.calibration.engine.trace import evicting
from hf_quant_plugin.data.batches import Batch, call, probes
from hf_quant_plugin.errors import CheckpointError, DataError, UnsupportedError
from hf_quant_plugin.loading.streaming import Opened
from hf_quant_plugin.modeling.blocks import find_blocks
from hf_quant_plugin.modeling.replay import on_entry
from hf_quant_plugin.modeling.vocabulary import head_of, language_model
from hf_quant_plugin.utils.memory import default_budget
from hf_quant_plugin.utils.progress import Progress

#: Logits are scored this many at a time, which bounds the temporaries.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Scores:
    """Means over the predictions. What cannot be measured is None, and a model that is not finite gives NaN."""

    #: From the base model's distribution to this one's, in nats.
    kl: float | None
    perplexity: float | None
    base_perplexity: float | None
    top1: float | None
    tokens: int


def compare(
    model: nn.Module | Opened,
    base: nn.Module | Opened | None,
    batches: Sequence[Batch],
    device: str | torch.device | None = None,
    progress: Progress | bool | None = None,
    memory_budget: int | None = None,
) -> Scores:
    """Perplexity is for models that predict the next token. Their last position has no label, and is not scored.

    Activations past `memory_budget` bytes, for both models together, go to temporary files.
    """
    if not batches:
        raise DataError("There is no text to evaluate on. Give a data set with at least one row.")
    sides = [side if isinstance(side, Opened) else Opened(side) for side in (model, base) if side is not None]
    held = (tensor.device for tensor in sides[0].model.parameters() if not tensor.is_meta)
    device = torch.device(device or next(held, "cpu"))
    progress = progress if isinstance(progress, Progress) else Progress(bool(progress))
    totals = _Totals(_predicts_next_token(language_model(sides[0].model)), len(sides))
    with ExitStack() as stack:
        stack.enter_context(isolated(device, seed=0))
        spill = stack.enter_context(Spill(default_budget(device) if memory_budget is None else memory_budget))
        # A model that is compared with itself can be open only once.
        distinct = {id(side.model): side for side in sides}
        passes = [_Pass(side, batches, device, spill, stack) for side in distinct.values()]
        advance = stack.enter_context(progress.stage("Evaluating", sum(len(one.pause_points) for one in passes)))
        for one in passes:
            for _ in one.sequential:
                advance(1)
        for number, *logits in _together(passes, len(batches)):
            totals.add(batches[number], logits * (len(sides) // len(passes)))
            del logits
    return totals.scores()


def _predicts_next_token(model: Any) -> bool:
    config = getattr(model, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", False) or hasattr(config, "canvas_length"):
        return False
    return bool(model.can_generate())


class _Pass:
    """One model and its sequential pass, which leaves the batches before the head, or before the last block."""

    def __init__(self, side: Opened, batches: Sequence[Batch], device: torch.device, spill: Spill, stack: ExitStack):
        self.lazy_weights = lazy_weights = stack.enter_context(LazyWeights(side.model, device, side.weights))
        self.logits: dict[int, Tensor] = {}
        blocks = list(find_blocks(side.model).values())
        head = head_of(side.model)
        order: dict[nn.Module, None] = {}
        places = [*blocks, *([head] if isinstance(head, nn.Module) else [])] or [side.model]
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
        model = self.lazy_weights.model
        logits = getattr(call(model, batch, self.lazy_weights.device), "logits", None)
        if not isinstance(logits, Tensor):
            raise UnsupportedError(f"{type(model).__name__} gives no logits, so it has no predictions to compare.")
        return logits


def _together(passes: list[_Pass], count: int) -> Iterator[tuple[Any, ...]]:
    """Each batch's number and its logits in every model. Only one batch's logits exist at a time."""
    waiting = [{task.number: task for task in one.sequential.tasks()} for one in passes]
    for number in range(count):
        for one, tasks in zip(passes, waiting, strict=True):
            if number in tasks:
                one.sequential.resume(tasks[number])
        yield number, *(one.logits.pop(number) for one in passes)


class _Totals:
    def __init__(self, next_token: bool, models: int) -> None:
        self.next_token, self.tokens = next_token, 0
        self.kl, self.agreed, self.surprise = 0.0, 0.0, [0.0] * models

    def add(self, batch: Batch, logits: list[Tensor]) -> None:
        """`logits` are the model's, then the base's if there is one."""
        shape, ids = logits[0].shape, batch.get("input_ids")
        if logits[-1].shape != shape:
            raise CheckpointError(
                f"The model gives {shape[-1]} logits for a token and its base gives {logits[-1].shape[-1]}, so one was "
                "not made from the other. Name the right base model."
            )
        scored = torch.ones(shape[:-1], dtype=torch.bool)
        if (mask := batch.get("attention_mask")) is not None and mask.shape == scored.shape:
            scored = mask.bool().cpu()
        self.next_token &= ids is not None and ids.shape == scored.shape
        if self.next_token:
            scored = scored & scored.roll(-1, 1)
            scored[:, -1] = False
        labels = ids.roll(-1, 1).flatten().cpu() if self.next_token and ids is not None else None
        for rows in scored.flatten().nonzero().flatten().split(max(_CHUNK // shape[-1], 1)):
            own, *base = logs = [each.flatten(0, -2)[rows].float().log_softmax(-1) for each in logits]
            self.tokens += len(rows)
            if labels is not None:
                for index, log in enumerate(logs):
                    self.surprise[index] -= log.gather(1, labels[rows, None].to(log.device)).double().sum().item()
            for wanted in base:
                # Some models forbid tokens outright.
                terms = torch.where(wanted == -torch.inf, 0.0, wanted.exp() * (wanted - own))
                self.kl += terms.sum(1).double().sum().item()
                self.agreed += (own.argmax(-1) == wanted.argmax(-1)).sum().item()

    def scores(self) -> Scores:
        if not self.tokens:
            raise DataError("No row of the text has two tokens, so there is nothing to predict. Give longer rows.")
        means = torch.tensor(self.surprise, dtype=torch.float64) / self.tokens
        perplexities = means.exp().tolist() if self.next_token else []
        own, base, *_ = [*perplexities, None, None]
        if len(self.surprise) == 1:
            return Scores(None, own, None, None, self.tokens)
        return Scores(self.kl / self.tokens, own, base, self.agreed / self.tokens, self.tokens)
