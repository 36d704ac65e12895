"""What a checkpoint holds, from its config and the headers of its files."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, is_offline_mode
from huggingface_hub.errors import EntryNotFoundError, SafetensorsParsingError

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.base import FormatReader
from hf_quant_plugin.checkpoint.readers.compressed_tensors import CompressedTensors
from hf_quant_plugin.checkpoint.readers.table import find_settings, open_reader, read_settings
from hf_quant_plugin.checkpoint.shards import SINGLE, listed_shards
from hf_quant_plugin.checkpoint.tensors import Stored, open_files, stored_from_header
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.loading.auto import Source, fetch
from hf_quant_plugin.utils.files import read_json

_PICKLE = "pytorch_model.bin"
#: Without the model, only its name tells an embedding from a Linear.
_EMBEDDINGS = ("embed", "wte", "wpe", "shared", "relative_attention_bias")
_UNCOUNTED = ("scale_bf16_to_fp8", "weight_shape")


@dataclass(frozen=True)
class LayerInfo:
    """A matrix under its stored name. `scheme` is None if it is dense."""

    name: str
    rows: int
    columns: int
    scheme: Scheme | None
    bytes: int


@dataclass(frozen=True)
class GroupInfo:
    """The layers of one scheme. Bytes and bits include scales and zero points."""

    scheme: str
    format: str
    layers: list[str]
    weights: int
    bytes: int
    bits_per_weight: float


@dataclass(frozen=True)
class CheckpointInfo:
    source: str
    #: "compressed-tensors", "neural-compressor" or "dense".
    dialect: str
    architecture: str | None
    #: The size of all tensors, and the number of values that they stand for.
    file_bytes: int
    parameters: int
    bits_per_weight: float
    groups: list[GroupInfo]
    #: The dense matrices, embeddings aside.
    skipped: list[str]
    kv_cache: str | None
    layers: list[LayerInfo]
    version: int = 1

    def to_dict(self) -> dict[str, Any]:
        layers = [{**vars(layer), "scheme": layer.scheme and str(layer.scheme)} for layer in self.layers]
        return {**vars(self), "groups": [asdict(group) for group in self.groups], "layers": layers}


def _remote_headers(repo: str, shards: list[str], options: dict[str, Any]) -> dict[str, Stored] | None:
    api, tensors = HfApi(token=options.get("token")), {}
    for shard in shards:
        path = "/".join(filter(None, [options.get("subfolder"), shard]))
        try:
            headers = api.parse_safetensors_file_metadata(repo, path, revision=options.get("revision")).tensors
        except EntryNotFoundError:
            return None
        except SafetensorsParsingError as error:
            raise CheckpointError(f"{shard} is cut off or damaged ({error}).") from None
        tensors.update({name: stored_from_header(name, head.dtype, head.shape) for name, head in headers.items()})
    return tensors


def read_headers(source: Source, options: dict[str, Any]) -> tuple[list[Path], dict[str, Stored]]:
    """The weight files that are on this machine, and every tensor. Remote safetensors cannot be `read`."""
    remote = not (Path(source).is_dir() or options.get("local_files_only") or is_offline_mode())
    for name in (SINGLE, _PICKLE, neural_compressor.WEIGHTS_FILE):
        index = fetch(source, f"{name}.index.json", **options)
        shards = [name] if index is None else listed_shards(index)
        if remote and name == SINGLE and (tensors := _remote_headers(str(source), shards, options)):
            return [], tensors
        files = {shard: fetch(source, shard, **options) for shard in shards}
        if name == neural_compressor.WEIGHTS_FILE:
            fetch(source, neural_compressor.CONFIG_FILE, **options)
        if len(found := [file for file in files.values() if file]) == len(shards):
            return found, open_files(found)
        if shards != [name]:
            raise CheckpointError(f"{source} lacks the shard {next(s for s in shards if not files[s])}.")
    raise CheckpointError(f"{source} has no {SINGLE}, {_PICKLE} or {neural_compressor.WEIGHTS_FILE}.")


def _packed_layer(dialect: FormatReader, name: str, found: Mapping[str, Stored], local: bool) -> LayerInfo:
    spellings = ([name], [name, f"model.{name}"])
    schemes = (
        dialect.config.scheme_for(names, [kind]) for kind in ("Linear", "Embedding", "Conv1D") for names in spellings
    )
    scheme = next(filter(None, schemes), None)
    if scheme is None:
        raise checks.fault(
            f"{name}.{min(found)}", "is unexpected: the config ignores that layer, or does not target it"
        )
    if (
        not local
        and "weight_shape" in found
        and len((codes := found.get("weight_packed") or found["weight_shape"]).shape) == 2
    ):
        # The exact width is a value, not a header. A last word that is not full makes this a little too large.
        rows, columns = codes.shape[0], codes.shape[1] * 32 // scheme.weights.num_bits
    else:
        rows, columns = dialect.shape(name)
    size = sum(stored.nbytes for leaf, stored in found.items() if leaf not in _UNCOUNTED)
    return LayerInfo(name, rows, columns, scheme, size)


def _dense_layers(tensors: Mapping[str, Stored]) -> list[LayerInfo]:
    layers = []
    for key, stored in tensors.items():
        name = key.removesuffix(".weight")
        matrix = (
            len(stored.shape) == 2 and key != name and not any(word in name.rpartition(".")[2] for word in _EMBEDDINGS)
        )
        if matrix or (len(stored.shape) == 3 and "experts" in key):
            layers.append(LayerInfo(name, torch.Size(stored.shape[:-1]).numel(), stored.shape[-1], None, stored.nbytes))
    return layers


def _groups(layers: list[LayerInfo]) -> list[GroupInfo]:
    members: dict[tuple[str, str], list[LayerInfo]] = {}
    for layer in layers:
        if layer.scheme is not None:
            members.setdefault((str(layer.scheme), layer.scheme.format), []).append(layer)
    groups = []
    for (scheme, stored_as), same in members.items():
        weights, size = sum(layer.rows * layer.columns for layer in same), sum(layer.bytes for layer in same)
        groups.append(GroupInfo(scheme, stored_as, [layer.name for layer in same], weights, size, 8 * size / weights))
    return groups


def inspect_checkpoint(source: Source, **hub_options: Any) -> CheckpointInfo:
    """Describe a folder or a Hub repository. No model is built, and no remote code is run."""
    path = fetch(source, "config.json", **hub_options)
    config = {} if path is None else read_json(path)
    raw, legacy, nested = find_settings(
        [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    )
    settings = read_settings(raw, legacy, nested)
    if settings is None and raw is not None:
        raise UnsupportedError(
            f"{source} has quant_method {raw.get('quant_method')!r}, which this package does not read."
        )
    files, tensors = read_headers(source, hub_options)
    kind, dense, packed, kv = "dense", tensors, [], None
    if settings is not None or any(file.name == neural_compressor.WEIGHTS_FILE for file in files):
        dialect = open_reader(settings, files, tensors)
        kind = "compressed-tensors" if isinstance(dialect, CompressedTensors) else "neural-compressor"
        dense, kv = dialect.dense, dialect.config.kv_cache_scheme
        packed = [_packed_layer(dialect, name, found, bool(files)) for name, found in dialect.quantized.items()]
    skipped = _dense_layers(dense)
    size = sum(stored.nbytes for stored in tensors.values())
    count = sum(layer.rows * layer.columns for layer in packed) + sum(
        torch.Size(t.shape).numel() for t in dense.values()
    )
    return CheckpointInfo(
        source=str(source),
        dialect=kind,
        architecture=next(map(str, config.get("architectures") or ()), None),
        file_bytes=size,
        parameters=count,
        bits_per_weight=8 * size / max(count, 1),
        groups=_groups(packed),
        skipped=[layer.name for layer in skipped],
        kv_cache=None if kv is None else str(kv),
        layers=packed + skipped,
    )
