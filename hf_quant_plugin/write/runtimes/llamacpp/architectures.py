"""The architectures that can be written as GGUF: one row each, and their settings under llama.cpp's keys.

llama.cpp has each architecture's graph built in, and ignores a setting that the graph lacks. So a config that departs
from the graph is refused here.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.write.runtimes.llamacpp.header import Header

#: GGUF's name for each module of a block, by its name in memory. `*` stands for an expert's index.
_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{
        f"{owner}.experts.*.{part}_proj": f"ffn_{part}_exps"
        for owner in ("mlp", "block_sparse_moe")
        for part in ("gate", "up", "down")
    },
}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
#: A sliding window that llama.cpp lacks becomes the context length, unless it is shorter than this.
_SHORTEST_CONTEXT = 1024
#: How many of Gemma 3's blocks make up one run of local attention and a global block, unless the file says otherwise.
_GEMMA_PERIOD = 6


def _unsupported_setting(setting: str, value: Any, assumed: str) -> UnsupportedError:
    """The error for a config value that llama.cpp ignores. `assumed` says what llama.cpp does instead."""
    return UnsupportedError(
        f"The config has {setting} = {value!r:.200}, but llama.cpp {assumed}, and so would run another model. "
        "Write a folder instead of a GGUF file."
    )


def head_dim(config: PreTrainedConfig) -> int:
    """The width of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe_layer_windows(config: PreTrainedConfig, header: Header) -> None:
    """Limit the context to the sliding window, unless the config's `layer_types` give that window to no block."""
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        _window_as_context(config, header)


def _window_as_context(config: PreTrainedConfig, header: Header) -> None:
    """Limit the context to one sliding window, within which attending to everything is the same as the window."""
    window = getattr(config, "sliding_window", None)
    if window is None or window >= config.max_position_embeddings:
        return
    if window < _SHORTEST_CONTEXT:
        raise _unsupported_setting("sliding_window", window, f"has no sliding window in {header.architecture}")
    header.add(header.architecture, {"context_length": window})
    header.notes.append(
        f"llama.cpp ignores this model's sliding_window, so the file's context length is one window: {window:,} tokens."
    )


def _describe_granite(config: PreTrainedConfig, header: Header) -> None:
    """Add Granite's four scalar multipliers to the header."""
    scales = {
        "attention.scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
    }
    header.add(header.architecture, {key: float(value) for key, value in scales.items()})


def _describe_gemma3(config: PreTrainedConfig, header: Header) -> None:
    """Add Gemma 3's sliding window, its pattern of local and global blocks, and the local RoPE base to the header."""
    is_global = [kind == "full_attention" for kind in config.layer_types]
    periods = (_GEMMA_PERIOD, *range(1, len(is_global) + 2))
    period = next((n for n in periods if is_global == [(i + 1) % n == 0 for i in range(len(is_global))]), None)
    if period is None:
        header.notes.append(
            "These layer_types need a recent llama.cpp, such as that of llama-cpp-python 0.3.38. Older ones, such as "
            "build 9222, ignore them and give wrong results without an error."
        )
    local = config.rope_parameters["sliding_attention"]
    if local["rope_type"] != "default":
        raise _unsupported_setting(
            "rope_parameters.sliding_attention", local, "scales only the global blocks' positions"
        )
    values = {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": period or [not full for full in is_global],
        "rope.freq_base_swa": float(local["rope_theta"]),
    }
    header.add(header.architecture, values)


def _describe_gemma3_text(config: PreTrainedConfig, header: Header) -> None:
    """Add Gemma 3's settings and its cap on logits, which transformers applies only in the class without vision."""
    _describe_gemma3(config, header)
    if config.final_logit_softcapping is not None:
        header.add(header.architecture, {"final_logit_softcapping": float(config.final_logit_softcapping)})


def _gemma3_norm(config: PreTrainedConfig, name: str, weight: Tensor) -> Tensor:
    """The weight to write for one of Gemma 3's norms, which store their gains less 1.

    llama.cpp has its own scale for the queries, so the queries' norm also makes up for the difference.
    """
    if not name.endswith("attn_q_norm.weight"):
        return weight + 1
    is_27b = config.num_hidden_layers == 62
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    return (weight + 1) * math.sqrt(assumed / config.query_pre_attn_scalar)


@dataclass(frozen=True)
class Architecture:
    """One row of ARCHITECTURES: what llama.cpp's graph for a model class assumes, and how the model maps onto it."""

    #: llama.cpp's name for the architecture.
    name: str
    #: Whether llama.cpp rotates neighbouring columns of a head, where transformers pairs its two halves.
    permutes: bool = False
    #: The config values that llama.cpp's graph has built in.
    assumes: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    #: Whether `head_dim` may be other than the hidden size over the heads.
    free_head_dim: bool = True
    partial_rotary: bool = False
    #: Whether llama.cpp can attend to later tokens as transformers does. llama.cpp's sliding window only looks back.
    can_be_bidirectional: bool = True
    #: The function that adds the settings which only this architecture has to the header.
    describe: Callable[[PreTrainedConfig, Header], None] = _describe_layer_windows
    modules: Mapping[str, str] = field(default_factory=_BLOCK.copy)
    #: The function that gives a norm's weight to write, from the config, its GGUF name and its float32 weight.
    norm: Callable[[PreTrainedConfig, str, Tensor], Tensor] | None = None


