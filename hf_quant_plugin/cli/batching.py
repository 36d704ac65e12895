"""Setting up `serve --continuous-batching`: the size of its key-value cache, and sampling for each request."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.cli.output import say
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.kernels.devices import CPU, device_for
from hf_quant_plugin.loading.device_choice import schemes_and_bytes
from hf_quant_plugin.modeling.cache_size import cache_values_per_token
from hf_quant_plugin.utils.wording import size_text

#: The tokens that the cache holds for all requests together, if memory allows. A CPU is too slow to make use of more.
_CACHE_TOKENS = 16_384
#: The tokens in one step. A long prompt is read in such pieces, between which the other answers go on.
_STEP_TOKENS = 256
#: transformers' default for the tokens in one block of the cache.
_BLOCK_TOKENS = 256


def let_requests_set_sampling(model: PreTrainedModel) -> None:
    """Give a model that samples a harmless value for each sampling setting that its generation config leaves neutral.

    transformers lets a request change only the settings that are in effect. It carries out a temperature of 0 as a
    `top_k` of 1, so without this such a request would be sampled.
    """
    config: Any = model.generation_config
    if config.do_sample:
        config.top_k = config.top_k or model.config.get_text_config().vocab_size
        for name in ("temperature", "top_p"):
            if getattr(config, name) in (None, 1):
                setattr(config, name, 1 - 1e-6)


def cache_settings(source: CheckpointSource, given: Mapping[str, Any]) -> dict[str, int]:
    """The values for those of the server's parameters that size the cache, given what the command line has set.

    The cache gets at most half of the memory that the weights leave free, unless the user asks for a size. This is for
    a CPU, where transformers would fill most of the machine's memory, free or not. On a GPU it measures what fits.
    """
    step = given["cb_max_batch_tokens"] or _STEP_TOKENS
    if given["cb_max_memory_percent"] is not None:
        return {"cb_max_batch_tokens": step}
    block = given["cb_block_size"] or _BLOCK_TOKENS
    dtype = source.config.dtype if given["dtype"] == "auto" else getattr(torch, given["dtype"])
    # Each cached token also has a column in the attention mask of a step.
    block_bytes = block * (cache_values_per_token(source.config) + step) * (dtype or torch.float32).itemsize
    room = max(device_for(CPU).free_memory() - schemes_and_bytes(source, given["dtype"])[1], 0)
    least = math.ceil((given["max_model_len"] or step) / block)
    blocks = given["cb_num_blocks"] or max(least, min(math.ceil(_CACHE_TOKENS / block), room // 2 // block_bytes))
    if blocks * block_bytes > room:
        raise HfQuantError(
            f"A cache for {blocks * block:,} tokens takes {size_text(blocks * block_bytes)}, and the weights leave "
            f"{size_text(room)} free. Lower --max-model-len or --cb-num-blocks, or leave out --continuous-batching."
        )
    say(
        f"The cache holds {blocks * block:,} tokens for all requests together, in {size_text(blocks * block_bytes)}. "
        f"--cb-num-blocks {2 * blocks} would double it."
    )
    return {"cb_num_blocks": blocks, "cb_max_batch_tokens": step}
