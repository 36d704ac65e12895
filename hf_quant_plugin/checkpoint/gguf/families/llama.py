"""Llama, Mistral and Phi-3."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Fields, Setting
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.gguf.rope import Rope
from hf_quant_plugin.checkpoint.gguf.settings import (
    DECODER,
    MLP_WIDTH,
    PAIRED,
    SILU,
    SIZES,
    Causal,
    Experts,
    Heads,
    WindowAsContext,
    has_experts,
    mixture,
)

ANY_ROPE = Rope(("default", "linear", "yarn", "llama3", "longrope"))
ANY_BIAS = r"(attn|ffn)_\w+\.bias"


class Biases(Setting):
    """Whether the attention and the MLP have biases. In a file, only the tensors show that."""

    def read(self, metadata: Metadata, fields: Fields) -> None:
        attention = (f"attn_{part}.bias" for part in ("q", "k", "v", "qkv", "output"))
        fields["attention_bias"] = metadata.has_tensor(*attention)
        fields["mlp_bias"] = metadata.has_tensor("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias")


class _QueryTemperature(Setting):
    """Ministral 3's scale on the queries, which grows with each multiple of the original context."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        rope = config.rope_parameters
        values = {
            "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        }
        header.add(header.architecture, values)

    def read(self, metadata: Metadata, fields: Fields) -> None:
        original = metadata.count("rope.scaling.original_context_length", fields["max_position_embeddings"])
        rope = fields["rope_parameters"]
        rope["llama_4_scaling_beta"] = metadata.number("attention.temperature_scale", 0)
        rope.setdefault("original_max_position_embeddings", original)


_COMMON = (SILU, *SIZES, MLP_WIDTH, Heads(), Causal())
#: Mistral, like Qwen3-MoE and Phi-3, has its sliding window in every block, whatever `layer_types` says.
WINDOW_IN_EVERY_BLOCK = WindowAsContext(by_layer_types=False)
_VISION = "Mistral3ForConditionalGeneration"
_LLAMA = Architecture(
    "llama",
    # transformers also takes Ministral's class for a Mistral whose config has `layer_types`.
    ("LlamaForCausalLM", "MinistralForCausalLM"),
    (*_COMMON, ANY_ROPE, WindowAsContext(), Biases()),
    DECODER | PAIRED,
    reads=lambda metadata: not has_experts(metadata),
    optional=ANY_BIAS,
)
ROWS = (
    _LLAMA,
    replace(
        _LLAMA,
        classes=("MistralForCausalLM", _VISION),
        settings=(*_COMMON, ANY_ROPE, WINDOW_IN_EVERY_BLOCK),
        writes=lambda config: config.model_type == "mistral",
    ),
    Architecture(
        "llama",
        ("MixtralForCausalLM",),
        (*_COMMON, ANY_ROPE, WINDOW_IN_EVERY_BLOCK, Experts()),
        DECODER | PAIRED | mixture("mlp.gate", "mlp.experts"),
    ),
    Architecture(
        "mistral3",
        ("Ministral3ForCausalLM", _VISION),
        (*_COMMON, Rope(has_yarn_details=True), _QueryTemperature(), WINDOW_IN_EVERY_BLOCK),
        DECODER | PAIRED,
        writes=lambda config: config.model_type == "ministral3",
        reads=lambda metadata: not has_experts(metadata),
    ),
    Architecture(
        "phi3",
        ("Phi3ForCausalLM",),
        (
            SILU,
            *SIZES,
            MLP_WIDTH,
            Heads(is_free=False),
            Causal(),
            Rope(("default", "longrope"), may_be_partial=True),
            WINDOW_IN_EVERY_BLOCK,
        ),
        DECODER | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    ),
)
