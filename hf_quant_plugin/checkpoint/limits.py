"""Limits on the numbers in a config.json, which is untrusted. They are checked before anything is built from it."""

import re
from collections.abc import Mapping
from typing import Any

from hf_quant_plugin.errors import CheckpointError

MAX_BLOCKS = 2048
MAX_EXPERTS = 16_384
MAX_SIZE = 1 << 28
MAX_LABELS = 1 << 20
MAX_NESTING = 16
MAX_FILE_BYTES = 32 << 20

#: The first pattern that matches a key gives its limit.
_LIMITS = (
    (re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|layers|depths?"), MAX_BLOCKS),
    (re.compile(r"(\w+_)?(n|num)_(\w+_)?experts"), MAX_EXPERTS),
    (re.compile(r"num_labels"), MAX_LABELS),
    (re.compile(r"max_(\w+_)?position(s|_embeddings)|n_positions"), MAX_SIZE),
    (
        re.compile(r"(\w+_)?(vocab|hidden|intermediate|embedding)_size|\w+_(dim|heads?)|d_(model|ff|kv)|n_embd"),
        MAX_SIZE,
    ),
)


def check_config(config: Mapping[str, Any], nesting: int = 0) -> None:
    """Refuse a config.json, or a part of one, whose sizes or nesting are beyond those of any real model."""
    if nesting > MAX_NESTING:
        raise CheckpointError(f"config.json nests deeper than {MAX_NESTING} levels. Use the model's own config.")
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_config(value, nesting + 1)
        elif limit := next((limit for pattern, limit in _LIMITS if pattern.fullmatch(str(key)[:100])), None):
            numbers = value if isinstance(value, list) else [value]
            if excess := [number for number in numbers if isinstance(number, int | float) and number > limit]:
                raise CheckpointError(
                    f"config.json has {key} = {excess[0]:,}, and the limit is {limit:,}. "
                    "Use the config that belongs to these weights."
                )
