"""The encoding of a text file that a person saved."""

from charset_normalizer import from_bytes

#: Each codec's rank among those that can decode a file. The library's own ranking takes UTF-8 that holds an emoji for
#: Windows-1252, and its threshold refuses text with many symbols.
_RANKS = {"utf_32": 0, "utf_16": 1, "utf_8": 2, "cp1252": 3, "utf_16_le": 4, "utf_16_be": 4}


def detect_encoding(data: bytes) -> str:
    """The codec of `data`, which must not end inside a character. Raises UnicodeError if it is not text."""
    matches = from_bytes(data, cp_isolation=list(_RANKS), threshold=100, preemptive_behaviour=False)
    # UTF-16 without a byte-order mark also decodes as the one-byte codecs, but with a NUL beside each letter.
    names = [match.encoding for match in matches if str(match).count("\0") <= len(str(match)) // 4]
    if not names:
        raise UnicodeError("no known encoding")
    return min(names, key=_RANKS.__getitem__).replace("utf_8", "utf_8_sig")
