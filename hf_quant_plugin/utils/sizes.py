"""Reading sizes such as "500MB" that a user has typed."""

import re
from decimal import Decimal

from hf_quant_plugin.errors import HfQuantError

_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d{1,20})?) ?(?:(?P<prefix>[kmgt])(?P<binary>i?)b?|b)?")


def size_in_bytes(size: int | str, what: str, least: int = 0) -> int:
    """The number of bytes in a size such as 500, "500MB" or "1.5GiB". `what` names the argument in the error.

    accelerate's parser is not used, because it reads "92Mb" and "92mb" as bits.
    """
    count = _parse(str(size).strip().lower())
    if count is None or count < least:
        raise HfQuantError(f"{what} {size!r} is not a size. Give a number of bytes, or text such as 500MB or 5GB.")
    return count


def shard_size_in_bytes(max_shard_size: int | str) -> int:
    """The number of bytes in the argument `max_shard_size`."""
    return size_in_bytes(max_shard_size, "--max-shard-size (max_shard_size)", least=1)


def _parse(text: str) -> int | None:
    found = _SIZE.fullmatch(text)
    if found is None:
        return None
    if found["prefix"] is None:
        return None if "." in found["number"] else int(found["number"])
    base = 1024 if found["binary"] else 1000
    return int(Decimal(found["number"]) * base ** ("kmgt".index(found["prefix"]) + 1))
