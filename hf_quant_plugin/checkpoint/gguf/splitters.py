"""The pre-tokenizers of byte-level BPE that llama.cpp has built in, and finding the one that a tokenizer needs.

A pipeline is described by its splits, in order: a regular expression each, or the name of a step that has none.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, decoders

from hf_quant_plugin.errors import UnsupportedError

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_REST_WITH_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_LLAMA3 = "|".join([_SUFFIX, _WORD, _THREE_DIGITS, _REST])
_GPT4O = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED), _THREE_DIGITS, _REST_WITH_SLASH])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_SEED_CODER = "|".join([_SUFFIX, _WORD, r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES])
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_FALCON = ("Punctuation", "ByteLevel")
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
#: DeepSeek LLM lists the cased letters in several hundred characters. Its first and last ranges identify that list.
_DEEPSEEK_LETTERS = re.compile(r"\\s\?\[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba[^]]*\U0001e900-\U0001e943]\+")
#: The same list by Unicode's classes, without Georgian and the mathematical letters.
_CASED_LETTERS = r"\s?[[\p{Lu}\p{Ll}\p{Lt}]&&[^\x{10D0}-\x{10FF}\x{1D400}-\x{1D7FF}]]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    _CASED_LETTERS,
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_SCRIPTS,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
#: These patterns find the tokens that span the cut around a digit, and the cut around a whole number.
_ACROSS_DIGITS = "[0-9].|.[0-9]"
_ACROSS_NUMBERS = "[0-9][^0-9]|[^0-9][0-9]"
_WIDE_SPACE = "llama.cpp keeps a wide space (U+3000) with the next word, where this tokenizer splits it off."


@dataclass(frozen=True)
class Splitter:
    """One of llama.cpp's built-in pre-tokenizers, which split a text into the pieces that BPE then merges."""

    #: The splitter's name in `tokenizer.ggml.pre`.
    name: str
    #: The splits of the transformers pipeline that the splitter stands for.
    splits: tuple[str, ...]
    #: Whether llama.cpp takes a piece that is in the vocabulary as one token, whatever the merges would give.
    ignore_merges: bool = False
    #: Where llama.cpp leaves out the last split, this pattern finds the tokens that would span it. A tokenizer without
    #: such tokens gives the same result either way.
    unless_merged: str | None = None
    #: A note for the user on a way in which llama.cpp departs from the pipeline.
    note: str | None = None
    #: llama.cpp's other names for the same splitter, which its converter writes for some models.
    aliases: tuple[str, ...] = ()
    #: Whether llama.cpp starts each text with the token for that, unless the file says otherwise.
    adds_bos: bool = False


