"""The modules of a sentence-transformers model, such as its pooling, which modules.json lists with their folders."""

import json
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hf_quant_plugin.checkpoint.shards import SINGLE, inside
from hf_quant_plugin.errors import CheckpointError, FallbackWarning, UnsupportedError
from hf_quant_plugin.utils.files import read_json

MODULES_FILE = "modules.json"
ROUTER_FILE = "router_config.json"
#: A module's weights as a pickle. A copy gets them as safetensors, which sentence-transformers prefers.
PICKLED_WEIGHTS = "pytorch_model.bin"
_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib")
#: Asym is the Router of earlier releases.
_ROUTERS = ("Router", "Asym")
_MAX_DEPTH = 3
#: The flags by which older releases name the pooling modes, in the order in which their results are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class SentenceModule(NamedTuple):
    """One entry of a sentence-transformers model's modules.json: a module's class and its folder."""

    #: The full name of the module's class, such as `sentence_transformers.models.Pooling`.
    type: str
    #: The module's folder within the model's, or an empty string if its files lie beside the weights.
    path: str

    @property
    def class_name(self) -> str:
        """The name of the module's class without its package, such as `Pooling`."""
        return self.type.rpartition(".")[2]

    @property
    def is_custom(self) -> bool:
        """Whether the module's class comes from outside sentence-transformers, such as from the model's own code."""
        return not self.type.startswith("sentence_transformers.")


def parse_modules(content: bytes) -> list[SentenceModule]:
    """The modules that a modules.json lists, in order. A path that leads out of the model's folder is an error."""
    try:
        entries = json.loads(content)
        return [_module(MODULES_FILE, entry["type"], entry["path"]) for entry in entries]
    except CheckpointError:
        raise
    except (ValueError, RecursionError, TypeError, KeyError):
        raise CheckpointError(
            f"{MODULES_FILE} cannot be read as a list of modules, each with a type and a path. "
            "Download or write it again."
        ) from None


def _module(named_in: str, kind: object, path: object) -> SentenceModule:
    """The SentenceModule for an entry of the file `named_in`, once its untrusted path has been checked."""
    if not isinstance(path, str):
        raise CheckpointError(f"{named_in} has the path {path!r:.80}, which is not text. Download or write it again.")
    parts = PurePosixPath(inside(named_in, path).replace("\\", "/")).parts
    if len(parts) > _MAX_DEPTH or any(part.startswith(".") for part in parts):
        raise CheckpointError(
            f"{named_in} names {path!r:.200}, which is hidden or too deeply nested. Move that module."
        )
    return SentenceModule(str(kind), "/".join(parts))


def all_modules(folder: Path) -> list[SentenceModule]:
    """The sentence-transformers modules of the model in `folder`, followed by those within its routers.

    The list is empty if the folder has no modules.json.
    """
    if not (folder / MODULES_FILE).is_file():
        return []
    modules = parse_modules((folder / MODULES_FILE).read_bytes())
    opened = set()
    for module in modules:  # The list grows, since a router may hold another.
        if module.class_name in _ROUTERS and module.path not in opened:
            opened.add(module.path)
            modules += _routed(folder, module)
    return modules


def _routed(folder: Path, router: SentenceModule) -> list[SentenceModule]:
    """The modules that a Router module's config lists."""
    for name in (ROUTER_FILE, "config.json"):
        if (config := folder / router.path / name).is_file():
            types = read_json(config).get("types")
            if not isinstance(types, dict):
                raise CheckpointError(f"{config} does not list the router's modules. Download or write it again.")
            return [_module(name, kind, str(PurePosixPath(router.path, path))) for path, kind in types.items()]
    return []


def module_files(folder: Path, modules: Collection[SentenceModule], names: Collection[str]) -> list[str]:
    """The files among `names` that lie in the folder of a sentence-transformers module.

    The only pickles among them are weights that have no safetensors file beside them, and must be converted.
    """
    by_path = {module.path: module for module in modules if module.path}
    if linked := [path for path in by_path if (folder / path).resolve() != folder.resolve() / path]:
        raise CheckpointError(f"{MODULES_FILE} names {linked[0]}, which is a link in {folder}. Copy the files there.")
    files = []
    for name in names:
        parents = (parent.as_posix() for parent in PurePosixPath(name).parents)
        module = next((by_path[parent] for parent in parents if parent in by_path), None)
        if module is not None and (not name.lower().endswith(_PICKLES) or _needs_converting(name, module, names)):
            files.append(name)
    return files


def _needs_converting(pickle: str, module: SentenceModule, names: Collection[str]) -> bool:
    """Whether a pickle holds a module's only weights. A pickle that is needed and cannot be converted is refused."""
    path = PurePosixPath(pickle)
    beside = [other.name for other in map(PurePosixPath, names) if other.parent == path.parent]
    if any(name.endswith(".safetensors") for name in beside):
        return False
    if path.name == PICKLED_WEIGHTS:
        if module.is_custom:
            message = f"{pickle} is passed on as {SINGLE}. Check that the code of {module.type:.200} reads that file."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return True
    if PICKLED_WEIGHTS not in beside and (module.is_custom or path.name.startswith("pytorch_model")):
        raise UnsupportedError(
            f"The module {module.path} keeps {path.name}, a pickle, and pickles are never passed on. "
            "Load the model in sentence-transformers and save it again, so that it has safetensors."
        )
    return False


def published_name(name: str) -> str:
    """The name that a module's file has in a copy of the model, where pickled weights become safetensors."""
    path = PurePosixPath(name)
    return path.with_name(SINGLE).as_posix() if path.name == PICKLED_WEIGHTS else name


def pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    """The modes whose results make up an embedding, from the config of a Pooling module in any of its spellings.

    As in sentence-transformers, a config that names none means the mean.
    """
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    return [str(mode) for mode in modes] if isinstance(modes, list) else [str(modes)]
