"""Qwen2, Qwen3 and Qwen3.5, with their mixtures of experts."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Fields, Rule, Setting, unsupported_setting
from hf_quant_plugin.checkpoint.gguf.families.llama import ANY_BIAS, WINDOW_IN_EVERY_BLOCK
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.gguf.rope import Rope
from hf_quant_plugin.checkpoint.gguf.settings import (
    DECODER,
    GLOBAL,
    LINEAR,
    MLP_WIDTH,
    RECENT_BUILD,
    SILU,
    SIZES,
    Assumed,
    Causal,
    Counts,
    Experts,
    Heads,
    WindowAsContext,
    convolution,
    decay_rate,
    every_nth,
    mixture,
    offset_norm,
    period_of,
)

_USUAL_PERIOD = 4


class _DeltaNet(Setting):
    """Which of Qwen3.5's blocks have linear attention, and the width of its heads."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        width = config.linear_value_head_dim
        if width != config.linear_key_head_dim:
            raise unsupported_setting("linear_value_head_dim", width, "takes it to equal linear_key_head_dim")
        is_global = [kind == GLOBAL for kind in config.layer_types]
        values = {
            "ssm.inner_size": width * config.linear_num_value_heads,
            "full_attention_interval": period_of(is_global, _USUAL_PERIOD),
            "attention.recurrent_layers": [not each for each in is_global],
        }
        if values["full_attention_interval"] is None:
            header.notes.append(RECENT_BUILD)
        header.add(header.architecture, values)

    def read(self, metadata: Metadata, fields: Fields) -> None:
        blocks = fields["num_hidden_layers"]
        if metadata.get("attention.recurrent_layers") is None:
            is_global = every_nth(metadata.count("full_attention_interval", _USUAL_PERIOD), blocks)
        else:
            is_global = [not each for each in metadata.counts("attention.recurrent_layers", blocks)]
        if fields["linear_num_value_heads"] % fields["linear_num_key_heads"]:
            raise metadata.invalid("ssm.group_count")
        fields["layer_types"] = [GLOBAL if each else LINEAR for each in is_global]
        fields["linear_value_head_dim"] = fields["linear_key_head_dim"]


class _PositionAxes(Setting):
    """How many rotary frequencies follow time, height and width, by turns.

    A text has the same position on all three, so an even share of the frequencies gives the same model as any other.
    """

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        width = header.values[f"{header.architecture}.rope.dimension_count"]
        header.add(header.architecture, {"rope.dimension_sections": [*self._sections(width), 0]})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        width = metadata.count("rope.dimension_count", fields["head_dim"])
        fields["rope_parameters"] |= {"mrope_section": self._sections(width), "mrope_interleaved": True}

    @staticmethod
    def _sections(width: int) -> list[int]:
        return [len(range(axis, width // 2, 3)) for axis in range(3)]


def _value_heads(config: PreTrainedConfig, count: int) -> Tensor:
    """The order of the value heads in the file, over `count` rows or columns.

    transformers keeps together the value heads that share a key head. llama.cpp has the first of each key head, then
    the second of each, and so on.
    """
    heads = torch.arange(count).view(config.linear_num_key_heads, -1, count // config.linear_num_value_heads)
    return heads.transpose(0, 1).flatten()


def _keys_then_value_heads(config: PreTrainedConfig, count: int) -> Tensor:
    """The order of rows that hold the queries and the keys, which stay in place, and then the values."""
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([torch.arange(first), first + _value_heads(config, count - first)])


_NO_BIASES = Assumed({"attention_bias": False})
_EXPERTS = (Experts("num_experts"), Counts({"expert_feed_forward_length": "moe_intermediate_size"}))
_MIXTURE = mixture("mlp.gate", "mlp.experts")
_QWEN3_5 = (
    SILU,
    _NO_BIASES,
    *SIZES,
    # llama.cpp also normalizes the linear attention's queries and keys with it, for which transformers has this value.
    Assumed({"rms_norm_eps": 1e-6}),
    Heads(),
    Causal(is_optional=False),
    Rope(may_be_partial=True),
    _PositionAxes(),
    Counts(
        {
            "ssm.conv_kernel": "linear_conv_kernel_dim",
            "ssm.state_size": "linear_key_head_dim",
            "ssm.group_count": "linear_num_key_heads",
            "ssm.time_step_rank": "linear_num_value_heads",
        }
    ),
    _DeltaNet(),
)
_QWEN3_5_TENSORS: dict[str, Rule | str] = DECODER | {
    "norm": offset_norm("output_norm"),
    "input_layernorm": offset_norm("attn_norm"),
    "post_attention_layernorm": offset_norm("post_attention_norm"),
    "self_attn.q_norm": offset_norm("attn_q_norm"),
    "self_attn.k_norm": offset_norm("attn_k_norm"),
    "linear_attn.in_proj_qkv": Rule("attn_qkv", _keys_then_value_heads),
    "linear_attn.in_proj_z": Rule("attn_gate", _value_heads),
    "linear_attn.in_proj_a": Rule("ssm_alpha", _value_heads),
    "linear_attn.in_proj_b": Rule("ssm_beta", _value_heads),
    "linear_attn.conv1d.weight": convolution(rows=_keys_then_value_heads),
    "linear_attn.dt_bias": Rule("ssm_dt.bias", _value_heads),
    "linear_attn.A_log": decay_rate(rows=_value_heads),
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": Rule("ssm_out", columns=_value_heads),
}
_SHARED_EXPERT: dict[str, Rule | str] = {
    "mlp.shared_expert_gate": Rule("ffn_gate_inp_shexp", shape=lambda _, shape: shape[1:]),
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
ROWS = (
    Architecture(
        "qwen2",
        ("Qwen2ForCausalLM",),
        (SILU, *SIZES, MLP_WIDTH, Heads(is_free=False), Causal(), Rope(), WindowAsContext()),
        DECODER,
        optional=ANY_BIAS,
    ),
    Architecture(
        "qwen3",
        ("Qwen3ForCausalLM",),
        (SILU, _NO_BIASES, *SIZES, MLP_WIDTH, Heads(), Causal(), Rope(), WindowAsContext()),
        DECODER,
        # A reranker's rank head consists of two rows of the head.
        unused=r"cls\.output\.weight",
    ),
    Architecture(
        "qwen3moe",
        ("Qwen3MoeForCausalLM",),
        (
            SILU,
            _NO_BIASES,
            Assumed({"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}),
            *SIZES,
            MLP_WIDTH,
            Heads(),
            Causal(),
            Rope(),
            WINDOW_IN_EVERY_BLOCK,
            *_EXPERTS,
        ),
        DECODER | _MIXTURE,
    ),
    Architecture(
        "qwen35", ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"), (*_QWEN3_5, MLP_WIDTH), _QWEN3_5_TENSORS
    ),
    Architecture(
        "qwen35moe",
        ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"),
        (*_QWEN3_5, *_EXPERTS, Counts({"expert_shared_feed_forward_length": "shared_expert_intermediate_size"})),
        _QWEN3_5_TENSORS | _MIXTURE | _SHARED_EXPERT,
    ),
)
