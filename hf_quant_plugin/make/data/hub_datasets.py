"""Streaming a data set from the Hub: `org/name`, with a config, a split or a slice of a split after colons."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from hf_quant_plugin.errors import DataError

_PART = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def stream_from_hub(name: str) -> Any:
    """The rows of a Hub data set as a stream. `name` is `org/name`, optionally with `:config` and `:split`."""
    repo, *rest = re.split(r":(?![^\[]*\])", name, maxsplit=2)
    # A lone word is a config, unless it can only be a split.
    if len(rest) == 1 and re.search(r"[\[+]|^(train|test|validation)$", rest[0]):
        rest = ["", *rest]
    config, split = [*rest, "", ""][:2]
    if not split:
        return _load(name, repo, config, None)
    parts = [_PART.fullmatch(part.replace(" ", "")) for part in split.split("+")]
    if not all(parts):
        raise DataError(f"{split!r} is not a split; write it as train, train[:512], train[10%:20%] or train+test.")
    slices = [_slice(_load(name, repo, config, part[1]), *part.groups()) for part in parts if part]
    return itertools.chain(*slices) if slices[1:] else slices[0]


def _load(name: str, repo: str, config: str, split: str | None) -> Any:
    """One split of a Hub data set as a stream, or all its splits if `split` is None."""
    import datasets

    try:
        return undecoded(datasets.load_dataset(repo, config or None, split=split, streaming=True))
    except Exception as error:  # The library and the Hub client raise many kinds.
        raise DataError(
            f"{name!r} is not a file, and cannot be loaded from the Hub ({str(error).strip()[:300]}). "
            "Check the path, or the id, which may be 'org/name:config:split'."
        ) from error


def undecoded(dataset: Any) -> Any:
    """The data set with its Audio columns left as bytes. `datasets` would need torchcodec and FFmpeg to decode them."""
    features = getattr(dataset, "features", None) if hasattr(dataset, "cast_column") else None
    for name, feature in (features or {}).items():
        if type(feature).__name__ == "Audio" and feature.decode:
            dataset = dataset.cast_column(name, type(feature)(decode=False))
    return dataset


def _slice(stream: Any, split: str, *bounds: str | None) -> Iterable[Any]:
    """The rows of a stream between two bounds, which are counts or percentages.

    `datasets` refuses slices of a stream. Percentages round to the nearest row, as they do there.
    """

    def position(bound: str | None) -> int | None:
        if bound is None or bound.isdecimal():
            return None if bound is None else int(bound)
        size = getattr((getattr(stream.info, "splits", None) or {}).get(split), "num_examples", 0)
        if not size:
            raise DataError(f"The size of the split {split!r} is not published, so give {bound} as a count of rows.")
        count = round(int(bound[:-1]) * size / 100) if bound.endswith("%") else int(bound)
        return max(size + count, 0) if bound.startswith("-") else count

    return itertools.islice(stream, *map(position, bounds)) if any(bounds) else stream
