"""Telling the encoding of a text file that a person saved."""

import codecs

#: UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
#: What bytes that are not UTF-8 are taken for. It is a guess, which callers report where it matters.
GUESSED_ENCODING = "cp1252"


def sniff_encoding(head: bytes) -> str:
    """The codec for a file that begins with these bytes."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    start = head[:4096]
    if start.count(0) > len(start) // 4:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return GUESSED_ENCODING
    return "utf-8-sig"