_LLAMA = Architecture("llama", permutes=True, rope_types=("default", "linear", "yarn", "llama3", "longrope"))
#: Mistral, like Qwen3-MoE and Phi-3, has its sliding window in every block, whatever `layer_types` says.
_MISTRAL = replace(_LLAMA, describe=_window_as_context)
_QWEN3 = {"hidden_act": "silu", "attention_bias": False}
_GEMMA3 = Architecture(
    "gemma3",
    assumes={
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    rope_types=("default", "linear"),
    can_be_bidirectional=False,
    describe=_describe_gemma3,
    modules=_BLOCK | _GEMMA_NORMS,
    norm=_gemma3_norm,
)
ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _MISTRAL,
    # transformers also takes this class for a Mistral whose config has `layer_types`.
    "MinistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": _MISTRAL,
    "Qwen2ForCausalLM": Architecture("qwen2", free_head_dim=False),
    "Qwen3ForCausalLM": Architecture("qwen3", assumes=_QWEN3),
    "Qwen3MoeForCausalLM": Architecture(
        "qwen3moe",
        assumes=_QWEN3 | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        describe=_window_as_context,
    ),
    "Gemma3ForCausalLM": replace(_GEMMA3, describe=_describe_gemma3_text),
    "Gemma3ForConditionalGeneration": _GEMMA3,
    "Phi3ForCausalLM": Architecture(
        "phi3",
        rope_types=("default", "longrope"),
        free_head_dim=False,
        partial_rotary=True,
        describe=_window_as_context,
    ),
    "GraniteForCausalLM": replace(_LLAMA, name="granite", describe=_describe_granite),
    "GraniteMoeForCausalLM": replace(_LLAMA, name="granitemoe", describe=_describe_granite),
}


def architecture_of(model: PreTrainedModel) -> Architecture:
    """The row of ARCHITECTURES for a model's class. A class without a row is refused.

    An embedder may be saved without its head, and then takes the row of the whole model.
    """
    name = type(model).__name__
    row = ARCHITECTURES.get(re.sub("(Text)?Model$", "ForCausalLM", name))
    if row is None:
        raise UnsupportedError(f"{name} cannot be written as GGUF. These can: {', '.join(ARCHITECTURES)}.")
    if has_own_code(model):
        raise UnsupportedError(f"llama.cpp does not run the repository's own {name}; leave out --trust-remote-code.")
    return row


def describe(model: PreTrainedModel) -> Header:
    """A new header with the settings of a model, which may be on the meta device.

    A setting that llama.cpp would run differently is refused.
    """
    row = architecture_of(model)
    config = model.config.get_text_config()
    for setting, assumed in row.assumes.items():
        value = getattr(config, setting)
        if (value or None) != (assumed or None):
            raise _unsupported_setting(setting, value, f"takes it to be {assumed!r}")
    if not row.free_head_dim and head_dim(config) * config.num_attention_heads != config.hidden_size:
        raise _unsupported_setting("head_dim", head_dim(config), "takes it to be the hidden size over the heads")
    header = Header(row.name)
    sizes = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    header.add(row.name, sizes)
    if count := next((module.num_experts for module in model.modules() if hasattr(module, "num_experts")), None):
        width = config.moe_intermediate_size if row.name == "qwen3moe" else None
        used = config.num_experts_per_tok
        header.add(row.name, {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width})
    _describe_rope(row, config, header)
    if any(getattr(part, "is_causal", None) is False for part in (model.config, config)):
        if not row.can_be_bidirectional:
            raise _unsupported_setting("is_causal", False, f"has a sliding window in {row.name} that only looks back")
        header.add(row.name, {"attention.causal": False})
    row.describe(config, header)
    if config is not model.config:
        header.notes.append("The file holds the language model alone, and takes no images.")
    return header


def _describe_rope(row: Architecture, config: PreTrainedConfig, header: Header) -> None:
    """Add the settings of the rotary position embedding (RoPE) to the header."""
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind = rope["rope_type"]
    share = rope.get("partial_rotary_factor", 1)
    if kind not in row.rope_types:
        raise _unsupported_setting("rope_type", kind, f"knows only {', '.join(row.rope_types)} in {row.name}")
    if share != 1 and not row.partial_rotary:
        raise _unsupported_setting("partial_rotary_factor", share, "rotates whole heads")
    width = int(head_dim(config) * share)
    original = rope.get("original_max_position_embeddings")
    values: dict[str, Any] = {"freq_base": float(rope["rope_theta"]), "dimension_count": width}
    if kind in ("linear", "yarn"):
        factor = rope["factor"] or config.max_position_embeddings / original
        values |= {"scaling.type": kind, "scaling.factor": float(factor)}
    if kind == "yarn":
        for setting, assumed in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True)):
            if rope.get(setting) not in (None, assumed):
                raise _unsupported_setting(setting, rope[setting], f"takes it to be {assumed}")
        # llama.cpp multiplies the file's factor by YaRN's usual one.
        usual = 1 + 0.1 * math.log(max(factor, 1))
        values["scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1] / usual
        values["scaling.original_context_length"] = original
    elif kind == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        header.tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config)[0]
    elif kind == "longrope":
        for length in ("long", "short"):
            header.tensors[f"rope_factors_{length}.weight"] = torch.tensor(rope[f"{length}_factor"]).float()
        values["scaling.type"] = kind
        values["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
        values["scaling.original_context_length"] = original
        header.notes.append(
            f"With a context above {original:,} tokens, llama.cpp applies LongRoPE's long factors to short texts too."
        )
    header.add(f"{row.name}.rope", values)
