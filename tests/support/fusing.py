"""Tiny packed models in pairs: one with fused blocks, and one that runs stock code between the same layers."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from support import models, packing
from torch import nn
from transformers import DynamicCache

from hf_quant_plugin.nn.block import block_statuses
from hf_quant_plugin.nn.cache_argument import cache_keyword
from hf_quant_plugin.nn.dense import accelerate_dense

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
EXPERTS = {"num_experts": 6, "num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 48, "head_dim": 32}
GEMMA4 = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
#: The settings of each family, by its model type and, after a slash, the name of a variant.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "mixtral": EXPERTS,
    "qwen2": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 48},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "num_experts_per_tok": 5},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"partial_rotary_factor": 0.75},
    "phimoe": EXPERTS | {"router_jitter_noise": 0.3},
    "granite": {
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3,
        "logits_scaling": 2,
    },
    "granitemoe": EXPERTS | {"residual_multiplier": 0.22},
    "granitemoeshared": EXPERTS | {"shared_intermediate_size": 64},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma4_text/experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text/shared": GEMMA4
    | {"layer_types": GEMMA4["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 99},
    "gpt_oss": EXPERTS | {"sliding_window": 5, "swiglu_limit": 1.0},
}
PADDED = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
CACHE = cache_keyword(transformers.LlamaModel.forward)
INT4 = packing.int_scheme(4, 16)


def pair(kind="llama", scheme=INT4, dtype=torch.float32, ignore=("lm_head",), **options):
    """A fused model, and one with the same packed layers that runs stock code between them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.partition("/")[0], **SIZES | FAMILIES.get(kind, {}) | options)
    ours = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in ours.state_dict().items():
        if tensor.dim() == 1 or name.endswith("_bias"):
            tensor.add_(torch.rand_like(tensor) - 0.5)
    packing.pack(ours.to(dtype), scheme, ignore, backend="auto")
    stock = copy.deepcopy(ours)
    accelerate_dense(stock, "reference")
    block_statuses(ours)  # The blocks are checked now, so that a test's changes come after the check.
    return ours, stock


def generate(model, ids=PADDED, count=6, **options):
    how = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, attention_mask=ids > 0, **how, **options).logits)


def step(model, ids, cache, **options):
    return model(ids, **{CACHE: cache}, **options).logits


def filled(model, ids):
    step(model, ids, cache := DynamicCache(config=model.config))
    return cache


def assert_same(ours, stock, **options):
    assert models.distance(generate(ours, **options), generate(stock, **options)) < 2e-4


@contextmanager
def module_calls():
    """A context that lists the modules that are called in it. A hook could not, since it stops the fusing."""
    called = []
    call = nn.Module.__call__

    def record(module, *args, **kwargs):
        called.append(module)
        return call(module, *args, **kwargs)

    with mock.patch.object(nn.Module, "__call__", record):
        yield called


def unfused_calls(model, called):
    """How often a model's blocks have run their own code, which begins with their first norm. Empties `called`."""
    found = sum(called.count(block.input_layernorm) for block in model.model.layers)
    called.clear()
    return found


def first(model):
    return model.model.layers[0]


def halve(module, args, output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2
