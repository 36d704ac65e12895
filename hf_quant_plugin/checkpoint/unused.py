"""The stored tensors that transformers does not load but servers use, such as multi-token prediction layers."""

import re
from collections.abc import Mapping

from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored

#: Buffers that older releases stored, and that every reader now computes.
_COMPUTED = ("inv_freq", "position_ids", "masked_bias", "cos_cached", "sin_cached")


def worth_keeping(unused: Mapping[str, Stored]) -> dict[str, Stored]:
    """The unloaded tensors that a quantized copy should keep: all but the buffers that every reader computes."""

    def is_computed(name: str, stored: Stored) -> bool:
        leaf = name.rpartition(".")[2]
        return leaf in _COMPUTED or (leaf in ("bias", "causal_mask") and len(stored.shape) == 4)

    return {name: stored for name, stored in unused.items() if not is_computed(name, stored)}


def ignore_entries(unused: Mapping[str, Stored]) -> list[str]:
    """The entries for a config's `ignore` that tell a server that the unloaded layers are dense."""
    entries = []
    for name, stored in unused.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and len(stored.shape) == 2 and stored.dtype in FLOATS:
            entries.append(module)
        elif leaf.endswith("_proj") and len(stored.shape) == 3:
            # The tensor holds fused experts, which servers look up one by one.
            entries.append(f"re:{re.escape(module)}\\..*")
    return list(dict.fromkeys(entries))


def describe(unused: Mapping[str, Stored]) -> str:
    """The report's note that says how many unloaded tensors were copied."""
    return f"Copied {len(unused)} tensors that transformers does not load, such as {min(unused)}, unquantized."
