"""Which files beside a model's weights belong to it: tokenizer, processor, further modules, licence and code."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from hf_quant_plugin.checkpoint.sentence_modules import (
    MODULES_FILE,
    ROUTER_FILE,
    all_modules,
    module_files,
    published_name,
)
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.utils.files import read_json
from hf_quant_plugin.utils.wording import some

CARD = "README.md"
#: The vocabulary of Mistral's models, in the format of mistral-common.
TEKKEN = "tekken.json"
#: In all these patterns `*` does not cross a slash, and case does not count.
CHAT_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
#: A folder with one of these files has a tokenizer.
VOCABULARY = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "*vocab*.json", "vocab*.txt", TEKKEN),
    *("*.model", "*.spm", "*.tiktoken"),
)
TOKENIZER = (
    *VOCABULARY,
    *CHAT_TEMPLATES,
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "normalizer.json"),
)
PROCESSOR = ("*processor_config.json",)
#: The files that transformers and sentence-transformers pick up by name.
LOADED = (
    *TOKENIZER,
    *PROCESSOR,
    "generation_config.json",
    "embedding_config.json",
    # The rest belong to sentence-transformers. A copy also gets any other module's folder that modules.json names.
    *(MODULES_FILE, ROUTER_FILE, "sentence_*_config.json", "config_sentence_transformers.json"),
    *(f"?_{module}/config.json" for module in ("pooling", "dense", "normalize", "layernorm", "logitscore")),
    *("?_dense/model.safetensors", "?_layernorm/model.safetensors"),
)
SETTINGS = ("*config.json",)
LEGAL = ("*licen?e*", "notice*", "copying*", "*use_policy*")
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w[\w.]*)?[ \t]+import[ \t]+(\([^)]*|.*)", re.MULTILINE)
_MAX_DEPTH = 3


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a file's path in a repository matches any of the glob patterns. Hidden files never match."""
    name = name.lower()
    hidden = name.startswith(".") or "/." in name
    return not hidden and any(name.count("/") == p.count("/") and fnmatchcase(name, p.lower()) for p in patterns)


def has_tokenizer(names: Iterable[str]) -> bool:
    """Whether a list of file names includes a tokenizer's vocabulary or config."""
    return any(matches(name, VOCABULARY) for name in names)


def all_files(folder: Path) -> list[str]:
    """A folder's files that are neither hidden nor deeply nested, as sorted paths relative to it."""
    names = []
    for parent, folders, files in os.walk(folder):
        place = Path(parent).relative_to(folder)
        folders[:] = [name for name in folders if not name.startswith(".") and len(place.parts) < _MAX_DEPTH]
        names += [(place / name).as_posix() for name in files if not name.startswith(".")]
    return sorted(names)


def auxiliary_files(folder: Path) -> list[str]:
    """The names of the files that go with the model's weights into a copy. Read each with `copying.read_scrubbed`.

    Of Python files, only the model's own are taken: a training script may hold anything. A module's pickled weights
    are listed as the safetensors file that takes their place.
    """
    names = all_files(folder)
    modules = all_modules(folder)
    code = [name for name in names if matches(name, _CODE)] + list(_named_code(folder, names))
    code += [_file_of_class(module.type) for module in modules if module.is_custom]
    wanted = {name for name in names if matches(name, (*LOADED, *LEGAL))} | _imported(folder, code, names)
    wanted.update(module_files(folder, modules, names))
    return sorted(map(published_name, without_outside_links(folder, sorted(wanted))))


def without_outside_links(folder: Path, names: Iterable[str]) -> list[str]:
    """The file names without those that are links leading out of `folder`, of which a warning tells.

    A link in someone else's repository could lead to any file of this machine, and so get it published. The Hub cache's
    own links to its blobs are allowed.
    """
    names = list(names)
    home = folder.resolve()
    snapshots = next((parent for parent in home.parents if parent.name == "snapshots"), None)

    def is_inside(path: Path) -> bool:
        if snapshots and path.is_symlink():
            first_step = Path(os.path.normpath(path.parent / path.readlink()))
            if first_step.parent == snapshots.with_name("blobs") and snapshots.parent.name.startswith("models--"):
                return True
        target = path.resolve()
        visible = target.is_relative_to(home) and not any(p.startswith(".") for p in target.relative_to(home).parts)
        return visible and target.is_file()

    if outside := [name for name in names if not is_inside(home / name)]:
        message = f"Left out, since they are links that lead out of {folder}: {some(outside)}. Copy the files there."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return [name for name in names if name not in outside]


def _named_code(folder: Path, names: list[str]) -> Iterator[str]:
    """The Python files that the configs' `auto_map` entries name, as `module.Class` or `other/repo--module.Class`."""
    for name in names:
        auto_map = read_json(folder / name).get("auto_map") if matches(name, SETTINGS) else None
        for entry in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            for reference in entry if isinstance(entry, list) else [entry]:
                if isinstance(reference, str):
                    yield _file_of_class(reference)


def _file_of_class(reference: str) -> str:
    """The Python file that holds a class with this dotted name."""
    return reference.rpartition(".")[0].replace(".", "/") + ".py"


def _imported(folder: Path, modules: list[str], names: list[str]) -> set[str]:
    """The given Python files, and all that they import from the same folder, directly or not."""
    found: set[str] = set()
    while modules:
        module = modules.pop()
        if module in found or module not in names:
            continue
        found.add(module)
        for source, members in _RELATIVE_IMPORT.findall((folder / module).read_text("utf-8", "replace")):
            # `from .a import b` imports the module a, and `from . import b` the module b.
            targets = [source.replace(".", "/")] if source else re.findall(r"\w+", members)
            for target in targets:
                stem = (Path(module).parent / target).as_posix()
                modules += [f"{stem}.py", f"{stem}/__init__.py"]
    return found
