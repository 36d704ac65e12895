"""The projections that servers concatenate into one matrix, which must then have one scheme and one global scale."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig


class _Fusion(NamedTuple):
    """A rule by which servers concatenate sibling layers."""

    #: The names of the sibling layers, in the order of their rows in the fused matrix.
    parts: tuple[str, ...]
    #: The siblings that must be present, since the names mean something else without them.
    needs: tuple[str, ...] = ()
    #: The start of the model type, for a fusion that the layers' names alone do not identify.
    model_type: str = ""


#: A layer joins the first fusion that applies. Names that differ between memory and disk are listed both ways.
_FUSIONS = (
    _Fusion(("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"), ("f_a_proj",), "glm5_next"),
    _Fusion(("q_proj", "k_proj", "v_proj", "g_proj", "f_a_proj", "b_proj"), ("f_a_proj", "g_proj")),  # Kimi
    _Fusion(("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"), ("f_a_proj",)),
    _Fusion(("q_proj", "k_proj", "v_proj", "g_proj"), model_type="olmo_hybrid"),
    _Fusion(("q_proj", "k_proj", "v_proj")),
    _Fusion(("query", "key", "value")),
    _Fusion(("gate_proj", "up_proj")),
    _Fusion(("w1", "w3")),
    _Fusion(("q_a_proj", "kv_a_proj_with_mqa", "g_proj"), ("q_a_proj", "kv_a_proj_with_mqa")),
    _Fusion(("q_a_proj", "kv_proj")),  # DeepSeek V4
    _Fusion(("wq_a", "wkv")),
    _Fusion(("in_proj_qkv", "in_proj_z")),
    _Fusion(("in_proj_b", "in_proj_a")),
)


def model_type_of(model: nn.Module) -> str:
    """The `model_type` of a model's language model, or an empty string for a module not from transformers."""
    config = getattr(model, "config", None)
    return config.get_text_config().model_type if isinstance(config, PreTrainedConfig) else ""


def fused_sets(names: Iterable[str], model_type: str = "") -> list[list[str]]:
    """The sets of two or more layers that servers concatenate, each in the order of its rows.

    `names` must hold all Linears, the dense ones too.
    """
    siblings: dict[str, dict[str, str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        # transformers nests Kimi's f_a_proj.
        siblings.setdefault(parent.removesuffix(".forget_gate"), {})[leaf] = name
    fusions = [fusion for fusion in _FUSIONS if model_type.startswith(fusion.model_type)]
    sets = []
    for unfused in siblings.values():
        for fusion in fusions:
            parts = [part for part in fusion.parts if part in unfused]
            if len(parts) > 1 and all(leaf in unfused for leaf in fusion.needs):
                sets.append([unfused.pop(part) for part in parts])
    return sets
