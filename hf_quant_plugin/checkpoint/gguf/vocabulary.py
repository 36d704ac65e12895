"""The tokenizer in a GGUF file's metadata, as one of transformers that gives the tokens that llama.cpp gives."""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import TokenizersBackend

from hf_quant_plugin.checkpoint.gguf.generation import CONTROL, NORMAL, UNKNOWN, USER_DEFINED, listed, token_id
from hf_quant_plugin.checkpoint.gguf.metadata import damaged
from hf_quant_plugin.checkpoint.gguf.splitters import Splitter, splitter_named
from hf_quant_plugin.errors import UnsupportedError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
#: If a model's name matches this, llama.cpp drops the whitespace after every added token but those of the next set.
PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
PHI3_KEEPS_SPACE = {"<unk>", "<s>", "<|endoftext|>"}
_TEMPLATE = "tokenizer.chat_template"
#: Trying each cut of a token takes time by the square of its length. Real ones have at most 48 characters.
_LONGEST_MERGED = 256


def read_tokenizer(name: str, values: Mapping[str, Any]) -> TokenizersBackend | None:
    """The tokenizer of the file `name`, which has this metadata, or None if it has none. An unknown kind is refused."""
    kind = values.get("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        return None
    tokens = _distinct(listed(values, "tokens", str))
    types = listed(values, "token_type", int) or [NORMAL] * len(tokens)
    if not tokens or len(types) != len(tokens):
        raise damaged(name, "tokenizer.ggml.tokens is missing, or does not match tokenizer.ggml.token_type")
    ids = {role: token_id(values, role, len(tokens)) for role in ("bos", "eos", "unknown", "padding")}
    roles = {role: tokens[index] for role, index in ids.items() if index is not None}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    pre = values.get("tokenizer.ggml.pre")
    adds_bos = values.get("tokenizer.ggml.add_bos_token")
    if kind == "llama":
        merges = _merges_by_score(vocabulary, types, listed(values, "scores", float))
        backend = _with_byte_fallback(vocabulary, merges, roles, values.get("tokenizer.ggml.add_space_prefix", True))
        adds_bos = adds_bos is None or adds_bos
    elif kind == "gemma4":
        backend = _with_byte_fallback(vocabulary, _listed_merges(values, vocabulary), roles, has_prefix=False)
        adds_bos = True
    elif kind == "gpt2" and (splitter := splitter_named(pre)):
        backend = _byte_level(vocabulary, _listed_merges(values, vocabulary), splitter)
        backend.normalizer = normalizers.NFC() if values.get("tokenizer.ggml.normalizer.nfc") else None
        adds_bos = splitter.adds_bos if adds_bos is None else adds_bos
    else:
        raise UnsupportedError(f"The plugin does not know the tokenizer of {name}: {kind!s:.50}, split by {pre!s:.50}.")
    _add_tokens(backend, tokens, types, strips=bool(PHI3_NAME.search(str(values.get("general.name")))))
    _frame(
        backend, ids["bos"] if adds_bos else None, ids["eos"] if values.get("tokenizer.ggml.add_eos_token") else None
    )
    # A token that has a role is found in a text before the text is split, which llama.cpp does only with added ones.
    special = {
        role: text for role, text in roles.items() if role in ("bos", "eos") or types[vocabulary[text]] != NORMAL
    }
    return TokenizersBackend(
        tokenizer_object=backend,
        bos_token=special.get("bos"),
        eos_token=special.get("eos"),
        unk_token=special.get("unknown"),
        pad_token=special.get("padding"),
        chat_template=_chat_templates(values),
    )


def _distinct(tokens: list[str]) -> list[str]:
    """The tokens, with a name of its own for each one that is empty, or that a later one hides as in llama.cpp."""
    last = {token: index for index, token in enumerate(tokens)}
    return [token if token and last[token] == index else f"[UNUSED_{index}]" for index, token in enumerate(tokens)]


def _listed_merges(values: Mapping[str, Any], vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """The file's merges, without those that join or give a text which is no token."""
    cuts = ((merge, merge.find(" ", 1)) for merge in listed(values, "merges", str))
    pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts if cut > 0)
    return [(left, right) for left, right in pairs if all(part in vocabulary for part in (left, right, left + right))]


def _merges_by_score(vocabulary: Mapping[str, int], types: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece's merges: any two tokens that spell a third, in the order of the third's score."""
    scores = scores if len(scores) == len(types) else [0.0] * len(types)
    normal = (token for token, index in vocabulary.items() if types[index] == NORMAL and len(token) <= _LONGEST_MERGED)
    ordered = sorted(normal, key=lambda token: -scores[vocabulary[token]])
    pairs = ((token[:cut], token[cut:]) for token in ordered for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in vocabulary and right in vocabulary]


def _with_byte_fallback(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], roles: Mapping[str, str], has_prefix: bool
) -> Tokenizer:
    """A tokenizer that marks spaces as SentencePiece does. `has_prefix` puts one before each piece of plain text."""
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=roles.get("unknown"), byte_fallback=True))
    marking = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), *marking] if has_prefix else marking)
    backend.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", left=1)] if has_prefix else decoding)
    return backend


def _byte_level(vocabulary: dict[str, int], merges: list[tuple[str, str]], splitter: Splitter) -> Tokenizer:
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitter.ignore_merges))
    named = {
        "ByteLevel": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "Punctuation": pre_tokenizers.Punctuation("contiguous"),
    }
    steps = [named.get(split) or pre_tokenizers.Split(Regex(split), "isolated") for split in splitter.splits]
    if "ByteLevel" not in splitter.splits:
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def _add_tokens(backend: Tokenizer, tokens: list[str], types: list[int], strips: bool) -> None:
    """Add the tokens that are found in a text before it is split. With `strips`, most swallow the space after them."""
    backend.add_tokens(
        [
            AddedToken(
                text, special=kind != USER_DEFINED, normalized=False, rstrip=strips and text not in PHI3_KEEPS_SPACE
            )
            for text, kind in zip(tokens, types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )


def _frame(backend: Tokenizer, first: int | None, last: int | None) -> None:
    """Have the tokenizer put the tokens with these ids before and after each text."""
    ends = {name: index for name, index in (("first", first), ("last", last)) if index is not None}
    special = [{"id": name, "ids": [index], "tokens": [backend.id_to_token(index)]} for name, index in ends.items()]

    def template(text: str) -> list[str]:
        return [piece for piece in ("first", text, "last") if piece == text or piece in ends]

    backend.post_processor = processors.TemplateProcessing(
        single=template("$A"), pair=template("$A") + template("$B"), special_tokens=special
    )


def _chat_templates(values: Mapping[str, Any]) -> str | dict[str, str] | None:
    """The file's chat template, or all of them by name if it has several."""
    names = {
        key: key.removeprefix(_TEMPLATE).removeprefix(".") or "default" for key in values if key.startswith(_TEMPLATE)
    }
    found = {name: values[key] for key, name in names.items() if isinstance(values[key], str) and name.isidentifier()}
    return found if len(found) > 1 else found.get("default")
