"""Loading a checkpoint's tokenizer, with the corrections that some published tokenizers need.

The same corrections are made to the files that a quantized copy gets. transformers decides on its own corrections by
the model's Hub id or by the version in its config.json, and the copy keeps neither.
"""

import json
import warnings
from collections.abc import Mapping
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin, TokenizersBackend
from transformers.models.auto import tokenization_auto

from hf_quant_plugin.checkpoint.auxiliary import TEKKEN, has_tokenizer
from hf_quant_plugin.checkpoint.location import CheckpointLocation
from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.utils.files import read_json

_PIPELINE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_PROCESSOR_TEMPLATE = "chat_template.json"
#: Mistral's Tekken vocabulary starts with a thousand control tokens, which the 256 bytes follow.
_TEKKEN_IDS = {"<unk>": 0, "<s>": 1, "</s>": 2, "[INST]": 3, "Ā": 1000, "a": 1097}
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
#: The pattern that splits text into words for the Tekken vocabulary.
_TEKKEN_SPLIT = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
#: Llama 3's split, which some of Mistral's tokenizer.json files have by mistake.
_WRONG_SPLIT = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def load_tokenizer(folder: Path, model_name: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """The tokenizer in `folder`, which holds the files of the model that the user calls `model_name`.

    The result is never a `MistralCommonBackend`, which has no chat template and cannot encode control tokens from text.
    """
    has_pipeline = (folder / _PIPELINE).is_file()
    has_settings = (folder / _SETTINGS).is_file()
    has_tekken = (folder / TEKKEN).is_file()
    if has_tekken and not has_pipeline and not has_settings:
        return _converted_tekken(folder / TEKKEN)
    if is_corrected_by_name(model_name) and not (has_settings and _names_own_code(read_json(folder / _SETTINGS))):
        return TokenizersBackend.from_pretrained(folder)
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    has_wrong_split = has_pipeline and _with_tekken_split((folder / _PIPELINE).read_bytes()) is not None
    if has_wrong_split:
        # transformers' own correction goes by config.json, so it misses some files and spoils others.
        options["fix_mistral_regex"] = False
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    if has_wrong_split:
        tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_SPLIT), "isolated")
    if has_tekken and not tokenizer.chat_template and (folder / _PROCESSOR_TEMPLATE).is_file():
        tokenizer.chat_template = read_json(folder / _PROCESSOR_TEMPLATE).get("chat_template")
    return tokenizer


def usable_tokenizer(folder: Path, model_name: str, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    """The result of `load_tokenizer`, or None if loading fails, which is warned of, or yields no vocabulary."""
    try:
        tokenizer = load_tokenizer(folder, model_name, trust_remote_code)
    except Exception as error:  # Each class fails in its own way, and a finished run must not be lost to that.
        warnings.warn(f"The tokenizer cannot be loaded ({error!s:.300}).", FallbackWarning, stacklevel=3)
        return None
    # Without its vocabulary, a tokenizer may come out with special tokens only.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 2 else None


def load_processor(location: CheckpointLocation) -> ProcessorMixin:
    """The processor for images and audio of a checkpoint that has one."""
    from transformers import AutoProcessor

    place: str | Path = location.folder
    options = processor_options(location.folder)
    if is_corrected_by_name(location.name):
        # Loaded by the snapshot's path, the processor would get the wrong tokenizer class.
        place = location.name
        options = {key: value for key, value in location.arguments.items() if key != "variant"}
    try:
        return AutoProcessor.from_pretrained(place, trust_remote_code=bool(location.trust_remote_code), **options)
    except Exception as error:  # Often the processor lacks a package, which its error names.
        raise CheckpointError(f"The processor of {location.name} cannot be loaded: {error!s:.400}") from error


def processor_options(folder: Path) -> dict[str, Any]:
    """The arguments for `AutoProcessor` that keep mistral-common's tokenizer out, where the folder has another."""
    if (folder / TEKKEN).is_file() and (folder / _PIPELINE).is_file():
        return {"mistral_format": False}
    return {}


def text_tokenizer(given: PreTrainedTokenizerBase | ProcessorMixin | None) -> PreTrainedTokenizerBase | None:
    """The tokenizer that encodes text and chats, given the user's tokenizer or processor. None gives None.

    A `MistralCommonBackend` of a Tekken vocabulary is converted to an ordinary tokenizer that gives the same ids.
    """
    if isinstance(given, ProcessorMixin):
        given = getattr(given, "tokenizer", given)
    if given is not None and any(kind.__name__ == "MistralCommonBackend" for kind in type(given).__mro__):
        path = Path(given.init_kwargs.get("tokenizer_path") or given._tokenizer_path)
        if path.suffix == ".json":
            return _converted_tekken(path)
    return given


def corrected_files(files: Mapping[str, bytes], model_name: str) -> dict[str, bytes]:
    """The auxiliary files of a model, changed so that any reader of a copy gets the tokenizer of `load_tokenizer`."""
    files = dict(files)
    if is_corrected_by_name(model_name) and has_tokenizer(files):
        settings = json.loads(files.get(_SETTINGS, b"{}"))
        if not _names_own_code(settings):
            # transformers 4 knows TokenizersBackend by this name only.
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
            files[_SETTINGS] = (json.dumps(settings, indent=2) + "\n").encode()
    if _PIPELINE in files and (pipeline := _with_tekken_split(files[_PIPELINE])) is not None:
        files[_PIPELINE] = json.dumps(pipeline, ensure_ascii=False).encode()
    return files


def is_corrected_by_name(model_name: str) -> bool:
    """Whether transformers knows that the repository of this name declares the wrong tokenizer class."""
    patterns = getattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ())
    return any(fnmatch(model_name.lower(), pattern) for pattern in patterns)


def _names_own_code(settings: Mapping[str, Any]) -> bool:
    """Whether a tokenizer_config.json names a tokenizer class in the repository's own code."""
    auto_map = settings.get("auto_map")
    return bool(auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map)


def _with_tekken_split(content: bytes) -> dict[str, Any] | None:
    """The corrected contents of a tokenizer.json that has Mistral's vocabulary and the wrong split, or else None."""
    if b'"[INST]"' not in content or b"{1,3}" not in content:  # This spares most files the parsing.
        return None
    try:
        pipeline = json.loads(content)
        pattern = pipeline["pre_tokenizer"]["pretokenizers"][0]["pattern"]
        vocabulary = pipeline["model"]["vocab"]
        if pattern["Regex"] != _WRONG_SPLIT or any(vocabulary[token] != id_ for token, id_ in _TEKKEN_IDS.items()):
            return None
    except (ValueError, LookupError, TypeError):
        return None
    pattern["Regex"] = _TEKKEN_SPLIT
    return pipeline


@lru_cache(maxsize=1)
def _converted_tekken(path: Path) -> PreTrainedTokenizerBase:
    """An ordinary tokenizer for a tekken.json. Converting takes seconds, and a run asks several times."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # mistral-common adds that token too.
    return tokenizer
