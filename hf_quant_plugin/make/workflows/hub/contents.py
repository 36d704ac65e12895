"""Choosing the files of a folder that make up a repository, and keeping private things out of them."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from hf_quant_plugin.checkpoint.auxiliary import (
    CARD,
    LOADED,
    all_files,
    auxiliary_files,
    matches,
    without_outside_links,
)
from hf_quant_plugin.checkpoint.copying import read_scrubbed
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, REPORT_FILE
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import CheckpointError, HfQuantError
from hf_quant_plugin.utils.files import replace_file
from hf_quant_plugin.write.runtimes.table import file_format_of
from hf_quant_plugin.write.saving.ownership import PLOT

_WEIGHTS = (
    *("model*.safetensors", "*-of-*.safetensors", "*.index.json", "pytorch_model*.bin"),
    *("adapter_config.json", "adapter_model.*", "quantized_weight.pt", "qconfig.json", "quantize_config.json"),
)
_WEIGHT_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".ggml", ".onnx", ".h5", ".keras", ".msgpack"),
    *(".npz", ".ot", ".pb", ".tflite", ".mlmodel", ".nemo", ".pte", ".engine", ".pdparams", ".pkl", ".joblib"),
)
_WRITTEN = ("config.json", RECIPE_FILE, REPORT_FILE, FOLDS_FILE, PLOT)
#: The target of a link or an image in a card, in Markdown or in HTML.
_LINK_TARGET = re.compile(r'(?:\]\(|(?:src|href)=")(?:\./)?([^\s")]+)')
_TOKEN = re.compile(rb"\bhf_[A-Za-z0-9]{34,}\b")


def is_weights(name: str) -> bool:
    """Whether a file is among the weights of a model for transformers."""
    return matches(name, _WEIGHTS)


def is_weights_in_any_format(name: str) -> bool:
    """Whether a file holds or indexes weights for any library, in any folder."""
    return is_weights(name) or (name.lower().endswith(_WEIGHT_SUFFIXES) and not name.endswith("training_args.bin"))


def is_beside_runtime_file(name: str) -> bool:
    """Whether a checkpoint's file is also published beside a runtime's file, such as a GGUF file.

    The weights, the config and the tokenizer are not, because the runtime's file holds them.
    """
    return not (is_weights(name) or matches(name, (*LOADED, FOLDS_FILE, "config.json", "*.safetensors", "*.py")))


def affects_loading(name: str) -> bool:
    """Whether a file of this name, if it were left over from another model, would be taken for part of this one."""
    return matches(name, (*_WEIGHTS, *LOADED, *_WRITTEN))


def model_files(checkpoint: CheckpointSource) -> list[str]:
    """The names of the files that a push takes. Logs, data and scripts that happen to lie in the folder stay behind."""
    folder, names = checkpoint.folder, all_files(checkpoint.folder)
    if checkpoint.is_pickled:
        raise CheckpointError(f"{folder} has no safetensors weights. `hf-quant convert` writes them.")
    weights = [path.relative_to(folder).as_posix() for path in checkpoint.weight_files]
    card = (folder / CARD).read_text("utf-8", "replace") if CARD in names else ""
    wanted = {*_WRITTEN, CARD, *_LINK_TARGET.findall(card)}
    if weights != [SINGLE]:
        wanted.add(INDEX)
    small = without_outside_links(folder, (name for name in names if name in wanted))
    if "config.json" not in small:
        raise CheckpointError(f"{folder} has no config.json of its own. Copy it there.")
    return sorted({*weights, *auxiliary_files(folder), *small})


def mirror(folder: Path, names: Iterable[str], draft: Path) -> None:
    """Copy these files of a folder to a draft, without local paths and tokens. Weights are linked instead of copied."""
    for name in names:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        # A pickled module of sentence-transformers is listed under the name that it gets once it is converted.
        if name.endswith(".safetensors") and (folder / name).exists():
            link(folder / name, draft / name)
        else:
            replace_file(draft / name, read_scrubbed(folder, name))


def link(original: Path, path: Path) -> None:
    """Make `path` a symbolic link to `original`, or a copy of it where the system allows no links."""
    try:
        path.symlink_to(original.resolve())
    except OSError:
        shutil.copyfile(original, path)


def refuse_tokens(folder: Path, names: Iterable[str], token: str | None) -> None:
    """Raise if one of these files, weights aside, contains the user's access token or text that looks like one."""
    for name in names:
        if not name.endswith(".safetensors") and file_format_of(name) is None:
            content = (folder / name).read_bytes()
            # A short token, as a private server might accept, would be found in any vocabulary.
            if _TOKEN.search(content) or (token and len(token) >= 16 and token.encode() in content):
                raise HfQuantError(f"The model was not pushed: {name} contains an access token. Remove it from there.")
