"""Picking the next token faster than torch does, with the same result and the same use of its random generator."""

import threading
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_quant_plugin.kernels import native

#: The layout of `torch.Generator.get_state` on a CPU, up to the words of its Mersenne Twister.
_STATE = np.dtype([("seed", "<u8"), ("left", "<i4"), ("seeded", "<i4"), ("next", "<u8"), ("words", "<u8", 624)])
#: Two threads that read the same state would draw the same numbers.
_drawing = threading.Lock()
#: Two tokens whose draws are closer than this ratio could swap places through rounding.
_NEAR_TIE = 1 + 1e-5


class OpenTie(NamedTuple):
    """Equal scores at the edge of `top_p`, all of which have been kept although the stock code drops some.

    Which ones it drops depends on how torch sorts the whole vocabulary. That is slow, and matters only if one of the
    tied tokens is drawn.
    """

    #: The indices of the tied tokens in the flattened scores.
    indices: np.ndarray
    #: A function that returns the tensor which the stock code would have in place of this one.
    settle: Callable[[], Tensor]


def _exponentials(generator: torch.Generator, indices: np.ndarray, count: int) -> np.ndarray:
    """The numbers at these rising indices of `torch.empty(count).exponential_()`. The generator moves past all."""
    # Each number takes two outputs, and the last number is drawn so that the generator ends after it.
    wanted = indices if indices[-1] == count - 1 else np.append(indices, count - 1)
    outputs = (2 * wanted.astype(np.int64)[:, None] + np.arange(2)).ravel()
    with _drawing:
        saved = generator.get_state()
        state = saved.numpy()[: _STATE.itemsize].view(_STATE)
        words = state["words"][0].astype(np.uint32)
        following = native.extension.pick_outputs(words, 625 - int(state["left"][0]), outputs)
        state["words"], state["next"], state["left"] = words, following, 625 - following
        generator.set_state(saved)
    high, low = outputs.reshape(-1, 2)[: len(indices)].T
    return (-np.log1p(-((high & 0x1FFFFF) << 32 | low) * 2.0**-53)).astype(np.float32)


def _draw(probabilities: np.ndarray, generator: torch.Generator, tie: OpenTie | None = None) -> Tensor | None:
    """The result of `torch.multinomial(probabilities, 1)`, or None unless each row has only a few that are not zero.

    torch divides each probability by an exponential random number, and takes the largest.
    """
    rows, size = probabilities.shape
    indices = np.flatnonzero(probabilities != 0)
    values = probabilities.ravel()[indices]
    starts = np.searchsorted(indices, np.arange(rows + 1) * size)
    if len(indices) > rows * size // 4 or not (np.all((values > 0) & (values <= 1)) and np.diff(starts).all()):
        return None
    exponentials = _exponentials(generator, indices, rows * size)
    draws = values / exponentials
    if tie is not None:
        in_lead = np.concatenate([row * _NEAR_TIE >= row.max() for row in np.split(draws, starts[1:-1])])
        if in_lead.sum() > rows or np.isin(indices[in_lead], tie.indices).any():
            draws = tie.settle().numpy().ravel()[indices] / exponentials
    chosen = [indices[start + draws[start:end].argmax()] % size for start, end in pairwise(starts)]
    return torch.from_numpy(np.array(chosen, np.int64)[:, None])


@cache
def _draws_as_torch_does(size: int) -> bool:
    """Whether `_draw` agrees with this build of torch, which does not promise its method, on rows of this size."""
    ours, theirs = (torch.Generator("cpu").manual_seed(size) for _ in range(2))
    if len(ours.get_state()) < _STATE.itemsize or int(ours.get_state().numpy()[8:12].view("<i4")[0]) != 1:
        return False
    probabilities = torch.zeros(2, size, dtype=torch.float32, device="cpu")
    probabilities[:, 1 :: max(8, size // 500)] = 1e-3
    if (drawn := _draw(probabilities.numpy(), ours)) is None:
        return False
    expected = torch.multinomial(probabilities, 1, generator=theirs)
    return torch.equal(drawn, expected) and torch.equal(ours.get_state(), theirs.get_state())


class Scores(Tensor):
    """The float32 `[batch, vocabulary]` scores of a token on a CPU, whose `argmax` and `multinomial` are faster.

    The loop of `generate` calls those two itself, so this class is the one way to stand in for them.
    """

    tie: OpenTie | None = None

    @classmethod
    def of(cls, scores: Tensor, tie: OpenTie | None = None) -> "Scores":
        """A plain tensor's values in this class."""
        result = scores.as_subclass(cls)
        result.tie = tie
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if len(args) == 1 and type(scores := args[0]) is cls:
                tie = scores.tie
                if func is torch.argmax and kwargs == {"dim": -1} and tie is None:
                    return torch.from_numpy(scores.numpy().argmax(-1).astype(np.int64))
                if func is torch.nn.functional.softmax and kwargs.get("dtype") is None:
                    later = tie and OpenTie(tie.indices, lambda: func(tie.settle(), **kwargs))
                    return cls.of(func(scores, **kwargs), later)
                is_draw = func is torch.multinomial and kwargs == {"num_samples": 1}
                if is_draw and _draws_as_torch_does(scores.shape[1]):
                    drawn = _draw(scores.numpy(), torch.default_generator, tie)
                    if drawn is not None:
                        return drawn
            args, kwargs = tree_map_only(cls, lambda each: each.tie.settle() if each.tie else each, (args, kwargs))
            return func(*args, **kwargs)
