"""The models and recipes that are tried in vLLM, and which of them it must load."""

import torch
from support import models

from hf_quant_plugin.formats.presets import PRESETS

#: Wide enough for groups and blocks of 128, and for W4AFP8 experts.
SIZE = models.NARROW | {"vocab_size": models.VOCAB_SIZE, "hidden_size": 256, "intermediate_size": 512}
SIZE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 256}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}}
SHARED_EXPERT = {"shared_expert_intermediate_size": 256}

#: A row of `support.models`, and changes to its config.
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", TIED),
    "narrow": ("llama", {"num_key_value_heads": 1}),  # half a block of keys
    "qwen2": ("qwen2", {}),
    "phi3": ("phi3", {}),
    "opt": ("opt", {}),
    "gpt2": ("gpt2", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": None}),
    "gemma3": ("gemma3", GEMMA),
    "gemma3mm": ("gemma3_vision", {"text_config": SIZE | GEMMA}),
    "mixtral": ("mixtral", {"intermediate_size": 256}),
    "granitemoe": ("granite_moe", {"intermediate_size": 256}),
    "glm": ("glm4_moe", {"moe_intermediate_size": 256, "attention_bias": True}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "oddmoe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 192}),  # one and a half blocks
    "qwen35text": ("qwen3_5_text", DELTA),
    "qwen35": ("qwen3_5_27b", {"text_config": SIZE | DELTA}),
    "qwen35tied": ("qwen3_5_4b", {"text_config": SIZE | DELTA | TIED}),
    "qwen35wide": ("qwen3_5_27b", {"text_config": SIZE | DELTA | {"linear_num_value_heads": 16}}),
    "qwen35moe": ("qwen3_5_moe", {"text_config": SIZE | DELTA | EXPERTS | SHARED_EXPERT}),
}


@torch.no_grad()
def build(name):
    row, changes = MODELS[name]
    model, noise = models.tiny(row, SIZE, **changes), torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        if weight.dim() >= 2 and "conv" not in key and "embed" not in key:
            # Rows of unequal range, so that a misread scale shows.
            ranges = torch.empty(*weight.shape[:-1], 1).uniform_(0.5, 1.5, generator=noise)
            weight.normal_(std=0.03, generator=noise).mul_(ranges)
    return model.to(torch.bfloat16)


class Options(dict):
    """Arguments of `quantize`, in place of a recipe."""


def ints(bits, group_size=-1, **more):
    return {"num_bits": bits, "group_size": group_size, **more}


def fp8(strategy, **more):
    return {"num_bits": 8, "type": "float", "strategy": strategy, **more}


def group(weights, inputs=None, targets="Linear", **more):
    return {"targets": targets, "weights": weights, "input_activations": inputs, **more}


TOWERS = ["re:.*visual.*", "re:.*vision_tower.*"]
SPARED = ["lm_head", *TOWERS, "re:.*shared_expert_gate$"]


def recipe(*groups, ignore=SPARED, modifier="QuantizationModifier", **more):
    """Of config groups, or of a scheme's name."""
    if isinstance(groups[0], str):
        return {modifier: {"scheme": groups[0], "ignore": ignore, **more}}
    return {modifier: {"config_groups": {f"group_{i}": g for i, g in enumerate(groups)}, "ignore": ignore, **more}}


INT8_TOKENS, INT8_TENSOR = {"strategy": "token", "dynamic": True}, {"strategy": "tensor"}
FP8_TOKENS = fp8("token", dynamic=True)
MLP, ATTENTION = r"re:.*mlp\.(gate|up|down)_proj$", r"re:.*self_attn\.[qkvo]_proj$"
HEADS = ("llama", "tied", "gemma3", "gemma3mm", "qwen35", "qwen35tied")
EXPERT_PRESETS = (
    "W4A16_ASYM W8A16 W3A16 W8A8 W4A8 W3A8 W4A4 W4AFP8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4 NVFP4A16 MXFP4 MXFP8"
)

#: Keys are MODEL-LABEL.
LOADED = {
    **{f"llama-preset_{name}": name for name in PRESETS},
    **{f"{model}-preset": "W4A16" for model in MODELS if model not in ("llama", "gpt2")},
    **{f"qwen3moe-preset_{name}": name for name in EXPERT_PRESETS.split()},
    **{f"qwen35-preset_{name}": name for name in ("W4A16_ASYM", "W4AFP8", "FP8", "FP8_BLOCK", "NVFP4")},
    **{f"oddmoe-preset_{name}": name for name in ("W4AFP8", "FP8_BLOCK")},
    "narrow-preset_FP8_BLOCK": "FP8_BLOCK",
    **{f"{model}-W8A8": recipe("W8A8") for model in ("mixtral", "glm", "qwen35", "gemma3")},
    **{f"{model}-head": recipe("W4A16", ignore=TOWERS) for model in HEADS},
    "tied-head_W8A8": recipe("W8A8", ignore=[]),
    "gemma3mm-head_named": recipe(group(ints(4, 128), targets=["Linear", "lm_head"]), ignore=TOWERS),
    "qwen35tied-head_named": recipe(group(ints(4, 128), targets=["Linear", "lm_head"]), ignore=TOWERS),
    "qwen35-head_own_scheme": recipe(group(ints(4, 128)), group(ints(8), targets="lm_head"), ignore=TOWERS),
    "qwen35wide-W4A16_ASYM": recipe("W4A16_ASYM"),
    "llama-g32": recipe(group(ints(4, 32))),
    "llama-channel": recipe(group(ints(4))),
    "llama-channel_asym": recipe(group(ints(4, symmetric=False))),
    "llama-W8A8_static": recipe(group(ints(8), INT8_TENSOR)),
    "llama-W8A8_static_asym": recipe(group(ints(8), INT8_TENSOR | {"symmetric": False})),
    "llama-W8A8_dynamic_asym": recipe(group(ints(8), INT8_TOKENS | {"symmetric": False})),
    "llama-W8A8_groups_packed": recipe(group(ints(8, 128), INT8_TOKENS, format="pack-quantized")),
    "llama-W4A8_dynamic_asym": recipe(group(ints(4, 128), INT8_TOKENS | {"symmetric": False})),
    "llama-W4A8_bytes": recipe(group(ints(4, 128), INT8_TOKENS, format="int-quantized")),
    "llama-FP8_weights": recipe(group(fp8("channel"))),
    "llama-mixed_int": recipe(
        group(ints(4, 64), targets=MLP),
        group(ints(8), INT8_TOKENS, ATTENTION),
        ignore=["model.layers.1.mlp.down_proj"],
    ),
    "llama-mixed_fp8": recipe(group(ints(4, 64), targets=MLP), group(fp8("channel"), FP8_TOKENS, ATTENTION)),
    "llama-mixed_overlap": recipe(group(ints(4, 128)), group(ints(8), INT8_TOKENS, "re:.*down_proj$")),
    "llama-cache": recipe("W4A16", kv_cache_scheme=fp8("tensor")),
    "llama-cache_per_head": recipe("W4A16", kv_cache_scheme=fp8("attn_head")),
    "llama-gptq": recipe("W4A16", modifier="GPTQModifier"),
    "llama-teq": recipe("W4A16", modifier="TEQModifier", steps=4),
    "qwen3moe-cache_only": {"QuantizationModifier": {"kv_cache_scheme": fp8("tensor")}},
    "qwen3moe-channel": recipe(group(ints(4))),
    **{f"{m}-dense_experts": recipe("W4A16", ignore=["lm_head", "re:.*experts.*"]) for m in ("qwen3moe", "mixtral")},
    **{f"{m}-only_experts": recipe(group(ints(4, 128), targets=r"re:.*experts\.\d")) for m in ("qwen3moe", "mixtral")},
    **{
        f"{model}-bits_{bits}": Options(bits=bits, runtime="vllm")
        for model, bits in [
            ("llama", 5),
            ("tied", 5.5),
            ("tied", 8),
            ("qwen2", 6),
            ("phi3", 6),
            ("gemma3", 6),
            ("gemma3mm", 7),
            ("gemma2", 7),
            ("qwen3moe", 6.5),
            ("mixtral", 7),
            ("granitemoe", 7),
            ("qwen35", 8),
        ]
    },
    **{
        f"{model}-table": Options(embedding_bits=4, runtime="vllm") for model in ("llama", "tied", "gemma3", "qwen3moe")
    },
    "llama-table_only": recipe(group(ints(2, 32), targets="Embedding")),
    "llama-odd_widths": recipe(group(ints(5, 64), targets=MLP), group(ints(3, 128), targets=ATTENTION)),
    "mixtral-one_dense_block": recipe("W4A16", ignore=["lm_head", r"re:.*layers\.0\."]),
}

#: What loads from vLLM 0.36 on, and raises before.
MXFP6_EXPERTS = {f"qwen3moe-preset_{name}": name for name in ("MXFP6A16", "MXFP6A8")}

REFUSED = {
    "qwen3moe-MXFP6_int8_inputs": recipe(group(PRESETS["MXFP6A16"].weights.model_dump(), INT8_TOKENS)),
    "gpt2-preset": "W4A16",
    "tied-table_shared": Options(embedding_bits=8),
    "gemma3-table_shared": Options(embedding_bits=8),
    "tied-any_widths": Options(bits=5),
    "llama-table_5_bits": Options(embedding_bits=5),
    "llama-table_asym": recipe(group(ints(4, 32, symmetric=False), targets="Embedding")),
    "mixtral-table": Options(embedding_bits=8),
    "llama-teq_unfolded": recipe("W4A16", modifier="TEQModifier", steps=4, folding=False),
    "llama-g_idx": recipe(group(ints(4, 32)), modifier="GPTQModifier", actorder="group"),
    "llama-half_qkv": recipe("W4A16", ignore=["lm_head", "re:.*k_proj$"]),
    "llama-qkv_differ": recipe(group(ints(4, 32), targets="re:.*q_proj$"), group(ints(4, 128))),
    "llama-cache_int8": recipe("W4A16", kv_cache_scheme=INT8_TENSOR),
    "llama-ragged": recipe(group(ints(4, 96)), bypass_divisibility_checks=True),
    "llama-W8A8_asym_weights": recipe(group(ints(8, symmetric=False), INT8_TOKENS)),
    "llama-W8A8_groups": recipe(group(ints(8, 128), INT8_TOKENS)),
    "llama-W3A8_bytes": recipe(group(ints(3, 128), INT8_TOKENS, format="int-quantized")),
    "llama-W4AFP8_bytes": recipe(group(ints(4, 128), FP8_TOKENS, format="int-quantized")),
    "llama-W4AFP8_g64": recipe(group(ints(4, 64), FP8_TOKENS)),
    "llama-FP8_block_static": recipe(group(fp8("block", block_structure=[128, 128]), fp8("tensor"))),
    "narrow-FP8_BLOCK": recipe("FP8_BLOCK"),
    "qwen35wide-FP8_BLOCK": recipe("FP8_BLOCK"),
    "qwen35-W4A16_ASYM": recipe("W4A16_ASYM"),
    "qwen35moe-shared_gate": recipe("W4A16", ignore=["lm_head", *TOWERS]),
    **{f"{model}-head": recipe("W4A16", ignore=[]) for model in ("gemma2", "opt")},
    "qwen3moe-W3A8": recipe("W3A8"),
    "qwen3moe-W4A8_packed": recipe(group(ints(4, 128), INT8_TOKENS, format="pack-quantized")),
    "qwen3moe-W8A8_static": recipe(group(ints(8), INT8_TENSOR)),
    "qwen3moe-W8A8_tensor": recipe(group(INT8_TENSOR, INT8_TOKENS)),
    "qwen3moe-FP8_weights": recipe(group(fp8("channel"))),
    "qwen3moe-FP8_channel_static": recipe(group(fp8("channel"), fp8("tensor"))),
}
