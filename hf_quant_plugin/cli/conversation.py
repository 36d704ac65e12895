"""The turns of `hf-quant chat`, and the cache that they share."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from hf_quant_plugin.cli.generators import TimedStreamer, echo
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.batches import accepts
from hf_quant_plugin.modeling.embeddings import text_config


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None, max_new_tokens: int, **sampling: Any) -> None:
        self.model, self.tokenizer, self.max_new_tokens, self.sampling = model, tokenizer, max_new_tokens, sampling
        self.opening = [{"role": "system", "content": system}] if system else []
        self.context = getattr(text_config(model), "max_position_embeddings", None) or torch.inf
        self.turns: list[dict[str, str]] = []
        #: The last answer's cache, and the tokens in it.
        self._cached: tuple[Any, list[int]] = None, []
        #: The length of the prompt with which that cache was begun.
        self._first_prompt = 0
        self._cache_name = "cache" if accepts(model, "cache") else "past_key_values"

    def answer(self, message: str) -> None:
        """Print the answer as it is written. Ctrl-C ends it, and the conversation goes on from what was shown."""
        turns, ids = self._fit([*self.turns, {"role": "user", "content": message}])
        (cache, seen), self._cached = self._cached, (None, [])
        # Templates may rewrite earlier turns, and recurrent layers go on from their state only one token at a time.
        goes_on = type(cache) is DynamicCache and ids[:-1][: len(seen)] == seen and not any(cache.is_linear)
        goes_on = goes_on and not any(self._first_prompt <= length < len(ids) for length in _rope_switches(self.model))
        if not goes_on:
            self._first_prompt = len(ids)
        inputs, streamer = torch.tensor([ids], device=self.model.device), TimedStreamer(self.tokenizer, echo)
        try:
            output = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(self.max_new_tokens, self.context - len(ids)),
                streamer=streamer,
                return_dict_in_generate=True,
                **({self._cache_name: cache} if goes_on else {}),
                **self.sampling,
            )
        except KeyboardInterrupt:
            streamer.end()
        else:
            if not (self.model.config.is_encoder_decoder or self.model.generation_config.cache_implementation):
                self._cached = getattr(output, self._cache_name, None), output.sequences[0, :-1].tolist()
        self.turns = [*turns, {"role": "assistant", "content": streamer.text}]

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave room for an answer, and their tokens."""
        room = self.context - min(self.max_new_tokens, self.context / 4)
        for start in range(0, len(turns), 2):
            chat = [*self.opening, *turns[start:]]
            ids = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
            if len(ids) <= room:
                if start:
                    say(f"The context of {self.context:,} tokens is full, so the first {start} messages are forgotten.")
                return turns[start:], ids
        raise DataError(f"The message has {len(ids):,} tokens, and there is room for {room:,.0f}. Shorten it.")


def _rope_switches(model: PreTrainedModel) -> list[int]:
    """The lengths past which LongRoPE rotates every position by other factors, so that cached keys no longer fit."""
    config = text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    return [
        settings.get("original_max_position_embeddings", config.max_position_embeddings)
        for settings in by_layer_type or [rope]
        if settings.get("rope_type") == "longrope"
    ]
