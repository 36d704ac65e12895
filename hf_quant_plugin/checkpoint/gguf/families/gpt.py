"""GPT-2 and gpt-oss."""

from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Fields, Setting, unsupported_setting
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.gguf.rope import Rope
from hf_quant_plugin.checkpoint.gguf.settings import (
    DECODER,
    MLP_WIDTH,
    SIZES,
    Assumed,
    Blocks,
    Causal,
    Counts,
    Experts,
    Heads,
    Number,
    SlidingWindow,
    mixture,
)


class _Gpt2Mlp(Setting):
    """The width and the activation of GPT-2's MLP."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        if config.activation_function not in ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"):
            raise unsupported_setting("activation_function", config.activation_function, "takes it to be 'gelu_new'")
        header.add(header.architecture, {"feed_forward_length": config.n_inner or 4 * config.n_embd})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields["n_inner"] = metadata.count("feed_forward_length")


ROWS = (
    Architecture(
        "gpt2",
        ("GPT2LMHeadModel",),
        (
            Assumed({"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}),
            Blocks(),
            Counts({"context_length": "n_positions", "embedding_length": "n_embd", "attention.head_count": "n_head"}),
            Number("attention.layer_norm_epsilon", "layer_norm_epsilon"),
            Causal(),
            _Gpt2Mlp(),
        ),
        {
            "wte": "token_embd",
            "wpe": "position_embd",
            "ln_f": "output_norm",
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
        },
    ),
    Architecture(
        "gpt-oss",
        ("GptOssForCausalLM",),
        (
            Assumed({"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True, "tie_word_embeddings": False}),
            *SIZES,
            MLP_WIDTH,
            Counts({"expert_feed_forward_length": "intermediate_size"}),
            Heads(),
            Causal(is_optional=False),
            Rope(may_truncate=True),
            SlidingWindow(period=2),
            Experts(),
        ),
        DECODER
        | mixture("mlp.router", "mlp.experts")
        | {"post_attention_layernorm": "post_attention_norm", "self_attn.sinks": "attn_sinks.weight"},
        overflows_float16=True,
    ),
)
