"""Which files make up a model's repository, going by their names, and keeping private things out of them."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hf_quant_plugin.calibration.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.errors import CheckpointError, HfQuantError
from hf_quant_plugin.loading.shards import INDEX, SINGLE

CARD = "README.md"
PLOT = "layer_error.png"

#: Files that loaders pick up by name. In all these patterns `*` does not cross a slash, and case does not count.
_COMPANIONS = (
    *("generation_config.json", "*processor_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("*vocab*.json", "vocab*.txt", "merges.txt", "bpe.codes", "normalizer.json", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken"),
    # sentence-transformers
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"),
)
_LEGAL = ("*licen?e*", "notice*", "copying*", "*use_policy*")
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
_WEIGHTS = (
    *("model*.safetensors", "*-of-*.safetensors", "*.index.json", "pytorch_model*.bin"),
    *("adapter_config.json", "adapter_model.*", "quantized_weight.pt", "qconfig.json", "quantize_config.json"),
)
RECORDS = (RECIPE_FILE, REPORT_FILE, CARD)
_WRITTEN = ("config.json", RECIPE_FILE, REPORT_FILE, PLOT)
#: What to fetch from a base model's repository. Which of its code is needed shows only once that is here.
SOURCE_PATTERNS = (*_COMPANIONS, *_LEGAL, "*.py", "config.json", "qconfig.json", *RECORDS)
#: Files that would override a tokenizer that was saved without them.
TOKENIZER_SETTINGS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "tokenizer.json")

_SETTINGS = ("*config.json",)
_TOKEN = re.compile(rb"\bhf_[A-Za-z0-9]{34,}\b")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w[\w.]*)?\s+import\s+\(?([\w\s,]*)", re.MULTILINE)
_LOCAL_PATH = re.compile(r"[/~]|\.\.?[/\\]|[A-Za-z]:[/\\]")


def matches(name: str, patterns: Iterable[str]) -> bool:
    name = name.lower()
    hidden = name.startswith(".") or "/." in name
    return not hidden and any(name.count("/") == p.count("/") and fnmatchcase(name, p.lower()) for p in patterns)


def affects_loading(name: str) -> bool:
    """Whether a file left over from another model would be taken for part of this one."""
    return matches(name, (*_WEIGHTS, *_COMPANIONS, *_WRITTEN))


def all_files(folder: Path) -> list[str]:
    """Every file that is not hidden, as a path in the repository."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files if not name.startswith(".")]
    return sorted(names)


def companions(folder: Path) -> list[str]:
    """Tokenizer, processor, licence and code: what a quantized model takes over from its base unchanged."""
    names = all_files(folder)
    code = [name for name in names if matches(name, _CODE)] + list(_named_code(folder, names))
    return sorted({name for name in names if matches(name, (*_COMPANIONS, *_LEGAL))} | _imported(folder, code, names))


def shards(folder: Path) -> list[str]:
    """The weight files that a loader would read."""
    if (folder / SINGLE).is_file():
        return [SINGLE]
    if not (folder / INDEX).is_file():
        raise CheckpointError(f"{folder} has no safetensors weights. `hf-quant convert` writes them.")
    weight_map = read_json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or (missing := set(names) - set(all_files(folder))):
        raise CheckpointError(f"{folder / INDEX} lists {min(missing) if names else 'no shard'}; write it again.")
    return names


def model_files(folder: Path) -> list[str]:
    """What a push takes. Logs, data and scripts that happen to lie in the folder stay behind."""
    weights, names = shards(folder), all_files(folder)
    card = (folder / CARD).read_text("utf-8", "replace") if CARD in names else ""
    shown = [name for name in names if f"]({name})" in card or f'"{name}"' in card]
    fixed = [name for name in names if name in (*_WRITTEN, CARD) or (name == INDEX and weights != [SINGLE])]
    return sorted({*weights, *fixed, *shown, *companions(folder)})


def mirror(folder: Path, names: Iterable[str], draft: Path) -> None:
    """Copy these files, linking the weights where the system allows it."""
    for name in names:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            with suppress(OSError):
                (draft / name).symlink_to((folder / name).resolve())
        if not (draft / name).exists():
            shutil.copyfile(folder / name, draft / name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Download or write it again.") from None
    if not isinstance(data, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Download or write it again.")
    return data


def replace_file(path: Path, content: str | bytes) -> None:
    """Whole or not at all, and never through a link, which might lead into the Hub cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content.encode() if isinstance(content, str) else content)
    draft.replace(path)


def write_json(path: Path, data: dict[str, Any]) -> None:
    replace_file(path, json.dumps(data, indent=2) + "\n")


def scrub(folder: Path) -> None:
    """Remove the local paths and tokens that transformers records in config files when it saves them."""
    for name in all_files(folder):
        if matches(name, _SETTINGS) and (clean := _scrubbed(data := read_json(folder / name))) != data:
            write_json(folder / name, clean)


def refuse_tokens(folder: Path, names: Iterable[str], token: str | None) -> None:
    for name in names:
        if not name.endswith(".safetensors"):
            content = (folder / name).read_bytes()
            # A short token, as a private server might accept, would be found in any vocabulary.
            if _TOKEN.search(content) or (token and len(token) >= 16 and token.encode() in content):
                raise HfQuantError(f"{folder / name} contains an access token; remove it, then push again.")


def _scrubbed(data: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in data.items() if not _is_private(key, value)}
    return {key: _scrubbed(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if key in ("token", "use_auth_token", "hf_token"):
        return True
    if key.endswith("name_or_path"):  # code in some repositories reads a Hub id here
        return value.count("/") != 1 or bool(_LOCAL_PATH.match(value)) or os.path.isdir(value)  # noqa: PTH112
    return (key.endswith("_file") or key == "cache_dir") and bool(_LOCAL_PATH.match(value))


def _named_code(folder: Path, names: list[str]) -> Iterator[str]:
    """The modules of `auto_map` entries, which read `module.Class` or `other/repo--module.Class`."""
    for name in names:
        auto_map = read_json(folder / name).get("auto_map") if matches(name, _SETTINGS) else None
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
