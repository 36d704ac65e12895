"""Finding a checkpoint's weight files, and what can be learnt about them without loading a model."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, is_offline_mode
from torch import Tensor
from transformers import CONFIG_MAPPING

from hf_quant_plugin.checkpoint.gguf.model import open_gguf
from hf_quant_plugin.checkpoint.gguf.names import is_gguf
from hf_quant_plugin.checkpoint.location import CheckpointLocation
from hf_quant_plugin.checkpoint.readers import gptq, neural_compressor
from hf_quant_plugin.checkpoint.readers.registry import Declared
from hf_quant_plugin.checkpoint.shards import INDEX, SINGLE, inside, listed_shards, with_variant
from hf_quant_plugin.checkpoint.tensors import Stored, open_files, stored_from_header
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import file_digest

#: The files that hold or list a model's weights, in the order in which transformers looks for them.
_ENTRY_FILES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json", neural_compressor.WEIGHTS_FILE)


def find_weight_names(
    location: CheckpointLocation,
    config: Mapping[str, Any],
    exists: Callable[[str], object],
    declaration: Callable[[], Declared | None],
) -> list[str]:
    """The names of a checkpoint's weight files, or an empty list if it has none.

    `exists` tells whether a file is there. `declaration` gives the quantization config. It may cost requests to the
    Hub, so it is called only if the weights have none of the usual names.
    """
    if named := config.get("transformers_weights"):
        candidates = [inside(location.name, str(named))]
    else:
        candidates = [with_variant(name, location.variant) for name in _ENTRY_FILES]
    entry = next(filter(exists, candidates), None)
    if entry is None:
        entry = next(filter(exists, _autogptq_names(location, declaration())), None)
    if entry is None:
        return []
    index = location.file(entry) if entry.endswith(".json") else None
    if index is None:
        return [entry]
    names = listed_shards(index)
    if not names:
        raise CheckpointError(f"{index} lists no shard. Download or write it again.")
    return names


def _autogptq_names(location: CheckpointLocation, declared: Declared | None) -> list[str]:
    """The names that AutoGPTQ may have given the weights, if the checkpoint is in GPTQ's format."""
    if declared is None or not declared.is_foreign or not gptq.recognises(declared):
        return []
    return [inside(location.name, name) for name in gptq.weight_names(declared.raw)]


def architecture_files(config: Mapping[str, Any]) -> Sequence[str]:
    """The further weight files that the model's config class lists as its `extra_files`."""
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return getattr(CONFIG_MAPPING[model_type], "extra_files", ())
    return ()


def open_weights(files: Sequence[str | Path]) -> dict[str, Stored]:
    """The tensors of a checkpoint's weight files, unread and under the names of transformers."""
    return open_gguf(Path(files[0])).tensors() if files and is_gguf(files[0]) else open_files(files)


def open_unmapped(files: Sequence[Path], is_pickled: bool) -> dict[str, Stored]:
    """The tensors of weight files, such that each `read` returns memory of its own.

    A pickle cannot be read in parts, so the first read loads all of them whole.
    """
    tensors = open_weights(files)
    if not is_pickled:
        return {name: stored.unmapped() for name, stored in tensors.items()}

    @cache
    def all_values() -> dict[str, Tensor]:
        return {name: stored.read() for name, stored in tensors.items()}

    def copy_of(name: str) -> Tensor:
        return all_values()[name].clone()

    return {name: Stored.computed(t.shape, t.dtype, partial(copy_of, name)) for name, t in tensors.items()}


def hub_headers(location: CheckpointLocation) -> dict[str, Stored] | None:
    """The shapes and dtypes of a Hub repository's tensors, fetched without the weights. None if that fails."""
    if is_offline_mode() or location.download_options.get("local_files_only"):
        return None
    api = HfApi(token=location.token)
    index = location.file(with_variant(INDEX, location.variant))
    shards = listed_shards(index) if index else [with_variant(SINGLE, location.variant)]
    headers = {}
    for shard in shards:
        path = Path(location.subfolder, shard).as_posix()
        try:
            found = api.parse_safetensors_file_metadata(location.name, path, revision=location.commit).tensors
        except errors.SafetensorsParsingError as error:
            raise CheckpointError(f"{shard} is cut off or damaged ({error}).") from None
        except (OSError, errors.HTTPError):  # Whatever is really wrong shows when the weights are fetched.
            return None
        headers.update({name: stored_from_header(name, t.dtype, t.shape) for name, t in found.items()})
    return dict(sorted(headers.items()))


def digest_of(files: Iterable[Path]) -> str:
    """One SHA-256 digest of the contents of several files."""
    digest = hashlib.sha256()
    for path in files:
        # The Hub cache names large files by their SHA-256, so those need not be read.
        blob = path.resolve()
        is_named_by_digest = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
        digest.update(bytes.fromhex(blob.name if is_named_by_digest else file_digest(path)))
    return digest.hexdigest()
