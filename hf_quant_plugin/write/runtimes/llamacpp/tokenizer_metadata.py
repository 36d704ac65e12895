"""A tokenizer of transformers as GGUF metadata.

llama.cpp has its tokenizers built in, and a file only names one. So each step of the loaded tokenizer's pipeline is
matched with one that llama.cpp has, and any other is refused.
"""

import json
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_quant_plugin.checkpoint.gguf.generation import BYTE, CONTROL, KNOWN_STOPS, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.splitters import find_splitter, refuse_tokenizer
from hf_quant_plugin.checkpoint.gguf.vocabulary import PHI3_KEEPS_SPACE, PHI3_NAME, SPACE
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.wording import some

#: Models pad their embedding by a few thousand rows at most. Naming many more would fill the memory.
_MOST_PADDING = 2**20
#: llama.cpp's server finds Gemma 4's thoughts and tool calls by these tokens, so it must print them.
_GEMMA4_MARKS = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}


def add_vocabulary(
    header: Header, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, name: str
) -> None:
    """Add a tokenizer to the header, along with the model's `name`, on which llama.cpp's tokenizer depends."""
    header.add("general", {"name": name})
    if tokenizer is None:
        header.add("tokenizer.ggml", {"model": "none"})
        header.notes.append("The checkpoint has no tokenizer, so the file takes token ids and no text.")
        return
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refuse_tokenizer(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    rows = model.config.get_text_config().vocab_size
    bpe = pipeline["model"]
    if bpe["type"] != "BPE" or any(map(bpe.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        raise refuse_tokenizer(f"its model is {bpe['type']}, and not plain BPE")
    if rows - len(tokenizer) > _MOST_PADDING:
        raise CheckpointError(
            f"The config has vocab_size = {rows:,}, but the tokenizer has {len(tokenizer):,} tokens. "
            "Use the config.json and the tokenizer that belong to these weights."
        )
    tokens, types = _tokens(pipeline, rows)
    if bpe["byte_fallback"]:
        _add_sentencepiece(
            header, pipeline, tokens, types, adds_bos=tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
        )
    else:
        _add_byte_level(header, pipeline)
    if len(set(tokens)) < rows:
        raise refuse_tokenizer("two of its tokens have the same text")
    header.add("tokenizer.ggml", {"tokens": tokens, "token_type": types})
    _add_special_ids(header, model, tokenizer, tokens)
    _match_stripping(header, pipeline["added_tokens"], name)


def _tokens(pipeline: dict[str, Any], rows: int) -> tuple[list[str], list[int]]:
    """The token's text and type for each row of the embedding. An added token without a row is left out."""
    tokens = [f"[PAD{index}]" for index in range(rows)]
    types = [UNUSED] * rows
    added = {token["id"]: token for token in pipeline["added_tokens"]}
    for text, index in pipeline["model"]["vocab"].items():
        if index < rows:
            tokens[index], types[index] = text, NORMAL
        elif index not in added:
            raise refuse_tokenizer(
                f"the token {text!r} has id {index}, but by the config the embedding has {rows} rows"
            )
    for index, token in added.items():
        if index < rows:
            tokens[index] = token["content"]
            types[index] = CONTROL if token["special"] else USER_DEFINED
    return tokens, types


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer or of a pre-tokenizer, with nested sequences flattened."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [inner for part in step.get("normalizers") or step.get("pretokenizers", []) for inner in _steps(part)]


def _add_byte_level(header: Header, pipeline: dict[str, Any]) -> None:
    """Add a byte-level BPE tokenizer to the header: its merges, and the name of its pre-tokenizer in llama.cpp."""
    for step in _steps(pipeline["normalizer"]):
        if step["type"] != "NFC":
            raise refuse_tokenizer(f"it has the normalizer {step['type']}")
        # llama.cpp reads this key for every tokenizer, but so far acts on it only in Unigram.
        header.add("tokenizer.ggml", {"normalizer.nfc": True})
        header.notes.append(
            "The file asks for NFC, but llama.cpp ignores that in BPE, so decomposed accents get other tokens there."
        )
    added = {token["content"] for token in pipeline["added_tokens"]}
    splitter = find_splitter(_steps(pipeline["pre_tokenizer"]), pipeline["model"], added)
    if splitter.note:
        header.notes.append(splitter.note)
    # llama.cpp needs a merge, and GGUF has no empty arrays. This one never applies.
    merges = [" ".join(pair) for pair in pipeline["model"]["merges"]] or ["no merges"]
    # Unless `clean_spaces` is off, llama.cpp's `detokenize` drops the space before punctuation.
    header.add("tokenizer.ggml", {"model": "gpt2", "pre": splitter.name, "merges": merges, "clean_spaces": False})


def _add_sentencepiece(
    header: Header, pipeline: dict[str, Any], tokens: list[str], types: list[int], adds_bos: bool
) -> None:
    """Add a BPE tokenizer with byte fallback to the header, as llama.cpp's SentencePiece tokenizer.

    llama.cpp joins the two neighbours that spell the token with the best score, so the scores follow the merges' order.
    """
    prefix = _has_space_prefix(header, pipeline)
    merges = [tuple(pair) for pair in pipeline["model"]["merges"]]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    if pipeline["model"]["ignore_merges"] or not byte_tokens <= set(tokens):
        raise refuse_tokenizer("it has byte fallback, but lacks a token for some byte or sets ignore_merges")
    for index, token in enumerate(tokens):
        if token in byte_tokens:
            types[index] = BYTE
        elif token == "<unk>":
            types[index] = UNKNOWN
    _place_added_words(header, pipeline, tokens, types, ranks)
    # llama.cpp has a tokenizer that follows Gemma 4's very merges. It cuts a text at line breaks, and always starts it
    # with a token.
    crosses_lines = any("\n" in token and token.strip("\n") for token in ranks)
    if header.architecture == "gemma4" and adds_bos and not (prefix or crosses_lines):
        types[:] = [USER_DEFINED if text in _GEMMA4_MARKS else kind for text, kind in zip(tokens, types, strict=True)]
        values = {"model": "gemma4", "merges": [" ".join(pair) for pair in merges], "add_space_prefix": False}
        return header.add("tokenizer.ggml", values)
    known, listed = set(tokens), set(merges)
    normal = (token for token, kind in zip(tokens, types, strict=True) if kind == NORMAL)
    pairs = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    if unlisted := ["".join(pair) for pair in pairs if known.issuperset(pair) and pair not in listed]:
        header.notes.append(f"llama.cpp may split text otherwise: it has more ways to merge {some(unlisted)}.")
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    values = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}
    return header.add("tokenizer.ggml", values)


def _place_added_words(
    header: Header, pipeline: dict[str, Any], tokens: list[str], types: list[int], merged: Collection[str]
) -> None:
    """Make each added token that holds the mark of a space reachable from the text that transformers finds it in.

    llama.cpp finds and prints a user-defined token by its plain text. It reaches a normal token only by merges, and
    prints its marks as spaces.
    """
    normalizers = {step["type"] for step in _steps(pipeline["normalizer"])}
    printed_with_mark, prefixed = [], []
    for token in pipeline["added_tokens"]:
        index, text = token["id"], token["content"]
        if index >= len(tokens) or types[index] != USER_DEFINED:
            continue
        if token["normalized"] and "Prepend" in normalizers:
            prefixed.append(text)
        if SPACE not in text:
            continue
        if token["normalized"] and "Replace" in normalizers:
            tokens[index] = text.replace(SPACE, " ")
        elif text in merged:  # such as Gemma's runs of spaces
            types[index] = NORMAL
        else:
            printed_with_mark.append(text)
    if printed_with_mark:
        header.notes.append(f"llama.cpp prints {some(printed_with_mark)} with the mark, and transformers with a space.")
    if prefixed:
        header.notes.append(f"llama.cpp finds {some(prefixed)} anywhere, and transformers only after a space.")


def _has_space_prefix(header: Header, pipeline: dict[str, Any]) -> bool:
    """Whether the tokenizer puts a space before a text. llama.cpp then does so after each special token too."""
    prefix = marks_spaces = False
    for step in [*_steps(pipeline["normalizer"]), *_steps(pipeline["pre_tokenizer"])]:
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == SPACE:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == SPACE:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": mark, "split": False} if mark == SPACE:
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
                raise refuse_tokenizer(f"it has byte fallback and the step {step}")
    if not marks_spaces:
        raise refuse_tokenizer("it has byte fallback, but does not mark spaces as SentencePiece does")
    return prefix


def _add_special_ids(
    header: Header, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: list[str]
) -> None:
    """Add the ids of the special tokens to the header, and whether they are put before and after a text.

    The latter is found by tokenizing a text, since tokenizer_config.json often does not say.
    """
    framed = tokenizer("a", return_special_tokens_mask=True)
    mask = framed["special_tokens_mask"]
    before = framed["input_ids"][: mask.index(0)]
    after = framed["input_ids"][len(mask) - mask[::-1].index(0) :]
    if after and header.generates:
        # The model would take each prompt for a finished text, and llama-completion aborts on such a file.
        ending = "".join(tokenizer.convert_ids_to_tokens(after))
        header.notes.append(f"The tokenizer ends each text with {ending}. The file does not, since prompts go on.")
        after = []
    named = getattr(model.generation_config if model.can_generate() else model.config, "eos_token_id", None)
    stops = [*after, tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    stops = [index for index in dict.fromkeys(stops) if index in range(len(tokens))]
    if len(before) > 1 or len(after) > 1:
        raise refuse_tokenizer("it adds more than one token before or after a text")
    if not stops:
        raise refuse_tokenizer("it has no end-of-text token")
    # Without an id of its own, llama.cpp would take an arbitrary token for the beginning of a text.
    first = next(index for index in (*before, tokenizer.bos_token_id, stops[0]) if index is not None)
    others = [index for index in stops[1:] if tokens[index] not in KNOWN_STOPS]
    ids = {"bos": first, "eos": stops[0], "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(("eot", "eom"), others, strict=False))
    values: dict[str, Any] = {f"{role}_token_id": index for role, index in ids.items() if index in range(len(tokens))}
    values |= {"add_bos_token": bool(before), "add_eos_token": bool(after), "eos_token_ids": stops}
    header.add("tokenizer.ggml", values)
    if header.generates and (lost := [tokens[index] for index in others[2:]]):
        header.notes.append(f"llama.cpp does not stop at {some(lost)}; pass them as stop strings.")


def _match_stripping(header: Header, added: list[dict[str, Any]], name: str) -> None:
    """Name the model so that llama.cpp strips the whitespace after added tokens only if transformers does.

    GGUF cannot say that a token swallows the whitespace beside it, other than by naming the model Phi-3.
    """
    texts = {token["content"] for token in added}
    stripping = {token["content"] for token in added if token["rstrip"]}
    is_phi3 = texts.issuperset({"</s>", *PHI3_KEEPS_SPACE}) and stripping == texts - PHI3_KEEPS_SPACE
    if not is_phi3:
        header.add("general", {"name": PHI3_NAME.sub(r"\1 \2", name)})
    elif not PHI3_NAME.search(name):
        header.add("general", {"name": f"{name} (Phi-3)"})
    odd = [t["content"] for t in added if t["lstrip"] or t["single_word"] or (t["rstrip"] and not is_phi3)]
    if odd:
        header.notes.append(f"llama.cpp keeps the whitespace beside {some(odd)} in a prompt; transformers does not.")
