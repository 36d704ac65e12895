"""Gemma 3 and Gemma 4."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Fields, Rule, Setting, unsupported_setting
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.gguf.rope import FREQUENCIES, LocalRope, Rope, read_base
from hf_quant_plugin.checkpoint.gguf.settings import (
    DECODER,
    GLOBAL,
    LOCAL,
    MLP_WIDTH,
    SIZES,
    Assumed,
    Causal,
    Counts,
    Experts,
    Heads,
    SlidingWindow,
    mixture,
    offset_norm,
)

#: A frequency that is divided by this does not rotate.
_UNROTATED = 1e30


@dataclass(frozen=True)
class _LogitCap(Setting):
    """The soft cap on the logits. In a file, zero means that there is none."""

    #: The cap that llama.cpp applies if the file states none.
    usual: float

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        if config.final_logit_softcapping or self.usual:
            header.add(header.architecture, {"final_logit_softcapping": float(config.final_logit_softcapping or 0)})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields["final_logit_softcapping"] = metadata.number("final_logit_softcapping", self.usual) or None


def _assumed_query_scalar(blocks: int, hidden_size: int, heads: int, head_dim: int) -> int:
    """The `query_pre_attn_scalar` that llama.cpp gives Gemma 3. It knows the 27B model by its 62 blocks."""
    return hidden_size // heads if blocks == 62 else head_dim


class _QueryScale(Setting):
    """Gemma 3's scale on the queries, which llama.cpp has built in. `_query_gain` writes a model's own."""

    def read(self, metadata: Metadata, fields: Fields) -> None:
        sizes = (fields[field] for field in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
        fields["query_pre_attn_scalar"] = _assumed_query_scalar(*sizes)


def _query_gain(config: PreTrainedConfig, weight: Tensor) -> Tensor:
    """The gain of Gemma 3's norm of the queries, which also makes up for llama.cpp's own scale on them."""
    sizes = (config.num_hidden_layers, config.hidden_size, config.num_attention_heads, config.head_dim)
    return (weight + 1) * math.sqrt(_assumed_query_scalar(*sizes) / config.query_pre_attn_scalar)


class _Gemma4Attention(Setting):
    """Gemma 4's heads, whose number and width differ between local and global blocks, and its shared keys."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        blocks = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
        widths = {kind: block.head_dim for kind, block in zip(config.layer_types, blocks, strict=True)}
        if [widths[kind] for kind in config.layer_types] != [block.head_dim for block in blocks]:
            raise unsupported_setting("head_dim", [b.head_dim for b in blocks], "has one for each type of block")
        shared = config.num_kv_shared_layers
        if not _shares_keys_alike(config.layer_types, shared):
            assumed = "shares the keys of a local block and of the global one after it"
            raise unsupported_setting("num_kv_shared_layers", shared, assumed)
        width, local_width = widths[GLOBAL], widths.get(LOCAL, widths[GLOBAL])
        values = {
            "head_count": config.num_attention_heads,
            "head_count_kv": [block.num_key_value_heads for block in blocks],
            "shared_kv_layers": shared,
            **{f"{part}_length": width for part in ("key", "value")},
            **{f"{part}_length_swa": local_width for part in ("key", "value")},
        }
        header.add(f"{header.architecture}.attention", values)
        header.add(f"{header.architecture}.rope", {"dimension_count": width, "dimension_count_swa": local_width})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        kinds = fields["layer_types"]
        heads = metadata.count("attention.head_count")
        key_heads = metadata.counts("attention.head_count_kv", len(kinds), heads)
        if any(not count or heads % count for count in key_heads):
            raise metadata.invalid("attention.head_count_kv")
        by_kind = dict(zip(kinds, key_heads, strict=True))
        shared = metadata.count("attention.shared_kv_layers", 0, least=0)
        width, local_width = metadata.count("attention.key_length"), metadata.count("attention.key_length_swa")
        rotated = metadata.count("rope.dimension_count", width), metadata.count("rope.dimension_count_swa", local_width)
        if kinds[-1] != GLOBAL or not _shares_keys_alike(kinds, shared) or rotated != (width, local_width):
            raise metadata.unsupported("an arrangement of local and global blocks")
        own = {"head_dim": width, "num_key_value_heads": by_kind[GLOBAL]}
        values = (f"blk.{kinds.index(GLOBAL)}.attn_{part}.weight" for part in ("v", "qkv"))
        fields.update(
            num_attention_heads=heads,
            num_key_value_heads=by_kind.get(LOCAL, by_kind[GLOBAL]),
            head_dim=local_width,
            per_layer_config={str(index): own for index, kind in enumerate(kinds) if kind == GLOBAL},
            num_kv_shared_layers=shared,
            attention_k_eq_v=not metadata.has_tensor(*values),
        )


def _shares_keys_alike(kinds: list[str], shared: int) -> bool:
    """Whether llama.cpp and transformers give the last `shared` blocks the keys of the same earlier blocks."""
    own = kinds[: max(len(kinds) - shared, 0)]
    return own[-2:] == [LOCAL, GLOBAL] if shared else len(own) >= 2


