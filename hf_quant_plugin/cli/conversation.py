"""The turns of `hf-quant chat`, and the key-value cache that they share."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from hf_quant_plugin.cli.generators import TimedStreamer, echo
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.modeling.embeddings import language_model, text_config
from hf_quant_plugin.nn.cache_argument import cache_keyword

Turn = dict[str, str]


@dataclass(frozen=True)
class _KeptCache:
    """The cache that the last answer has left."""

    cache: Cache
    #: The tokens whose keys and values the cache holds.
    tokens: list[int]
    #: The length of the prompt with which the cache was begun.
    first_prompt_length: int


class Conversation:
    """A chat with a model. Each turn reuses the cache of the one before, where that gives the same answer.

    `sampling` holds further arguments for `generate`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        max_new_tokens: int,
        **sampling: Any,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.max_new_tokens = max_new_tokens
        self.sampling = sampling
        self.system_turns = [{"role": "system", "content": system}] if system else []
        self.context_length = getattr(text_config(model), "max_position_embeddings", None) or torch.inf
        self.turns: list[Turn] = []
        self._kept: _KeptCache | None = None
        self._cache_keyword = cache_keyword(language_model(model).forward)

    def answer(self, message: str) -> None:
        """Print the answer to a message as it is written. After Ctrl-C, the chat goes on from what was shown."""
        turns, ids = self._turns_that_fit([*self.turns, {"role": "user", "content": message}])
        arguments = dict(self.sampling)
        first_prompt_length = len(ids)
        if self._kept is not None and self._can_continue(self._kept, ids):
            arguments[self._cache_keyword] = self._kept.cache
            first_prompt_length = self._kept.first_prompt_length
        # `generate` changes the cache, so an answer that is interrupted leaves none.
        self._kept = None
        inputs = torch.tensor([ids], device=self.model.device)
        streamer = TimedStreamer(self.tokenizer, echo)
        try:
            output = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(self.max_new_tokens, self.context_length - len(ids)),
                streamer=streamer,
                return_dict_in_generate=True,
                **arguments,
            )
        except KeyboardInterrupt:
            streamer.end()
        else:
            if not (self.model.config.is_encoder_decoder or self.model.generation_config.cache_implementation):
                cache = getattr(output, self._cache_keyword, None)
                self._kept = _KeptCache(cache, output.sequences[0, :-1].tolist(), first_prompt_length)
        self.turns = [*turns, {"role": "assistant", "content": streamer.text}]

    def _can_continue(self, kept: _KeptCache, ids: list[int]) -> bool:
        """Whether generating from the kept cache gives the same answer as reading the prompt `ids` anew."""
        # Recurrent layers go on from their state only one token at a time.
        if type(kept.cache) is not DynamicCache or any(kept.cache.is_linear):
            return False
        # A chat template may rewrite earlier turns.
        if ids[:-1][: len(kept.tokens)] != kept.tokens:
            return False
        return not any(kept.first_prompt_length <= length < len(ids) for length in _rope_switches(self.model))

    def _turns_that_fit(self, turns: list[Turn]) -> tuple[list[Turn], list[int]]:
        """The latest turns that leave room for an answer in the context, and the tokens of their prompt."""
        room = self.context_length - min(self.max_new_tokens, self.context_length / 4)
        for start in range(0, len(turns), 2):
            chat = [*self.system_turns, *turns[start:]]
            ids = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
            if len(ids) <= room:
                if start:
                    say(
                        f"The context of {self.context_length:,} tokens is full, so the first {start} messages are "
                        "forgotten."
                    )
                return turns[start:], ids
        raise DataError(f"The message has {len(ids):,} tokens, and there is room for {room:,.0f}. Shorten it.")


def _rope_switches(model: PreTrainedModel) -> list[int]:
    """The lengths past which LongRoPE rotates every position by other factors, so that cached keys no longer fit."""
    config = text_config(model)
    if config is None:
        return []
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    return [
        settings.get("original_max_position_embeddings", config.max_position_embeddings)
        for settings in by_layer_type or [rope]
        if settings.get("rope_type") == "longrope"
    ]