SPLITTERS = (
    Splitter(
        "gpt-2",
        ("ByteLevel",),
        aliases=("phi-2", "gigachat", "mellum", "mpt", "olmo", "jais", "trillion", "granite-docling"),
    ),
    Splitter(
        "smollm",
        (_DIGIT, "ByteLevel"),
        aliases=("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    ),
    Splitter(
        "llama-bpe",
        (_LLAMA3,),
        ignore_merges=True,
        aliases=("llama3", "llama-v3", "falcon3", "midm-2.0"),
        adds_bos=True,
    ),
    Splitter("dbrx", (_LLAMA3,), aliases=("smaug-bpe",)),
    Splitter(
        "qwen2",
        ("|".join([_SUFFIX, _WORD, _DIGIT, _REST]),),
        aliases=("deepseek-r1-qwen", "kormo", "megrez", "stablelm2"),
    ),
    Splitter("qwen35", (_QWEN35,)),
    Splitter(
        "tekken",
        ("|".join([*_CASED, _DIGIT, _REST_WITH_SLASH]),),
        ignore_merges=True,
        aliases=("pixtral",),
        adds_bos=True,
    ),
    Splitter("gpt-4o", (_GPT4O,), aliases=("llama4", "kanana2")),
    Splitter("granite-embed-multi-97m", (_GPT4O,), ignore_merges=True),
    Splitter("minicpm5", (_THREE_DIGITS, "|".join([_SUFFIX, _WORD, _DIGITS, _REST])), ignore_merges=True),
    Splitter("seed-coder", (_SEED_CODER,)),
    Splitter("bloom", (_BLOOM,), aliases=("poro-chat", "gpt3-finnish")),
    Splitter("viking", (_BLOOM, _DIGIT)),
    Splitter("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT), note=_WIDE_SPACE),
    Splitter("deepseek-llm", (*_DEEPSEEK_LLM, _DIGITS), note=_WIDE_SPACE),
    Splitter("deepseek-llm", (*_DEEPSEEK_LLM, _DIGIT), unless_merged=r"\d\d", note=_WIDE_SPACE),
    Splitter("deepseek-v3", _DEEPSEEK_V3),
    # llama.cpp's "falcon3" is another name for Llama 3's splitter, which does not isolate punctuation.
    Splitter("falcon", (*_FALCON, _DIGITS, "[0-9][0-9][0-9]"), unless_merged=_ACROSS_NUMBERS),
    Splitter("falcon", (*_FALCON, _DIGIT), unless_merged=_ACROSS_DIGITS),
    Splitter("falcon", (*_FALCON, "[0-9]"), unless_merged=_ACROSS_DIGITS),
)


def splitter_named(name: object) -> Splitter | None:
    """The splitter that a file's `tokenizer.ggml.pre` names, or None if it is not among SPLITTERS."""
    return next((splitter for splitter in SPLITTERS if name in (splitter.name, *splitter.aliases)), None)


def refuse_tokenizer(cause: str) -> UnsupportedError:
    """The error for a tokenizer that GGUF cannot hold, with the cause."""
    return UnsupportedError(
        f"This tokenizer cannot be written as GGUF: {cause:.600}. Write a folder instead of a GGUF file."
    )


def find_splitter(steps: list[dict[str, Any]], bpe: dict[str, Any], added: Collection[str]) -> Splitter:
    """The splitter with which llama.cpp gives the same tokens as these pre-tokenizer steps and this BPE model.

    `added` are the added tokens, which are found in a text before it is split.
    """
    splits = _splits(steps)
    candidates = [splitter for splitter in SPLITTERS if splitter.splits == splits]
    if not candidates:
        raise refuse_tokenizer(f"the plugin knows no pre-tokenizer like {list(splits)} in llama.cpp")
    splitter = next((each for each in candidates if each.ignore_merges == bpe["ignore_merges"]), candidates[0])
    if splitter.ignore_merges != bpe["ignore_merges"] and not _merges_reach_every_token(bpe, added):
        raise refuse_tokenizer(f"it has ignore_merges = {bpe['ignore_merges']}, unlike llama.cpp's {splitter.name}")
    if splitter.unless_merged is not None:
        merged = map(decoders.ByteLevel().decode, bpe["merges"])
        if token := next(filter(re.compile(splitter.unless_merged, re.DOTALL).search, merged), None):
            raise refuse_tokenizer(f"it splits at digits where llama.cpp's {splitter.name} would merge {token!r}")
    return splitter


def _splits(steps: list[dict[str, Any]]) -> tuple[str, ...]:
    """The splits of a byte-level pre-tokenizer, as SPLITTERS spells them. A step that llama.cpp lacks is refused."""
    to_bytes = [step for step in steps if step["type"] == "ByteLevel"]
    if len(to_bytes) != 1 or to_bytes[0]["add_prefix_space"]:
        raise refuse_tokenizer("it has neither byte fallback nor one step of ByteLevel without a prefix space")
    splits = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "use_regex": False} if step is steps[-1]:
                pass
            case {"type": "ByteLevel", "use_regex": True} | {"type": "Punctuation", "behavior": "Contiguous"}:
                splits.append(step["type"])
            case {"type": "Digits"}:
                splits.append(_DIGIT if step["individual_digits"] else _DIGITS)
            case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                splits.append(_spelled_alike(pattern))
            # A pattern that ends in this way matches every character, so keeping only the matches drops nothing.
            case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if pattern.endswith(_SPACES):
                splits.append(_spelled_alike(pattern))
            case _:
                raise refuse_tokenizer(f"it has the pre-tokenizer {step}")
    return tuple(splits)


def _spelled_alike(pattern: str) -> str:
    """A split's regular expression as SPLITTERS spells it. Tokenizers write line breaks both plainly and as escapes."""
    if _DEEPSEEK_LETTERS.fullmatch(pattern):
        return _CASED_LETTERS
    return pattern.replace("\r", r"\r").replace("\n", r"\n")


def _merges_reach_every_token(bpe: dict[str, Any], added: Collection[str]) -> bool:
    """Whether the merges turn each token's own text into that token, so that `ignore_merges` changes nothing."""
    model = Tokenizer.from_str(json.dumps({"model": bpe | {"ignore_merges": False}})).model
    return all(len(model.tokenize(token)) == 1 for token in bpe["vocab"] if token not in added)
