"""The layers that vLLM cannot load quantized, because of their role or their shape.

Presets and the verdict both follow these rules.
"""

import re
from collections.abc import Iterator, Sequence

from hf_quant_plugin.formats.scheme import PACKED_INT, Scheme
from hf_quant_plugin.write.runtimes.served_layers import ServedLayer
from hf_quant_plugin.write.runtimes.vllm.schemes import is_w4afp8

#: These patterns match the ends of the names, in memory or on disk, of Linears that vLLM builds without its
#: quantization config.
_ALWAYS_DENSE = (
    r"shared_expert_gate",  # Qwen's mixtures of experts
    r"router\.(proj|gate|classifier)",  # Gemma 4, AFMoE, LongCat
    r"indexer\.(scorer\.)?weights_proj",  # DeepSeek V3.2 and V4, GLM-DSA
    r"indexer\.wk",  # This one may also be FP8.
    r"(compressor|indexer)\.(kv_proj|gate_proj|wkv|wgate)",  # DeepSeek V4
)
_DENSE_NAME = re.compile(rf"(^|\.)({'|'.join(_ALWAYS_DENSE)})$")
#: For these model types, vLLM takes the logits from the embedding, or builds the head without
#: its quantization config.
_DENSE_HEADS = {"cohere", "cohere2", "cohere2_moe", "gemma2", "gemma3n_text", "bloom", "deepseek_v4", "falcon_h1"}
_DENSE_HEADS |= {"gpt_oss", "mamba2", "opt", "phimoe", "qwen3_next", "zamba2", "zaya"}
#: For these model types, vLLM builds the input embedding with its quantization config.
_PACKED_TABLES = {"llama", "llama4_text", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_vl_text", "phi"}
_PACKED_TABLES |= {"phi3", "gemma", "gemma3_text", "gemma3n_text", "gemma4_text", "olmo", "olmo2", "olmo3", "smollm3"}
_PACKED_TABLES |= {"deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4", "glm4_moe_lite", "glm_moe_dsa"}
_PACKED_TABLES |= {"minimax_m2", "nemotron_h", "gpt2", "granite", "exaone4", "apertus"}
#: The W4AFP8 kernels take only sizes that are multiples of these.
W4AFP8_LINEAR_MULTIPLE = 128
W4AFP8_EXPERT_MULTIPLE = 256


def has_dense_head(model_type: str) -> bool:
    """Whether vLLM loads the head of this model type only dense."""
    return model_type in _DENSE_HEADS


def has_dense_tables(model_type: str) -> bool:
    """Whether vLLM loads the embedding tables of this model type only dense."""
    return model_type not in _PACKED_TABLES


def is_always_dense(name: str) -> bool:
    """Whether vLLM builds the Linear of this name without its quantization config, and so loads it only dense."""
    return _DENSE_NAME.search(name) is not None


def layer_refusals(members: Sequence[ServedLayer], model_type: str) -> Iterator[tuple[str, ServedLayer]]:
    """Yield a reason and a layer for each layer of one fused module that vLLM refuses although it takes the scheme."""
    for layer in members:
        if layer.scheme is None:
            continue
        if _must_be_dense(layer, layer.scheme, model_type):
            yield "vLLM loads them only dense", layer
        elif reason := _shape_refusal(layer, layer.scheme, is_last=layer is members[-1]):
            yield reason, layer


def misses_w4afp8_kernel(members: Sequence[ServedLayer]) -> bool:
    """Whether a fused module has W4AFP8 in a shape that passes vLLM's loader but not its CUTLASS kernel."""
    scheme = members[0].scheme
    rows = sum(layer.rows for layer in members)
    return scheme is not None and is_w4afp8(scheme) and rows % W4AFP8_LINEAR_MULTIPLE != 0


def _must_be_dense(layer: ServedLayer, scheme: Scheme, model_type: str) -> bool:
    if layer.is_head:
        return has_dense_head(model_type)
    is_fp8 = scheme.weights.type == "float" and scheme.weights.num_bits == 8
    return is_always_dense(layer.name) and not (layer.leaf == "wk" and is_fp8)


def _shape_refusal(layer: ServedLayer, scheme: Scheme, is_last: bool) -> str | None:
    """Why vLLM refuses the layer's shape in this scheme, if it does. `is_last` says that it ends its fused module."""
    weights = scheme.weights
    if weights.group_size and layer.columns % weights.group_size:
        return f"the group size {weights.group_size} does not divide their inputs"
    if layer.routed and is_w4afp8(scheme) and layer.columns % W4AFP8_EXPERT_MULTIPLE:
        return f"W4AFP8 experts need sizes in multiples of {W4AFP8_EXPERT_MULTIPLE}"
    # Scales and zero points are concatenated like the weights, so a part must end where one of them does.
    is_followed = not layer.is_down if layer.routed else not is_last
    if is_followed and weights.block_structure and layer.rows % weights.block_structure[0]:
        return f"fused layers need whole blocks of {weights.block_structure[0]} rows"
    if is_followed and scheme.format == PACKED_INT and not weights.symmetric and layer.rows * weights.num_bits % 32:
        return "fused layers need zero points that fill whole 32-bit words"
    return None
