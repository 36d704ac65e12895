"""A tokenizer of transformers as GGUF metadata.

llama.cpp has its tokenizers built in, and a file only names one. So each step of the loaded tokenizer's pipeline is
matched with one that llama.cpp has, and any other is refused.
"""

import json
import re
from typing import Any

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.export.header import Header
from hf_quant_plugin.utils.text import some

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_REST_WITH_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _REST])
#: llama.cpp's name for a byte-level pipeline, by its splits and by `ignore_merges`.
SPLITTERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    (("|".join([_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _REST]),), False): "qwen2",
    (("|".join([*_CASED, r"\p{N}", _REST_WITH_SLASH]),), True): "tekken",
    (("|".join([*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", _REST_WITH_SLASH]),), False): "gpt-4o",
}
#: llama.cpp stops at these whatever the file says.
_KNOWN_STOPS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
#: In a model of such a name, llama.cpp drops the whitespace after every added token but these.
_PHI3_NAME, _PHI3_KEEPS_SPACE = re.compile("(phi)-?(3)", re.IGNORECASE), {"<unk>", "<s>", "<|endoftext|>"}


def _refuse(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"llama.cpp cannot run this tokenizer: {cause:.400}. Write a folder instead of a GGUF file."
    )


def add_vocabulary(header: Header, model: Any, tokenizer: Any, name: str) -> None:
    """Add the tokenizer, which may be None, and the model's `name`, which llama.cpp's tokenizer looks at."""
    header.add("general", {"name": name})
    if tokenizer is None:
        header.add("tokenizer.ggml", {"model": "none"})
        header.notes.append("The checkpoint has no tokenizer, so the file takes token ids and no text.")
        return
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refuse(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    pipeline, rows = json.loads(tokenizer.backend_tokenizer.to_str()), model.config.get_text_config().vocab_size
    bpe = pipeline["model"]
    if bpe["type"] != "BPE" or any(map(bpe.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        raise _refuse(f"its model is {bpe['type']}, and not plain BPE")
    tokens, types = _tokens(pipeline, rows)
    header.add("tokenizer.ggml", {"tokens": tokens, "token_type": types})
    if bpe["byte_fallback"]:
        _add_sentencepiece(header, pipeline, tokens, types)
    else:
        _add_byte_level(header, pipeline)
    _add_special_ids(header, model, tokenizer, tokens)
    _match_stripping(header, pipeline["added_tokens"], name)
    templates = tokenizer.chat_template
    for label, template in (templates if isinstance(templates, dict) else {"default": templates}).items():
        header.add("tokenizer", {"chat_template" if label == "default" else f"chat_template.{label}": template})


def _tokens(pipeline: dict[str, Any], rows: int) -> tuple[list[str], list[int]]:
    """The text and the type of each row of the embedding. An added token without a row is left out."""
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [_UNUSED] * rows
    added = {token["id"]: token for token in pipeline["added_tokens"]}
    for text, index in pipeline["model"]["vocab"].items():
        if index < rows:
            tokens[index], types[index] = text, _NORMAL
        elif index not in added:
            raise _refuse(f"the token {text!r} has id {index}, but the embedding has {rows} rows")
    for index, token in added.items():
        if index < rows:
            tokens[index], types[index] = token["content"], _CONTROL if token["special"] else _USER_DEFINED
    if len(set(tokens)) < rows:
        raise _refuse("two of its tokens have the same text")
    return tokens, types


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer, with sequences flattened."""
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [inner for part in step.get("normalizers") or step.get("pretokenizers", []) for inner in _steps(part)]


def _add_byte_level(header: Header, pipeline: dict[str, Any]) -> None:
    for step in _steps(pipeline["normalizer"]):
        if step["type"] != "NFC":
            raise _refuse(f"it has the normalizer {step['type']}")
        header.notes.append("llama.cpp does not normalize text to NFC, so decomposed accents get other tokens there.")
    steps, splits = _steps(pipeline["pre_tokenizer"]), []
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        raise _refuse("it has neither byte fallback nor a last step of ByteLevel without a prefix space")
    for step in steps:
        match step:
            case {"type": "ByteLevel", "use_regex": False} if step is steps[-1]:
                pass
            case {"type": "ByteLevel"} | {"type": "Digits", "individual_digits": True}:
                splits.append(step["type"])
            # These patterns match every character, so keeping only the matches drops nothing.
            case {"behavior": "Isolated", "invert": False} | {"behavior": "Removed", "invert": True}:
                splits.append(step["pattern"].get("Regex"))
            case _:
                raise _refuse(f"it has the pre-tokenizer {step}")
    ignore_merges = pipeline["model"]["ignore_merges"]
    if (splitter := SPLITTERS.get((tuple(splits), ignore_merges))) is None:
        raise _refuse(f"with ignore_merges = {ignore_merges}, it has no pre-tokenizer like {splits}")
    # llama.cpp needs a merge, and GGUF has no empty arrays. This one never applies.
    merges = [" ".join(pair) for pair in pipeline["model"]["merges"]] or ["no merges"]
    # Otherwise its `detokenize` drops the space before punctuation.
    header.add("tokenizer.ggml", {"model": "gpt2", "pre": splitter, "merges": merges, "clean_spaces": False})


def _add_sentencepiece(header: Header, pipeline: dict[str, Any], tokens: list[str], types: list[int]) -> None:
    """llama.cpp joins the two neighbours that spell the token of the best score, so scores follow the merges' order."""
    prefix = _has_space_prefix(header, pipeline)
    merges = [tuple(pair) for pair in pipeline["model"]["merges"]]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    if pipeline["model"]["ignore_merges"] or not byte_tokens <= set(tokens):
        raise _refuse("it has byte fallback, but lacks a token for some byte or sets ignore_merges")
    for index, token in enumerate(tokens):
        if token in byte_tokens:
            types[index] = _BYTE
        elif types[index] == _USER_DEFINED and _SPACE in token:
            # Such as Gemma's runs of spaces. llama.cpp would print a user-defined token with the mark in it.
            types[index] = _NORMAL
        elif token == "<unk>":
            types[index] = _UNKNOWN
    known, listed = set(tokens), set(merges)
    normal = (token for token, kind in zip(tokens, types, strict=True) if kind == _NORMAL)
    pairs = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    if unlisted := ["".join(pair) for pair in pairs if known.issuperset(pair) and pair not in listed]:
        header.notes.append(f"llama.cpp may split text otherwise: it has more ways to merge {some(unlisted)}.")
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    values = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}
    header.add("tokenizer.ggml", values)


def _has_space_prefix(header: Header, pipeline: dict[str, Any]) -> bool:
    """Whether a space is put before a text. llama.cpp then puts one before each piece between special tokens."""
    prefix = marks_spaces = False
    for step in [*_steps(pipeline["normalizer"]), *_steps(pipeline["pre_tokenizer"])]:
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == _SPACE:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == _SPACE:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": mark, "split": False} if mark == _SPACE:
                marks_spaces = True
                if step["prepend_scheme"] != "never":
                    prefix = True
                    header.notes.append(
                        "llama.cpp adds a space at the start of a text and after every special token, as SentencePiece "
                        "does. This tokenizer leaves some of them out."
                    )
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # No space is left to split at.
            case _:
                raise _refuse(f"it has byte fallback and the step {step}")
    if not marks_spaces:
        raise _refuse("it has byte fallback, but does not mark spaces as SentencePiece does")
    return prefix


def _add_special_ids(header: Header, model: Any, tokenizer: Any, tokens: list[str]) -> None:
    """Which tokens surround a text is found by trying, since tokenizer_config.json often does not say."""
    framed = tokenizer("a", return_special_tokens_mask=True)
    mask = framed["special_tokens_mask"]
    before, after = framed["input_ids"][: mask.index(0)], framed["input_ids"][len(mask) - mask[::-1].index(0) :]
    named = model.generation_config.eos_token_id
    stops = [*after, tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    stops = [index for index in dict.fromkeys(stops) if index in range(len(tokens))]
    if len(before) > 1 or len(after) > 1:
        raise _refuse("it adds more than one token before or after a text")
    if not stops:
        raise _refuse("it has no end-of-text token")
    # Without an id of its own, llama.cpp would take an arbitrary token for the beginning of a text.
    first = next(index for index in (*before, tokenizer.bos_token_id, stops[0]) if index is not None)
    others = [index for index in stops[1:] if tokens[index] not in _KNOWN_STOPS]
    ids = {"bos": first, "eos": stops[0], "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(("eot", "eom"), others, strict=False))
    values: dict[str, Any] = {f"{role}_token_id": index for role, index in ids.items() if index in range(len(tokens))}
    values |= {"add_bos_token": bool(before), "add_eos_token": bool(after), "eos_token_ids": stops}
    header.add("tokenizer.ggml", values)
    if lost := [tokens[index] for index in others[2:]]:
        header.notes.append(f"llama.cpp does not stop at {some(lost)}; pass them as stop strings.")


def _match_stripping(header: Header, added: list[dict[str, Any]], name: str) -> None:
    """GGUF cannot say that a token swallows the whitespace beside it, other than by naming the model Phi-3."""
    texts = {token["content"] for token in added}
    stripping = {token["content"] for token in added if token["rstrip"]}
    is_phi3 = texts.issuperset({"</s>", *_PHI3_KEEPS_SPACE}) and stripping == texts - _PHI3_KEEPS_SPACE
    if not is_phi3:
        header.add("general", {"name": _PHI3_NAME.sub(r"\1 \2", name)})
    elif not _PHI3_NAME.search(name):
        header.add("general", {"name": f"{name} (Phi-3)"})
    odd = [t["content"] for t in added if t["lstrip"] or t["single_word"] or (t["rstrip"] and not is_phi3)]
    if odd:
        header.notes.append(f"llama.cpp keeps the whitespace beside {some(odd)} in a prompt; transformers does not.")
