"""The encoding of a text file that a person saved."""

from charset_normalizer import from_bytes

#: Without this list, short Windows-1252 text is taken for other code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def detect_encoding(data: bytes) -> str:
    """The codec of `data`, which must not end inside a character. Raises UnicodeError if it is not text."""
    match = from_bytes(data, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise UnicodeError("no known encoding")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding
