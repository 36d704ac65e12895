"""The settings of the rotary position embedding (RoPE), in a config and in a GGUF file."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hf_quant_plugin.checkpoint.gguf.architecture import Fields, Setting, unsupported_setting
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata
from hf_quant_plugin.checkpoint.gguf.settings import GLOBAL, LOCAL, head_dim

#: The tensors that hold each plain frequency over the one to use: for any text, and for long and short contexts.
FREQUENCIES, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
USUAL_BASE = 10_000.0
_BETAS = {"beta_fast": 32, "beta_slow": 1}


@dataclass(frozen=True)
class Rope(Setting):
    """The base, the width and the scaling of RoPE. Where only the global blocks are scaled, these are theirs."""

    #: The values of `rope_type` that the architecture has in llama.cpp.
    types: tuple[str, ...] = ("default", "linear", "yarn")
    #: Whether a part of each head may stay unrotated.
    may_be_partial: bool = False
    #: Whether llama.cpp reads YaRN's `beta_fast`, `beta_slow` and `mscale_all_dim` for the architecture.
    has_yarn_details: bool = False
    #: Whether a config with `truncate: false` is written all the same, as llama.cpp's own files of the model are.
    may_truncate: bool = False

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        rope = config.rope_parameters.get(GLOBAL, config.rope_parameters)
        kind = rope["rope_type"]
        share = rope.get("partial_rotary_factor", 1)
        if kind not in self.types:
            raise unsupported_setting("rope_type", kind, f"knows only {', '.join(self.types)} in {header.architecture}")
        if share != 1 and not self.may_be_partial:
            raise unsupported_setting("partial_rotary_factor", share, "rotates whole heads")
        width = int(head_dim(config) * share)
        original = rope.get("original_max_position_embeddings")
        values: dict[str, Any] = {"freq_base": float(rope["rope_theta"]), "dimension_count": width}
        if kind in ("linear", "yarn"):
            factor = rope["factor"] or config.max_position_embeddings / original
            values |= {"scaling.type": kind, "scaling.factor": float(factor)}
        if kind == "yarn":
            values |= self._yarn_details(rope, header)
            # llama.cpp multiplies the file's factor by YaRN's usual one.
            values["scaling.attn_factor"] = ROPE_INIT_FUNCTIONS[kind](config)[1] / _yarn_gain(factor)
            values["scaling.original_context_length"] = original
        elif kind == "llama3":
            plain = _plain_frequencies(rope["rope_theta"], width)
            header.tensors[FREQUENCIES] = plain / ROPE_INIT_FUNCTIONS[kind](config)[0]
        elif kind == "longrope":
            for name, field in ((LONG, "long_factor"), (SHORT, "short_factor")):
                header.tensors[name] = torch.tensor(rope[field]).float()
            values["scaling.type"] = kind
            values["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
            values["scaling.original_context_length"] = original
            header.notes.append(
                f"With a context above {original:,} tokens, llama.cpp applies LongRoPE's long factors to short texts "
                "too."
            )
        header.add(f"{header.architecture}.rope", values)

    def _yarn_details(self, rope: dict[str, Any], header: Header) -> dict[str, float]:
        """The keys for the ends of YaRN's ramp. Ends that llama.cpp cannot be given are refused."""
        if rope.get("truncate") not in (None, True):
            if not self.may_truncate:
                raise unsupported_setting("truncate", rope["truncate"], "takes it to be True")
            header.notes.append(
                "llama.cpp rounds the ends of YaRN's ramp, as in its own files of this model. The config has "
                "truncate = false, so a few rotary frequencies differ."
            )
        betas = {field: float(rope.get(field) or usual) for field, usual in _BETAS.items()}
        if self.has_yarn_details:
            return {f"scaling.yarn_{field}": value for field, value in betas.items()}
        for field, usual in _BETAS.items():
            if betas[field] != usual:
                raise unsupported_setting(field, rope[field], f"takes it to be {usual}")
        return {}

    def read(self, metadata: Metadata, fields: Fields) -> None:
        width = metadata.count("rope.dimension_count", fields["head_dim"])
        if width > fields["head_dim"] or width % 2:
            raise metadata.invalid("rope.dimension_count")
        base = read_base(metadata, "rope.freq_base")
        rope = {"rope_theta": base, **self._read_scaling(metadata, base, width, fields["max_position_embeddings"])}
        if rope["rope_type"] not in self.types:
            raise metadata.unsupported(f"rotary scaling like {rope['rope_type']} in a {metadata.architecture}")
        if self.may_be_partial:
            share = width / fields["head_dim"]
            # transformers rounds the product down.
            is_exact = int(fields["head_dim"] * share) == width
            rope["partial_rotary_factor"] = share if is_exact else math.nextafter(share, 1)
        elif width != fields["head_dim"]:
            raise metadata.unsupported("heads that are rotated only in part")
        fields["rope_parameters"] = rope
        if rope["rope_type"] == "longrope":
            # Phi-3's config prefers this field.
            fields["original_max_position_embeddings"] = rope["original_max_position_embeddings"]

    def _read_scaling(self, metadata: Metadata, base: float, width: int, context: int) -> dict[str, Any]:
        """The `rope_type` and the parameters with which transformers scales positions as llama.cpp does."""
        kind = metadata.get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise metadata.invalid("rope.scaling.type")
        factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0))
        factor = 1.0 if kind == "none" else factor or 1.0
        gain = metadata.number("rope.scaling.attn_factor", 1)
        original = metadata.count("rope.scaling.original_context_length", 0, least=0) or context
        common, long, short = (metadata.factors(name, width // 2) for name in (FREQUENCIES, LONG, SHORT))
        if kind == "yarn":
            if any(factors is not None for factors in (common, long, short)):
                raise metadata.unsupported("YaRN together with factors for the frequencies")
            return self._read_yarn(metadata, factor, gain) | {"original_max_position_embeddings": original}
        if common is not None:
            long = short = common
            if (factor, gain) == (1, 1) and (llama3 := _as_llama3(common, _plain_frequencies(base, width))):
                return llama3
        elif long is None and short is None and gain == 1:
            return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
        # LongRoPE takes any factors.
        long, short = (factor * (torch.ones(width // 2) if each is None else each) for each in (long, short))
        return {
            "rope_type": "longrope",
            "long_factor": long.tolist(),
            "short_factor": short.tolist(),
            "factor": max(context / original, 1.0),
            "attention_factor": gain,
            "original_max_position_embeddings": original,
        }

    def _read_yarn(self, metadata: Metadata, factor: float, gain: float) -> dict[str, Any]:
        rope = {"rope_type": "yarn", "factor": factor, "attention_factor": gain * _yarn_gain(factor)}
        if not self.has_yarn_details:
            return rope
        divisor = _yarn_gain(factor, metadata.number("rope.scaling.yarn_log_multiplier", 0))
        betas = {field: metadata.number(f"rope.scaling.yarn_{field}", usual) for field, usual in _BETAS.items()}
        return rope | betas | {"attention_factor": gain * _yarn_gain(factor) / divisor}


class LocalRope(Setting):
    """The RoPE of the local blocks, which has a base of its own and no scaling. It follows that of the global ones."""

    def write(self, config: PreTrainedConfig, header: Header) -> None:
        rope = config.rope_parameters[LOCAL]
        if rope["rope_type"] != "default":
            raise unsupported_setting(f"rope_parameters.{LOCAL}", rope, "scales only the global blocks' positions")
        header.add(header.architecture, {"rope.freq_base_swa": float(rope["rope_theta"])})

    def read(self, metadata: Metadata, fields: Fields) -> None:
        local = {"rope_type": "default", "rope_theta": read_base(metadata, "rope.freq_base_swa")}
        fields["rope_parameters"] = {GLOBAL: fields["rope_parameters"], LOCAL: local}


def read_base(metadata: Metadata, key: str) -> float:
    """The base of the rotary frequencies that a file has under this key."""
    base = metadata.number(key, USUAL_BASE)
    if base <= 1:
        raise metadata.invalid(key)
    return base


def _yarn_gain(factor: float, weight: float = 1) -> float:
    """The factor by which YaRN multiplies the queries and the keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _plain_frequencies(base: float, width: int) -> Tensor:
    return base ** -(torch.arange(0, width, 2) / width)


def _as_llama3(divisors: Tensor, plain: Tensor) -> dict[str, Any] | None:
    """The parameters of Llama 3's scaling that divide the `plain` frequencies by `divisors`, or None if none fit.

    The file does not state them. All of Meta's models have the ramp from 1 to 4 turns within the original context.
    """
    factor = divisors.max().item()
    for original in (2**power for power in range(4, 25)):
        kept = ((original * plain / math.tau - 1) / 3).clamp(0, 1)
        if torch.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-5, atol=0):
            ramp = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "factor": round(factor, 5), **ramp}
    return None
