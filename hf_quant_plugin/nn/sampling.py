"""Faster versions of some logits processors and stopping criteria of transformers, with the very same results."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    StoppingCriteriaList,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.token_choice import OpenTie, Scores

#: A multiple of the number of floats that torch adds up side by side. Dropping that many zeros from the start of a
#: sum leaves each other term in its lane, and so the sum's rounding as it was.
_LANES = 256


def _is_stock(processor: Any, cls: type) -> bool:
    """Whether a processor is exactly of this class of transformers, with that class's own code."""
    return type(processor) is cls and is_known_code(cls.__call__)


def _is_plain(scores: Any) -> bool:
    is_matrix = type(scores) is Tensor and scores.dim() == 2 and not scores.requires_grad
    return is_matrix and scores.is_cpu and scores.dtype == torch.float32


@cache
def _sort_keeps_ties_in_order(size: int) -> bool:
    """Whether `torch.sort` leaves equal scores in their order, which it does not promise, for this many of them."""
    scores = torch.full((1, size), -math.inf, dtype=torch.float32, device="cpu")
    scores[0, :: max(1, size // 61)] = 1.0
    order = torch.sort(scores, descending=False).indices[0, -int(scores.isfinite().sum()) :]
    return bool((order.diff() > 0).all())


def _largest(row: np.ndarray, count: int) -> np.ndarray | None:
    """The indices, in order, of the `count` largest scores and their ties, or None unless those are finite."""
    # The largest of each column bound the wanted scores from below, so that few need to be looked at again.
    columns = min(len(row), max(1024, 8 * count))
    tops = row[: len(row) // columns * columns].reshape(-1, columns).max(0)
    floor = np.partition(tops, -count)[-count]
    if np.isnan(tops).any() or np.isnan(row[-columns:]).any() or not np.isfinite(floor):
        return None
    indices = np.flatnonzero(row >= floor)
    values = row[indices]
    return indices[values >= np.partition(values, -count)[-count]] if np.isfinite(values).all() else None


class TopKThenTopP:
    """The result of a `TopKLogitsWarper` and of any `TopPLogitsWarper` after it, which sorts only the top k scores."""

    def __init__(self, top_k: TopKLogitsWarper, top_p: TopPLogitsWarper | None) -> None:
        self._top_k, self._top_p = top_k, top_p
        #: Whether nothing but the draw of a token reads the result, which may then have an `OpenTie`.
        self.is_only_drawn_from = False

    def _kept(self, row: np.ndarray) -> tuple[np.ndarray, int] | None:
        """The indices of the scores that stay, and how many of the first of those are an open tie.

        The result is None if only the stock code can tell.
        """
        indices, top_p = _largest(row, min(self._top_k.top_k, len(row))), self._top_p
        if indices is None:
            return None
        if top_p is None:
            return indices, 0
        indices = indices[np.argsort(row[indices], kind="stable")]
        values, removed = row[indices], len(row) - len(indices)
        ordered = np.concatenate([np.full(min(removed, _LANES + removed % _LANES), -np.inf, np.float32), values])
        cumulative = torch.from_numpy(ordered).softmax(-1).cumsum(-1)[-len(values) :]
        cut = min(int((cumulative <= 1 - top_p.top_p).sum()), max(0, len(values) - top_p.min_tokens_to_keep))
        if not cut or values[cut - 1] != values[cut] or _sort_keeps_ties_in_order(len(row)):
            return indices[cut:], 0
        return (indices[values >= values[cut]], int((values == values[cut]).sum())) if self.is_only_drawn_from else None

    def _by_stock_code(self, input_ids: Any, scores: Any) -> Tensor:
        scores = self._top_k(input_ids, scores)
        return scores if self._top_p is None else self._top_p(input_ids, scores)

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        if not _is_plain(scores):
            return self._by_stock_code(input_ids, scores)
        rows = scores.numpy()
        result = np.full(rows.shape, -np.inf, np.float32)
        tied: list[int] = []
        for number, row in enumerate(rows):
            if (kept := self._kept(row)) is None:
                return self._by_stock_code(input_ids, scores)
            indices, count = kept
            result[number, indices] = row[indices]
            tied.extend(number * len(row) + indices[:count])
        if not tied:
            return torch.from_numpy(result)
        tie = OpenTie(np.array(tied), partial(self._by_stock_code, input_ids, scores))
        return Scores.of(torch.from_numpy(result), tie)


class _HoldBackEnd:
    """The result of a processor that forbids the end of a text before it has `length` tokens."""

    def __init__(self, stock: Any, length: int) -> None:
        self._stock, self._length = stock, length
        self._ids = stock.eos_token_id.flatten().tolist()

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        if not _is_plain(scores):
            return self._stock(input_ids, scores)
        result = scores.numpy().copy()
        if input_ids.shape[-1] < self._length:
            result[:, [int(token) for token in self._ids if 0 <= token < result.shape[1]]] = -np.inf
        return torch.from_numpy(result)


class _Chain(LogitsProcessorList):
    """A list of processors that all take just the ids and the scores, which it need not inspect for each token."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class _ToScores:
    """The last processor, which lets the choice of a token from the scores take less time."""

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        return Scores.of(scores) if _is_plain(scores) else scores


def faster_processors(processors: LogitsProcessorList, are_kept: bool = True) -> LogitsProcessorList:
    """A list of processors that gives the same scores as this one, in less time.

    Unless the scores `are_kept` for the caller, they have the class `Scores`.
    """
    if not _is_stock(processors, LogitsProcessorList):
        return processors
    faster: list[Callable[..., Tensor]] = []
    waiting = [*processors]
    while waiting:
        processor = waiting.pop(0)
        if _is_stock(processor, TopKLogitsWarper) and processor.filter_value == -math.inf:
            has_top_p = waiting and _is_stock(waiting[0], TopPLogitsWarper) and waiting[0].filter_value == -math.inf
            processor = TopKThenTopP(processor, waiting.pop(0) if has_top_p else None)
        elif _is_stock(processor, MinLengthLogitsProcessor):
            processor = _HoldBackEnd(processor, processor.min_length)
        elif _is_stock(processor, MinNewTokensLengthLogitsProcessor):
            processor = _HoldBackEnd(processor, processor.prompt_length_to_skip + processor.min_new_tokens)
        faster.append(processor)
    if not are_kept:
        if faster and isinstance(faster[-1], TopKThenTopP):
            faster[-1].is_only_drawn_from = True
        faster.append(_ToScores())
    are_known = all(is_known_code(type(processor).__call__) for processor in faster)
    return (_Chain if are_known else LogitsProcessorList)(faster)


class _LengthOrEnd(StoppingCriteriaList):
    """A `MaxLengthCriteria` and any `EosTokenCriteria`, decided without torch while a text is short enough."""

    def __init__(self, criteria: list[Any]) -> None:
        super().__init__(criteria)
        length, *ends = criteria
        # From here on, the stock code stops every text or warns.
        self._limit = min(length.max_length, length.max_position_embeddings or length.max_length)
        self._ends = {token for end in ends for token in end.eos_token_id.flatten().tolist()}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if kwargs or not input_ids.is_cpu or input_ids.shape[1] >= self._limit:
            return super().__call__(input_ids, scores, **kwargs)
        return torch.from_numpy(np.array([token in self._ends for token in input_ids.numpy()[:, -1].tolist()]))


def faster_criteria(criteria: StoppingCriteriaList) -> StoppingCriteriaList:
    """A list of stopping criteria that decides as this one does, in less time if it has only the usual ones."""
    is_usual = _is_stock(criteria, StoppingCriteriaList) and criteria and _is_stock(criteria[0], MaxLengthCriteria)
    return (
        _LengthOrEnd(criteria) if is_usual and all(_is_stock(c, EosTokenCriteria) for c in criteria[1:]) else criteria
    )
