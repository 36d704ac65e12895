"""Decoding a text file that a person saved."""

import json

from charset_normalizer import CharsetMatch, from_bytes


def decoded(data: bytes) -> CharsetMatch | None:
    """The bytes decoded as UTF-8, UTF-16, UTF-32 or else Windows-1252. The result is None if they are not text.

    `str` of the result is the text, and its `encoding` is the codec's name. The library is told to judge by validity
    alone, because its ranking by language takes some valid UTF-8 for another encoding.
    """
    candidates = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    return from_bytes(data, 1, 1, threshold=100, cp_isolation=candidates, preemptive_behaviour=False).best()
