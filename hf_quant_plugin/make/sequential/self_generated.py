"""Self-generated calibration data: text sampled from the model, so that a run needs nothing but the model."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer
from hf_quant_plugin.make.data.batches import Batch, longest_row
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, WeightReader, isolated
from hf_quant_plugin.modeling.can_generate import check_can_generate
from hf_quant_plugin.modeling.embeddings import language_model, text_config
from hf_quant_plugin.utils.memory import free_memory
from hf_quant_plugin.utils.progress import Advance, Progress

# Left alone, a model generates much the same thing each time, so each row starts from a form and a topic.
_TOPICS = (
    *("volcanoes", "the Ottoman Empire", "jazz", "vaccines", "chess", "inflation", "railways", "coral reefs"),
    *("a court case", "bread", "telescopes", "the 1998 World Cup", "Buddhism", "compilers", "a naval battle"),
    *("climate", "opera", "genetics", "elections", "bridges", "a television series", "probability"),
    *("rivers of Africa", "poetry", "databases", "sleep", "castles", "batteries", "a hurricane", "languages"),
    *("farming", "a video game", "cryptography", "medieval trade", "birds", "a famous painter"),
)
_DOCUMENTS = (
    "This encyclopedia article is about {}.\n\n",
    "{}: a history\n\nIn",
    "News: {}\n\n",
    "Abstract. We study {}",
    "Chapter 3\n\nShe had never thought about {} until",
    '"""A Python module about {}."""\n\nimport',
    "// {}\n#include <",
    "# Manual: {}\n\n## Configuration\n\n",
)
_REQUESTS = (
    "Explain {} in detail, with names and dates.",
    "Write a program that has to do with {}.",
    "Make up a maths problem about {}, and solve it step by step.",
    "Schreibe einen Text über {}.",
)
#: The batch size of sampling.
ROWS_AT_ONCE = 32


def generate_rows(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    count: int,
    length: int,
    seed: int,
    device: str | torch.device = "cpu",
    source: WeightReader | None = None,
    progress: Progress | None = None,
) -> list[Batch]:
    """Sample `count` rows of `length` tokens at temperature 1. This holds the whole model in memory."""
    check_can_generate(model)
    length = longest_row(model, length)
    device = torch.device(device)
    prompts = _prompts(model, text_tokenizer(tokenizer), count, random.Random(seed))
    prompts = [prompt[: max(length // 2, 1)] for prompt in prompts]
    rows: list[Tensor] = []
    with (
        generating(model, min(count, ROWS_AT_ONCE) * length, seed, device, source),
        (progress or Progress(False)).stage("Writing calibration text", count * length) as advance,
    ):
        for start in range(0, count, ROWS_AT_ONCE):
            rows += _sample(language_model(model), prompts[start : start + ROWS_AT_ONCE], length, device, advance)
    return [{"input_ids": row[None]} for row in rows]


@contextmanager
def generating(
    model: nn.Module, tokens: int, seed: int, device: torch.device, source: WeightReader | None
) -> Iterator[None]:
    """A context in which the model can generate with a key-value cache of `tokens` tokens.

    On a CPU the weights are widened to float32 if memory allows, since 16-bit products are slow on most CPUs.
    """
    values = sum(p.numel() for p in model.parameters()) + _cache_values_per_token(model) * tokens
    widen = device.type == "cpu" and 5 * values < free_memory(device)
    with isolated(device, seed), LazyWeights(model, device, source, torch.float32 if widen else None):
        yield


def _cache_values_per_token(model: nn.Module) -> int:
    """Roughly how many values the model's key-value cache holds for one token."""
    config = text_config(model)
    layers, width, heads = (
        getattr(config, key, 1) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    return 2 * layers * width * (getattr(config, "num_key_value_heads", None) or heads) // heads


def _prompts(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, count: int, chance: random.Random
) -> list[list[int]]:
    """The token ids of `count` prompts in varied forms and on varied topics. Without a tokenizer they are random."""
    if tokenizer is None:
        config = text_config(model)
        assert config is not None  # a model that can generate has one
        start = [config.bos_token_id] if isinstance(getattr(config, "bos_token_id", None), int) else []
        return [[*start, chance.randrange(config.vocab_size * 9 // 10)] for _ in range(count)]
    topics = chance.sample(_TOPICS, len(_TOPICS))
    forms = _DOCUMENTS + _REQUESTS
    prompts = []
    for index in range(count):
        form = forms[(index + index // len(topics)) % len(forms)]
        text = form.format(topics[index % len(topics)])
        as_chat = form in _REQUESTS and bool(getattr(tokenizer, "chat_template", None))
        if as_chat:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        prompts.append(tokenizer(text, add_special_tokens=not as_chat)["input_ids"])
    return prompts


def _sample(
    model: PreTrainedModel, prompts: list[list[int]], length: int, device: torch.device, advance: Advance
) -> list[Tensor]:
    """One row of `length` token ids for each prompt: the prompt, continued by sampling from the model."""
    if model.config.is_encoder_decoder or hasattr(model.config, "canvas_length"):
        return [_answer_prompt(model, prompt, length, device, advance) for prompt in prompts]

    # All rows start at the length of the shortest prompt, and the rest of each is forced. So nothing is padded.
    def follow_prompts(ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.nan_to_num()
        position = ids.shape[1]
        for row, prompt in enumerate(prompts):
            if position < len(prompt):
                scores[row] = -torch.inf
                scores[row, prompt[position]] = 0
        advance(len(prompts))
        return scores

    start = torch.tensor([prompt[: min(map(len, prompts))] for prompt in prompts], device=device)
    if start.shape[1] >= length:
        return list(start.cpu())
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1}
    generated = model.generate(
        start,
        attention_mask=torch.ones_like(start),
        max_new_tokens=length - start.shape[1],
        do_sample=True,
        use_cache=True,
        eos_token_id=None,  # after one document or turn, the next begins
        logits_processor=LogitsProcessorList([follow_prompts]),
        return_dict_in_generate=False,
        **plain,
    )
    return list(generated.cpu())


def _answer_prompt(
    model: PreTrainedModel, prompt: list[int], length: int, device: torch.device, advance: Advance
) -> Tensor:
    """One row from a model that answers a prompt instead of continuing it: an encoder-decoder or a diffusion model.

    Such models have their own ways to sample, so the prompt cannot be forced token by token.
    """
    ids = torch.tensor([prompt], device=device)
    sampling = {"do_sample": True} if model.config.is_encoder_decoder else {}
    output = model.generate(input_ids=ids, max_new_tokens=length, **sampling)
    generated = getattr(output, "sequences", output)[0]
    advance(length)
    if model.config.is_encoder_decoder:
        generated = torch.cat([ids[0], generated[1:]])
    return generated[:length].cpu()
