"""Self-written calibration data, for a run that has neither a data set nor a tokenizer that reads the general text."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList, PreTrainedModel

from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import encode
from hf_quant_plugin.kernels import Kernel, select_kernel
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest
from hf_quant_plugin.make.data.batches import Batch, longest_row
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights, WeightReader, isolated
from hf_quant_plugin.modeling.embeddings import language_model, text_config
from hf_quant_plugin.nn.linear import is_conv1d, is_packable
from hf_quant_plugin.utils.modules import override_forward
from hf_quant_plugin.utils.progress import Advance, Progress

#: The batch size of sampling.
ROWS_AT_ONCE = 32


def generate_rows(
    model: nn.Module,
    count: int,
    length: int,
    seed: int,
    device: str | torch.device = "cpu",
    source: WeightReader | None = None,
    progress: Progress | None = None,
) -> list[Batch]:
    """Sample `count` rows of `length` tokens at temperature 1, from a copy of the model with 8-bit Linears."""
    length = longest_row(model, length)
    device = torch.device(device)
    prompts = [prompt[: max(length // 2, 1)] for prompt in _prompts(model, count, random.Random(seed))]
    rows: list[Tensor] = []
    with (
        isolated(device, seed),
        LazyWeights(model, device, source) as lazy_weights,
        _packed_linears(lazy_weights),
        (progress or Progress(False)).stage("Writing calibration text", count * length) as advance,
    ):
        for start in range(0, count, ROWS_AT_ONCE):
            rows += _sample(language_model(model), prompts[start : start + ROWS_AT_ONCE], length, device, advance)
    return [{"input_ids": row[None]} for row in rows]


@contextmanager
def _packed_linears(lazy_weights: LazyWeights) -> Iterator[None]:
    """A context in which each Linear computes with an 8-bit copy of its weight, so that the dense one is not held.

    A weight that is on an accelerator has its copy there, so that a model which is split over several stays split.
    """
    scheme = Scheme(weights=PRESETS["W8A8"].weights)
    rule = GridRule(scheme.weights, torch.float32)

    def forward(module: nn.Module, kernel: Kernel, place: torch.device, x: Tensor) -> Tensor:
        bias = None if module.bias is None else lazy_weights.get(module, "bias").to(place)
        return kernel(x.to(place), bias).to(x.device)

    with ExitStack() as stack:
        for module in lazy_weights.model.modules():
            if is_packable(module):
                weight = lazy_weights.get(module).T if is_conv1d(module) else lazy_weights.get(module)
                tensors = encode(scheme, round_to_nearest(weight, rule), torch.float32)
                home = lazy_weights.slot(module).original.device
                place = home if home.type == weight.device.type else weight.device
                kernel = select_kernel(scheme, {name: t.to(place) for name, t in tensors.items()}, weight.shape[1])
                override_forward(module, partial(forward, module, kernel, place), stack)
                lazy_weights.evict()
        yield


def _prompts(model: nn.Module, count: int, chance: random.Random) -> list[list[int]]:
    """The token ids of `count` prompts of equal length: the model's start token if it has one, and a random token."""
    config = text_config(model)
    assert config is not None  # a model that can generate has one
    start = [config.bos_token_id] if isinstance(getattr(config, "bos_token_id", None), int) else []
    return [[*start, chance.randrange(config.vocab_size * 9 // 10)] for _ in range(count)]


def _sample(
    model: PreTrainedModel, prompts: list[list[int]], length: int, device: torch.device, advance: Advance
) -> list[Tensor]:
    """One row of `length` token ids for each prompt: the prompt, continued by sampling from the model."""
    if model.config.is_encoder_decoder or hasattr(model.config, "canvas_length"):
        return [_answer_prompt(model, prompt, length, device, advance) for prompt in prompts]

    def count_step(ids: Tensor, scores: Tensor) -> Tensor:
        advance(len(prompts))
        return scores.nan_to_num()

    start = torch.tensor(prompts, device=device)
    if start.shape[1] >= length:
        return list(start.cpu())
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1}
    generated = model.generate(
        start,
        attention_mask=torch.ones_like(start),
        max_new_tokens=length - start.shape[1],
        max_length=None,  # transformers logs a line for each call that has both limits
        do_sample=True,
        use_cache=True,
        eos_token_id=None,  # after one document or turn, the next begins
        logits_processor=LogitsProcessorList([count_step]),
        return_dict_in_generate=False,
        **plain,
    )
    return list(generated.cpu())


def _answer_prompt(
    model: PreTrainedModel, prompt: list[int], length: int, device: torch.device, advance: Advance
) -> Tensor:
    """One row from a model that answers a prompt instead of continuing it: an encoder-decoder or a diffusion model.

    Such models have their own ways to sample.
    """
    ids = torch.tensor([prompt], device=device)
    sampling = {"do_sample": True, "max_length": None} if model.config.is_encoder_decoder else {}
    output = model.generate(input_ids=ids, max_new_tokens=length, **sampling)
    generated = getattr(output, "sequences", output)[0]
    advance(length)
    if model.config.is_encoder_decoder:
        generated = torch.cat([ids[0], generated[1:]])
    return generated[:length].cpu()
