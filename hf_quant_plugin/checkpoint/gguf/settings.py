"""The settings and the tensor names that several architectures share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.architecture import Fields, Rule, Setting, unsupported_setting
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.limits import MAX_BLOCKS

LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
#: A sliding window that llama.cpp lacks becomes the context length, unless it is shorter than this.
_SHORTEST_CONTEXT = 1024
#: These limits keep a small file from having long lists or millions of modules built.
_WIDEST_HEAD, _MOST_EXPERTS_IN_ALL = 1 << 16, 1 << 17
RECENT_BUILD = (
    "These layer_types need a recent llama.cpp, such as that of llama-cpp-python 0.3.38. Older ones, such as build "
    "9222, ignore them and give wrong results without an error."
)


def head_dim(config: PreTrainedConfig) -> int:
    """The width of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def period_of(is_global: list[bool], usual: int) -> int | None:
    """The n for which just every nth block is global, or None if there is none. `usual` is tried first."""
    periods = (usual, *range(1, len(is_global) + 2))
    return next((n for n in periods if is_global == every_nth(n, len(is_global))), None)


def every_nth(period: int, blocks: int) -> list[bool]:
    """Whether each block is the last of a run of `period` blocks."""
    return [(index + 1) % period == 0 for index in range(blocks)]


@dataclass(frozen=True)
class Counts(Setting):
    """Positive whole numbers that the file and the config both hold, as a map from the file's keys to the config's."""

    keys: Mapping[str, str]

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        header.add(header.architecture, {key: getattr(config, field) for key, field in self.keys.items()})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields.update({field: metadata.count(key) for key, field in self.keys.items()})


@dataclass(frozen=True)
class Number(Setting):
    """A float that the file and the config both hold. Where it has a default, llama.cpp takes zero to mean that."""

    key: str
    field: str
    default: float | None = None

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        header.add(header.architecture, {self.key: float(getattr(config, self.field))})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields[self.field] = metadata.number(self.key, self.default) or self.default or 0.0


@dataclass(frozen=True)
class Assumed(Setting):
    """The values of the config that llama.cpp's graph has built in."""

    values: Mapping[str, Any]

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        for field, assumed in self.values.items():
            value = getattr(config, field)
            if (value or None) != (assumed or None):
                raise unsupported_setting(field, value, f"takes it to be {assumed!r}")

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields.update({field: value for field, value in self.values.items() if field not in fields})


