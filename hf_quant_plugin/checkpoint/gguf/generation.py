"""A GGUF file's special tokens and sampling settings, as those of transformers."""

import math
from collections.abc import Mapping
from typing import Any

#: These are GGUF's numbers for the types of tokens.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
#: llama.cpp stops at these tokens, whatever the file says.
KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
#: Recent builds stop at these too, which are those of gpt-oss and of Gemma 4.
_LATER_STOPS = ("<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>")
#: The ids that llama.cpp takes for SentencePiece if the file names none.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
SAMPLING_PREFIX = "general.sampling"
#: The key in the file for each sampling setting that transformers has too.
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def token_id(values: Mapping[str, Any], role: str, rows: int) -> int | None:
    """The id of the token with a role such as "bos", or None if the file names no valid one."""
    usual = _SENTENCEPIECE_IDS.get(role) if values.get("tokenizer.ggml.model") == "llama" else None
    index = values.get(f"tokenizer.ggml.{role}_token_id", usual)
    return index if type(index) is int and 0 <= index < rows else None


def listed(values: Mapping[str, Any], key: str, kind: type) -> list[Any]:
    """The tokenizer's array under this key, or an empty list if the file has no array of that type there."""
    found = values.get(f"tokenizer.ggml.{key}")
    return found if isinstance(found, list) and found and type(found[0]) is kind else []


def special_ids(values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config that name special tokens. `eos_token_id` has every token at which llama.cpp stops."""
    rows = len(listed(values, "tokens", str))
    typed = zip(listed(values, "tokens", str), listed(values, "token_type", int), strict=False)
    added = {text: index for index, (text, kind) in enumerate(typed) if kind in (CONTROL, USER_DEFINED)}
    if "<|return|>" in added and "<|call|>" in added:
        added.pop("<|end|>", None)  # In gpt-oss, this token only ends one message of an answer.
    stops = [token_id(values, role, rows) for role in ("eos", "eot", "eom")]
    stops += [*listed(values, "eos_token_ids", int), *map(added.get, (*KNOWN_STOPS, *_LATER_STOPS))]
    stops = [index for index in dict.fromkeys(stops) if index in range(rows)]
    return {
        "bos_token_id": token_id(values, "bos", rows),
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
        "pad_token_id": token_id(values, "padding", rows),
    }


def sampling_settings(values: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """The fields of a generation config for the sampling settings that a file states."""
    found: dict[str, Any] = {field: values.get(f"{SAMPLING_PREFIX}.{key}") for field, key in SAMPLING_KEYS.items()}
    is_greedy = found["temperature"] == 0
    settings = {field: value for field, value in found.items() if type(value) in (int, float) and 0 < value < math.inf}
    if is_greedy:
        settings = {field: value for field, value in settings.items() if field == "repetition_penalty"}
    if settings.keys() - {"repetition_penalty"}:
        settings["do_sample"] = True
    if suppressed := [index for index in listed(values, "suppress_tokens", int) if index in range(rows)]:
        settings["suppress_tokens"] = suppressed
    return settings