class _ProportionalRope(Setting):
    """The RoPE of Gemma 4's global blocks, in which only the highest frequencies rotate."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        rope = config.rope_parameters[GLOBAL]
        if rope["rope_type"] not in ("default", "proportional"):
            raise unsupported_setting("rope_type", rope["rope_type"], "knows only default, proportional in gemma4")
        width = header.values[f"{header.architecture}.rope.dimension_count"]
        divisors = torch.ones(width // 2)
        if rope["rope_type"] == "proportional":
            divisors *= rope.get("factor", 1)
            divisors[int(rope.get("partial_rotary_factor", 1) * width // 2) :] = _UNROTATED
        header.tensors[FREQUENCIES] = divisors
        header.add(header.architecture, {"rope.freq_base": float(rope["rope_theta"])})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        pairs = metadata.count("attention.key_length") // 2
        divisors = metadata.factors(FREQUENCIES, pairs)
        rotated = 0 if divisors is None else int((divisors < _UNROTATED / 2).sum())
        is_scaled = metadata.number("rope.scaling.factor", 0) not in (0, 1)
        if divisors is None or not rotated or is_scaled or (divisors[:rotated] != divisors[0]).any():
            raise metadata.unsupported("a rotary scaling other than Gemma 4's")
        share = rotated / pairs
        fields["rope_parameters"] = {
            "rope_type": "proportional",
            "rope_theta": read_base(metadata, "rope.freq_base"),
            # transformers rounds the product down.
            "partial_rotary_factor": share if int(share * pairs) == rotated else math.nextafter(share, 1),
            "factor": divisors[0].item(),
        }


class _Gemma4Widths(Setting):
    """The widths of Gemma 4's MLPs, which may double where keys are shared, and of its inputs to each block."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        inputs = getattr(config, "hidden_size_per_layer_input", None) or 0
        if inputs and (rows := config.vocab_size_per_layer_input) != config.vocab_size:
            raise unsupported_setting("vocab_size_per_layer_input", rows, "takes it to equal vocab_size")
        doubled = config.num_kv_shared_layers if config.use_double_wide_mlp else 0
        width = config.intermediate_size
        widths = [width] * (config.num_hidden_layers - doubled) + [2 * width] * doubled
        header.add(header.architecture, {"feed_forward_length": widths, "embedding_length_per_layer_input": inputs})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        widths = metadata.counts("feed_forward_length", fields["num_hidden_layers"])
        fields.update(
            intermediate_size=widths[0],
            use_double_wide_mlp=widths[-1] != widths[0],
            hidden_size_per_layer_input=metadata.count("embedding_length_per_layer_input", least=0),
            vocab_size_per_layer_input=fields["vocab_size"],
        )


class _Gemma4Experts(Setting):
    """The experts that Gemma 4 may have beside each MLP."""

    _PARTS = (Experts("num_experts", "top_k_experts"), Counts({"expert_feed_forward_length": "moe_intermediate_size"}))

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        if getattr(config, "enable_moe_block", False):
            for part in self._PARTS:
                part.write(config, header)

    def read(self, metadata: Metadata, fields: Fields) -> None:
        fields["enable_moe_block"] = metadata.has_tensor("ffn_gate_inp.weight")
        if fields["enable_moe_block"]:
            for part in self._PARTS:
                part.read(metadata, fields)


_COMMON = (Assumed({"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}), *SIZES, Causal(False))
_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA3_VISION = Architecture(
    "gemma3",
    ("Gemma3ForConditionalGeneration",),
    (
        *_COMMON,
        Assumed({"attn_logit_softcapping": None, "use_bidirectional_attention": False}),
        MLP_WIDTH,
        Heads(),
        Rope(("default", "linear")),
        LocalRope(),
        SlidingWindow(period=6),
        _QueryScale(),
    ),
    {path: offset_norm(str(name)) if "norm" in path else name for path, name in (DECODER | _NORMS).items()}
    | {"self_attn.q_norm": replace(offset_norm("attn_q_norm"), to_file=_query_gain)},
    overflows_float16=True,
)
_GEMMA4_TENSORS: dict[str, Rule | str] = {
    **DECODER,
    **_NORMS,
    "layer_scalar": "layer_output_scale.weight",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    **mixture("router.proj", "experts"),
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
ROWS = (
    # transformers caps Gemma 3's logits only in the class without vision.
    replace(_GEMMA3_VISION, classes=("Gemma3ForCausalLM",), settings=(*_GEMMA3_VISION.settings, _LogitCap(0))),
    _GEMMA3_VISION,
    Architecture(
        "gemma4",
        (
            "Gemma4ForCausalLM",
            "Gemma4ForConditionalGeneration",
            "Gemma4UnifiedForCausalLM",
            "Gemma4UnifiedForConditionalGeneration",
        ),
        (
            *_COMMON,
            SlidingWindow(period=None),
            _Gemma4Attention(),
            _ProportionalRope(),
            LocalRope(),
            _Gemma4Widths(),
            _Gemma4Experts(),
            _LogitCap(30),
        ),
        _GEMMA4_TENSORS,
        # Google's checkpoints, and so many files, have keys and values for the blocks that share those of others.
        unused=r"attn_(k|v|k_norm)\.weight",
        joins_experts=True,
        overflows_float16=True,
    ),
)
