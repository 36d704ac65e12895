"""Granite, with its mixtures of experts and its hybrids with Mamba-2."""

import math

from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Fields, Rule, Setting
from hf_quant_plugin.checkpoint.gguf.families.llama import ANY_BIAS, ANY_ROPE, Biases
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.gguf.rope import Rope
from hf_quant_plugin.checkpoint.gguf.settings import (
    DECODER,
    GLOBAL,
    LINEAR,
    MLP_WIDTH,
    PAIRED,
    SILU,
    SIZES,
    Assumed,
    Causal,
    Counts,
    Experts,
    Heads,
    Number,
    convolution,
    decay_rate,
    has_experts,
    mixture,
)

_ROTATES = "rope.scaling.finetuned"


class _AttentionScale(Setting):
    """The factor on the attention scores. In a file, zero stands for the usual one."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        header.add(header.architecture, {"attention.scale": float(config.attention_multiplier)})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields["attention_multiplier"] = metadata.number("attention.scale", 0) or fields["head_dim"] ** -0.5


class _BlockTypes(Setting):
    """Which of Granite 4's blocks have Mamba in the place of attention, and whether the others have RoPE.

    In a file, a block with Mamba has no key heads. `_Mamba` writes that, and this setting must be read before `Heads`.
    """

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        header.add(header.architecture, {_ROTATES: config.position_embedding_type == "rope"})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        heads = metadata.count("attention.head_count")
        key_heads = metadata.counts("attention.head_count_kv", fields["num_hidden_layers"], heads)
        fields["num_key_value_heads"] = max(key_heads) or heads
        fields["layer_types"] = [GLOBAL if count else LINEAR for count in key_heads]
        fields["position_embedding_type"] = "rope" if metadata.get(_ROTATES, True) else "nope"
        # The config checks the sizes of Mamba even if no block has it.
        fields["mamba_n_heads"] = 1


class _Mamba(Setting):
    """The inner size of Granite 4's Mamba layers, and their places."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        key_heads = [0 if kind == LINEAR else config.num_key_value_heads for kind in config.layer_types]
        values = {"attention.head_count_kv": key_heads, "ssm.inner_size": config.mamba_expand * config.hidden_size}
        header.add(header.architecture, values)

    def read(self, metadata: Metadata, fields: Fields) -> None:
        inner = metadata.count("ssm.inner_size")
        if inner % fields["mamba_n_heads"] or fields["mamba_n_heads"] % fields["mamba_n_groups"]:
            raise metadata.invalid("ssm.time_step_rank")
        fields["mamba_conv_bias"] = metadata.has_tensor("ssm_conv1d.bias")


def _is_plain(config: PreTrainedConfig) -> bool:
    """Whether a Granite 4 has only attention with RoPE, and so runs in the graphs of Granite 3."""
    return LINEAR not in config.layer_types and config.position_embedding_type == "rope"


def _is_granite3(metadata: Metadata) -> bool:
    """Whether a file has nothing that the classes of Granite 3 lack."""
    return bool(metadata.get(_ROTATES, True)) and not metadata.has_tensor("ffn_up_shexp.weight")


_SCALES = (
    _AttentionScale(),
    Number("embedding_scale", "embedding_multiplier", 1.0),
    Number("residual_scale", "residual_multiplier", 1.0),
    Number("logit_scale", "logits_scaling", 1.0),
)
_GRANITE3 = (SILU, *SIZES, MLP_WIDTH, Heads(), Causal(), ANY_ROPE, *_SCALES, Biases())
_MIXTURE = mixture("block_sparse_moe.router", "block_sparse_moe.experts")
_MAMBA = (
    Assumed({"mamba_expand": 2, "mamba_proj_bias": False, "time_step_limit": (0.0, math.inf)}),
    Counts(
        {
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.group_count": "mamba_n_groups",
            "ssm.time_step_rank": "mamba_n_heads",
        }
    ),
    _Mamba(),
)
_MAMBA_TENSORS: dict[str, Rule | str] = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d.weight": convolution(),
    "mamba.conv1d.bias": "ssm_conv1d.bias",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": decay_rate(shape=lambda _, shape: (*shape, 1)),
    "mamba.D": Rule("ssm_d", shape=lambda _, shape: (*shape, 1)),
    "mamba.norm": Rule("ssm_norm", shape=lambda c, shape: (c.mamba_n_groups, shape[0] // c.mamba_n_groups)),
    "mamba.out_proj": "ssm_out",
}


def _granite4(name: str, with_experts: bool) -> Architecture:
    """A row for the one class of Granite 4. Beside experts, its MLP is what llama.cpp calls the shared expert."""
    is_hybrid = name == "granitehybrid"
    mlp: tuple[Setting, ...]
    if with_experts:
        mlp = (MLP_WIDTH, Experts(), Counts({"expert_shared_feed_forward_length": "shared_intermediate_size"}))
    else:
        mlp = (Assumed({"num_local_experts": 0}), Counts({"feed_forward_length": "shared_intermediate_size"}))
    ending = "_shexp" if with_experts else ""
    names: dict[str, Rule | str] = {
        "shared_mlp.input_linear": Rule((f"ffn_gate{ending}", f"ffn_up{ending}")),
        "shared_mlp.output_linear": f"ffn_down{ending}",
    }
    attention = (Heads(), Causal(not is_hybrid), Rope() if is_hybrid else ANY_ROPE, Biases())
    return Architecture(
        name,
        ("GraniteMoeHybridForCausalLM",),
        (SILU, *SIZES, _BlockTypes(), *attention, *_SCALES, *mlp, *(_MAMBA if is_hybrid else ())),
        DECODER | PAIRED | _MIXTURE | _MAMBA_TENSORS | names,
        writes=lambda config: bool(config.num_local_experts) == with_experts and _is_plain(config) != is_hybrid,
        reads=lambda metadata: has_experts(metadata) == with_experts,
        optional=ANY_BIAS,
    )


ROWS = (
    Architecture(
        "granite",
        ("GraniteForCausalLM", "Granite4VisionForConditionalGeneration"),
        _GRANITE3,
        DECODER | PAIRED,
        reads=_is_granite3,
        optional=ANY_BIAS,
    ),
    Architecture(
        "granitemoe",
        ("GraniteMoeForCausalLM",),
        (*_GRANITE3, Experts()),
        DECODER | PAIRED | _MIXTURE,
        reads=_is_granite3,
        optional=ANY_BIAS,
    ),
    _granite4("granite", with_experts=False),
    _granite4("granitemoe", with_experts=True),
    _granite4("granitehybrid", with_experts=False),
    _granite4("granitehybrid", with_experts=True),
)
