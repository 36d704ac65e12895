"""Replaying each token of `generate` as a CUDA graph, so that Python no longer bounds decoding on a GPU.

The graph is a recording of the model's own forward pass, so nothing is compiled. It is made anew in each call of
`generate`, and compared with the model on one token before it is trusted.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper, wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import PreTrainedModel, StaticCache, StaticLayer

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.kernels.devices import Device, device_for
from hf_quant_plugin.nn.cache_argument import cache_keyword
from hf_quant_plugin.utils.modules import override_forward

#: Every token attends to the whole of a static cache. Past this length, that costs more than the graph saves.
_LONGEST_CACHE = 4096
#: The most that a replay's logits may differ from the model's, relative to their size. Both run the same kernels.
_TOLERANCE = 0.01


class _Unrecordable(Exception):
    """Raised with the reason why a model's tokens cannot be replayed."""


class _Steps:
    """A model's `forward` during one call of `generate`.

    The second call in a row that has the same shapes is recorded, and the later ones are replayed.
    """

    def __init__(self, forward: Callable[..., Any], device: Device, cache: StaticCache) -> None:
        self._forward, self._device, self._cache = forward, device, cache
        self._form: Any = None
        self._replay: Callable[[], None] | None = None
        self._inputs: list[Any] = []
        self._output: Any = None
        self._is_checked = False
        #: Why replaying was given up, if it was.
        self.failure: str | None = None
        # `generate` reads the signature.
        update_wrapper(self, forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = tree_flatten(kwargs)
        if args or self.failure or not any(leaf is self._cache for leaf in leaves):
            return self._forward(*args, **kwargs)
        described = [(leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        # A graph holds the addresses of the cache's tensors, which reordering the batch replaces.
        form = described, tree, id(self._cache.layers[0].keys)
        if form != self._form:
            self._form, self._replay, self._is_checked = form, None, False
            return self._forward(**kwargs)
        try:
            return self._step(leaves, tree)
        except _Unrecordable as reason:
            self.failure = str(reason)
            warnings.warn(f"Tokens are decoded without a CUDA graph: {reason}.", FallbackWarning, stacklevel=2)
            return self._forward(**kwargs)

    def _step(self, leaves: list[Any], tree: Any) -> Any:
        """The model's output for one token, from the graph. On `_Unrecordable`, the cache has not advanced."""
        if self._replay is None:
            self._inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            try:
                self._output, self._replay = self._device.record(
                    lambda: self._forward(**tree_unflatten(self._inputs, tree))
                )
            except RuntimeError as error:
                raise _Unrecordable(f"the model cannot be recorded ({str(error).splitlines()[0][:120]})") from None
            self._replay()
            return self._output
        for own, given in zip(self._inputs, leaves, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        self._replay()
        if not self._is_checked:
            self._check(tree_unflatten(leaves, tree))
        return self._output

    def _check(self, inputs: dict[str, Any]) -> None:
        """Repeat the token that was just replayed with the model itself, and compare their logits."""
        self._take_back_token()
        expected = self._forward(**inputs).logits.float().nan_to_num(0, 0, 0)
        replayed = self._output.logits.float().nan_to_num(0, 0, 0)
        if not (replayed - expected).norm() <= _TOLERANCE * expected.norm():
            self._take_back_token()
            raise _Unrecordable("a replayed token differs from the model's own")
        self._is_checked = True

    def _take_back_token(self) -> None:
        for layer in self._cache.layers:
            layer.cumulative_length.sub_(1)


def use_graphs(model: PreTrainedModel) -> bool:
    """Have a model's `generate` replay its tokens as a graph wherever it can. Returns whether the model allows that."""
    if not _is_recordable(model):
        return False
    generate, keyword, device = model.generate, cache_keyword(model.forward), device_for(model.device)

    @wraps(generate)
    def with_graphs(*args: Any, **kwargs: Any) -> Any:
        if (length := _cache_length(model, args, kwargs, keyword)) is None:
            return generate(*args, **kwargs)
        kwargs[keyword] = cache = StaticCache(config=model.config, max_cache_len=length)
        # With a static cache, transformers would compile the model.
        if kwargs.get("generation_config") is None:
            kwargs["disable_compile"] = True
        else:
            kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
            kwargs["generation_config"].disable_compile = True
        with ExitStack() as undo:
            override_forward(model, steps := _Steps(model.forward, device, cache), undo)
            output = generate(*args, **kwargs)
        if steps.failure:
            del model.generate
        return output

    model.generate = with_graphs
    return True


def _is_recordable(model: PreTrainedModel) -> bool:
    """Whether a model is on one device that has graphs, and keeps all that changes between tokens in tensors there."""
    places = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if places != {model.device} or not device_for(model.device).has_graphs:
        return False
    config = model.config
    if config.is_encoder_decoder or config._attn_implementation not in ("sdpa", "eager"):
        return False
    if not getattr(model, "_can_compile_fullgraph", False) or config.get_text_config() is not config:
        return False
    # Sliding windows count their tokens in Python.
    layers = StaticCache(config=config, max_cache_len=_LONGEST_CACHE).layers
    return all(type(layer) is StaticLayer and torch.is_tensor(layer.cumulative_length) for layer in layers)


def _cache_length(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any], keyword: str) -> int | None:
    """The length of the static cache for a call of `generate`, or None if the call is to run without a graph."""
    ids = args[0] if len(args) == 1 else kwargs.get("input_ids")

    def setting(name: str) -> Any:
        configs = (kwargs.get("generation_config"), model.generation_config)
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    others = ("cache_implementation", "assistant_model", "prompt_lookup_num_tokens", "prefill_chunk_size")
    if ids is None or len(args) > 1 or keyword in kwargs or any(map(setting, others)):
        return None
    if setting("use_cache") is False or (setting("num_beams") or 1) > 1 or setting("max_new_tokens") is None:
        return None
    length = ids.shape[1] + setting("max_new_tokens")
    return length if length <= _LONGEST_CACHE else None
