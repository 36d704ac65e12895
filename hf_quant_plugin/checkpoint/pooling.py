"""The config of a Pooling module of sentence-transformers, in each of its spellings."""

from collections.abc import Mapping
from typing import Any

#: The flags of older releases, in the order in which their results are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    """The modes whose results make up an embedding. As in sentence-transformers, a config with none means the mean."""
    modes = settings.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if settings.get(flag)] or "mean"
    return [str(mode) for mode in modes] if isinstance(modes, list) else [str(modes)]
