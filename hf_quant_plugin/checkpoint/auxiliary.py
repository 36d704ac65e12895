"""The files beside a model's weights that quantizing leaves as they are: tokenizer, processor, licence, code."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import tqdm

from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.utils.files import read_json, replace_file

#: Files that loaders pick up by name. In all these patterns `*` does not cross a slash, and case does not count.
LOADED = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("*vocab*.json", "vocab*.txt", "merges.txt", "bpe.codes", "normalizer.json", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken"),
    # sentence-transformers
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("?_pooling/config.json", "?_dense/config.json", "?_dense/model.safetensors"),
)
SETTINGS = ("*config.json",)
_LEGAL = ("*licen?e*", "notice*", "copying*", "*use_policy*")
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
#: These would override a tokenizer that was saved without them.
_TOKENIZER_PARTS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "tokenizer.json")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w[\w.]*)?[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE)
_MAX_DEPTH = 3


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def matches(name: str, patterns: Iterable[str]) -> bool:
    name = name.lower()
    hidden = name.startswith(".") or "/." in name
    return not hidden and any(name.count("/") == p.count("/") and fnmatchcase(name, p.lower()) for p in patterns)


def all_files(folder: Path) -> list[str]:
    """The files that are neither hidden nor deeply nested, as paths in a repository."""
    names = []
    for parent, folders, files in os.walk(folder):
        place = Path(parent).relative_to(folder)
        folders[:] = [name for name in folders if not name.startswith(".") and len(place.parts) < _MAX_DEPTH]
        names += [(place / name).as_posix() for name in files if not name.startswith(".")]
    return sorted(names)


def companions(folder: Path) -> list[str]:
    """Of Python files, only the model's own: a training script may hold anything."""
    names = all_files(folder)
    code = [name for name in names if matches(name, _CODE)] + list(_named_code(folder, names))
    return sorted({name for name in names if matches(name, (*LOADED, *_LEGAL))} | _imported(folder, code, names))


def copy_auxiliary_files(source: Path, folder: Path) -> None:
    """Add those that `folder` lacks. A tokenizer that is there may have been changed, so it stays as it is."""
    has_tokenizer = (folder / "tokenizer_config.json").exists()
    for name in companions(source):
        if not ((has_tokenizer and name in _TOKENIZER_PARTS) or (folder / name).exists()):
            replace_file(folder / name, (source / name).read_bytes())


def download_companions(repo_id: str, also: Iterable[str] = (), subfolder: str = "", **hub_options: Any) -> Path:
    """The folder in the Hub cache that holds them, with config.json and the files named in `also`."""
    wanted = (*LOADED, *_LEGAL, "*.py", "config.json", *also)
    any_case = (re.sub("[a-zA-Z]", lambda letter: f"[{letter[0]}{letter[0].swapcase()}]", name) for name in wanted)
    patterns = [f"{subfolder}/{pattern}".lstrip("/") for pattern in any_case]
    try:
        return Path(snapshot_download(repo_id, allow_patterns=patterns, tqdm_class=_NoBar, **hub_options), subfolder)
    except LocalEntryNotFoundError:
        where = {key: hub_options.get(key) for key in ("cache_dir", "revision")}
        config = try_to_load_from_cache(repo_id, f"{subfolder}/config.json".lstrip("/"), **where)
        if not isinstance(config, str):
            raise
    message = f"The Hub cannot be reached, so only the cached files of {repo_id} are used; its licence may be missing."
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return Path(config).parent


def _named_code(folder: Path, names: list[str]) -> Iterator[str]:
    """The modules of `auto_map` entries, which read `module.Class` or `other/repo--module.Class`."""
    for name in names:
        auto_map = read_json(folder / name).get("auto_map") if matches(name, SETTINGS) else None
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            for reference in entry if isinstance(entry, list) else [entry]:
                if isinstance(reference, str):
                    yield reference.rpartition(".")[0].replace(".", "/") + ".py"


def _imported(folder: Path, modules: list[str], names: list[str]) -> set[str]:
    """These modules, and those that they import from the same folder, directly or not."""
    found: set[str] = set()
    while modules:
        module = modules.pop()
        if module in found or module not in names:
            continue
        found.add(module)
        for source, members in _RELATIVE_IMPORT.findall((folder / module).read_text("utf-8", "replace")):
            for target in [source.replace(".", "/")] if source else re.findall(r"\w+", members):
                stem = (Path(module).parent / target).as_posix()
                modules += [f"{stem}.py", f"{stem}/__init__.py"]
    return found
