"""A model's sampling settings, as the defaults that llama.cpp reads from a GGUF file and as parameters for Ollama."""

import math
from typing import Any

from transformers import GenerationConfig

from hf_quant_plugin.checkpoint.gguf.generation import SAMPLING_KEYS, SAMPLING_PREFIX
from hf_quant_plugin.checkpoint.gguf.header import Header, Int32
from hf_quant_plugin.errors import CheckpointError

#: Each setting's name in generation_config.json, with its name and type in the GGUF file. Where two settings share a
#: name in the file, the later one wins.
_SETTINGS: dict[str, tuple[str, type]] = {
    **{setting: (key, Int32 if setting == "top_k" else float) for setting, key in SAMPLING_KEYS.items()},
    # transformers ignores the rest, which authors add for llama.cpp.
    "penalty_repeat": ("penalty_repeat", float),
    "penalty_last_n": ("penalty_last_n", Int32),
    "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float),
    "mirostat": ("mirostat", Int32),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
    "sequence": ("sequence", str),
}
#: Ollama's name for each of the file's settings that it has.
_IN_OLLAMA = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def add_sampling(header: Header, config: GenerationConfig, vocab_size: int) -> None:
    """Add a generation config's sampling settings to the header. llama.cpp has its own defaults for the others."""
    for setting, (key, kind) in _SETTINGS.items():
        value = getattr(config, setting, None)
        if value is None:
            continue
        if not _fits(value, kind):
            raise CheckpointError(
                f"generation_config.json has {setting} = {value!r:.200}, which is no valid setting. Correct it."
            )
        header.add(SAMPLING_PREFIX, {key: kind(value)})
    if suppressed := [token for token in config.suppress_tokens or () if token in range(vocab_size)]:
        header.add("tokenizer.ggml", {"suppress_tokens": [int(token) for token in suppressed]})


def _fits(value: object, kind: type) -> bool:
    """Whether a setting's value can be written to the file as this type."""
    if kind is str:
        return isinstance(value, str)
    if not isinstance(value, int | float) or not abs(value) < 2**31:
        return False
    return kind is float or value == math.floor(value)


def ollama_params(header: Header) -> dict[str, Any]:
    """The header's sampling settings by Ollama's names, for a `params` file on the Hub."""
    values = {name: header.values.get(f"{SAMPLING_PREFIX}.{key}") for key, name in _IN_OLLAMA.items()}
    return {name: value for name, value in values.items() if value is not None}