class Blocks(Setting):
    """The number of blocks. A file also counts those that predict further tokens, which the model lacks."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        header.add(header.architecture, {"block_count": config.num_hidden_layers})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        blocks = metadata.count("block_count") - metadata.count("nextn_predict_layers", 0, least=0)
        if not 0 < blocks <= min(MAX_BLOCKS, len(metadata.shapes)):
            raise metadata.invalid("block_count")
        fields["num_hidden_layers"] = blocks


@dataclass(frozen=True)
class Heads(Setting):
    """The number of attention heads, the number of key heads, and their width."""

    #: Whether the width may be other than the hidden size over the heads.
    is_free: bool = True

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        width = head_dim(config)
        if not self.is_free and width * config.num_attention_heads != config.hidden_size:
            raise unsupported_setting("head_dim", width, "takes it to be the hidden size over the heads")
        counts = {"head_count": config.num_attention_heads, "head_count_kv": config.num_key_value_heads}
        header.add(f"{header.architecture}.attention", counts | {"key_length": width, "value_length": width})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        heads = fields["num_attention_heads"] = metadata.count("attention.head_count")
        if "num_key_value_heads" not in fields:
            fields["num_key_value_heads"] = metadata.count("attention.head_count_kv", heads)
        if heads % fields["num_key_value_heads"]:
            raise metadata.invalid("attention.head_count_kv")
        fields["head_dim"] = metadata.count("attention.key_length", fields["hidden_size"] // heads)
        if fields["head_dim"] > _WIDEST_HEAD:
            raise metadata.invalid("attention.key_length")


@dataclass(frozen=True)
class Causal(Setting):
    """Whether a token attends only to those before it."""

    #: Whether llama.cpp can attend to later tokens as transformers does.
    is_optional: bool = True

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        if getattr(config, "is_causal", None) is False:
            if not self.is_optional:
                raise unsupported_setting("is_causal", False, f"can only look back in {header.architecture}")
            header.add(header.architecture, {"attention.causal": False})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        if not metadata.get("attention.causal", True):
            if not self.is_optional:
                raise metadata.unsupported("attention that looks ahead")
            fields["is_causal"] = False


@dataclass(frozen=True)
class WindowAsContext(Setting):
    """A sliding window that llama.cpp lacks. Within one window, attending to everything gives the same results."""

    #: Whether the model gives the window only to the blocks that its `layer_types` name.
    by_layer_types: bool = True

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        window = getattr(config, "sliding_window", None)
        if window is None or window >= config.max_position_embeddings:
            return
        if self.by_layer_types and LOCAL not in (getattr(config, "layer_types", None) or [LOCAL]):
            return
        if window < _SHORTEST_CONTEXT:
            raise unsupported_setting("sliding_window", window, f"has no sliding window in {header.architecture}")
        header.add(header.architecture, {"context_length": window})
        header.notes.append(
            "llama.cpp ignores this model's sliding_window, so the file's context length is one window: "
            f"{window:,} tokens."
        )


@dataclass(frozen=True)
class SlidingWindow(Setting):
    """The sliding window, and which blocks are local."""

    #: How many blocks make up a run of local ones and a global one, unless the file says otherwise. None means that
    #: the file must list the blocks.
    period: int | None

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        is_global = [kind == GLOBAL for kind in config.layer_types]
        period = self.period and period_of(is_global, self.period)
        if self.period and period is None:
            header.notes.append(RECENT_BUILD)
        pattern = period or [not each for each in is_global]
        values = {"sliding_window": config.sliding_window, "sliding_window_pattern": pattern}
        header.add(f"{header.architecture}.attention", values)

    def read(self, metadata: Metadata, fields: Fields) -> None:
        blocks, key = fields["num_hidden_layers"], "attention.sliding_window_pattern"
        window = metadata.count("attention.sliding_window", 0, least=0)
        if not window:
            is_global = [True] * blocks
        elif self.period is None or isinstance(metadata.get(key), list):
            is_global = [not is_local for is_local in metadata.counts(key, blocks)]
        else:
            is_global = every_nth(metadata.count(key, self.period), blocks)
        fields["sliding_window"] = window or fields["max_position_embeddings"]
        fields["layer_types"] = [GLOBAL if each else LOCAL for each in is_global]


@dataclass(frozen=True)
class Experts(Setting):
    """The number of experts and the number that each token uses, under these fields of the config."""

    count: str = "num_local_experts"
    used: str = "num_experts_per_tok"

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        counts = {"expert_count": getattr(config, self.count), "expert_used_count": getattr(config, self.used)}
        header.add(header.architecture, counts)

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields[self.count], fields[self.used] = metadata.count("expert_count"), metadata.count("expert_used_count")
        is_stored = any(len(shape) == 3 and shape[0] == fields[self.count] for shape in metadata.shapes.values())
        if not is_stored or fields[self.count] * fields["num_hidden_layers"] > _MOST_EXPERTS_IN_ALL:
            raise metadata.invalid("expert_count")
        if fields[self.used] > fields[self.count]:
            raise metadata.invalid("expert_used_count")


def has_experts(metadata: Metadata) -> bool:
    """Whether a file holds a mixture of experts."""
    return bool(metadata.get("expert_count"))


#: The settings of every architecture that has RMS norms.
SIZES = (
    Blocks(),
    Counts({"context_length": "max_position_embeddings", "embedding_length": "hidden_size"}),
    Number("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
)
MLP_WIDTH = Counts({"feed_forward_length": "intermediate_size"})
SILU = Assumed({"hidden_act": "silu"})

#: The names of the modules that most architectures have.
DECODER: dict[str, Rule | str] = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def mixture(router: str, experts: str) -> dict[str, Rule | str]:
    """The names of a router and of its experts, which have these paths in a block."""
    names = {f"{experts}.*.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")}
    return {router: Rule("ffn_gate_inp", is_float32=True), **names}


def _paired_rows(config: PreTrainedConfig, count: int) -> Tensor:
    """The order in which row `2i` of a head is its row `i`, and row `2i + 1` is row `i` of its second half."""
    return torch.arange(count).view(-1, 2, head_dim(config) // 2).transpose(1, 2).flatten()


#: The queries and keys where llama.cpp rotates neighbouring columns of a head, and transformers pairs its two halves.
PAIRED: dict[str, Rule | str] = {f"self_attn.{part}_proj": Rule(f"attn_{part}", _paired_rows) for part in "qk"}


def offset_norm(name: str) -> Rule:
    """The rule for a norm whose weight is its gain less 1. The file holds the gain."""
    return Rule(name, to_file=lambda _, weight: weight + 1, to_model=lambda _, gain: gain - 1)


def decay_rate(**more: Any) -> Rule:
    """The rule for the `A_log` of a recurrent layer. The file holds `A = -exp(A_log)`."""
    return Rule("ssm_a", to_file=lambda _, log: -log.exp(), to_model=lambda _, rate: (-rate).log(), **more)


def convolution(**more: Any) -> Rule:
    """The rule for the weight of a recurrent layer's depthwise convolution, which is `[channels, 1, kernel]`."""
    return Rule("ssm_conv1d.weight", shape=lambda _, shape: (shape[0], shape[2]), is_float32=True, **more)
