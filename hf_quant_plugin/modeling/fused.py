"""Projections that servers concatenate into one matrix, which then has one scheme and one global scale."""

from collections.abc import Iterable

FUSED_PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FAMILY = {leaf: family for family in FUSED_PROJECTIONS for leaf in family}


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """The sets of two or more among these layers that get fused."""
    sets: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        if leaf in _FAMILY:
            sets.setdefault((parent, _FAMILY[leaf]), []).append(name)
    return [members for members in sets.values() if len(members) > 1]
