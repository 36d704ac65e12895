"""A summary of what a checkpoint holds, made from its config and the headers of its files."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.protocol import FormatReader
from hf_quant_plugin.checkpoint.readers.registry import has_neural_compressor_weights, open_reader
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.modeling.expert_names import mentions_experts
from hf_quant_plugin.modeling.names import with_server_names

#: Without the model, only its name tells an embedding from a Linear.
_EMBEDDINGS = ("embed", "wte", "wpe", "shared", "relative_attention_bias")


@dataclass(frozen=True)
class LayerInfo:
    """The shape, scheme and size of one stored matrix. `scheme` is None if the matrix is dense."""

    name: str
    rows: int
    columns: int
    scheme: Scheme | None
    bytes: int


@dataclass(frozen=True)
class GroupInfo:
    """The totals of all layers that have one scheme. Bytes and bits include scales and zero points."""

    scheme: str
    format: str
    layers: list[str]
    weights: int
    bytes: int
    bits_per_weight: float


@dataclass(frozen=True)
class CheckpointInfo:
    """The summary of a checkpoint that `hf-quant inspect` prints: its format, size, schemes and layers."""

    source: str
    #: The name of the checkpoint's format in `readers/registry.py`, or "dense".
    dialect: str
    architecture: str | None
    #: The size of all tensors, and the number of values that they stand for.
    file_bytes: int
    parameters: int
    bits_per_weight: float
    groups: list[GroupInfo]
    #: The names of the matrices that are not quantized, embeddings aside.
    skipped: list[str]
    kv_cache: str | None
    layers: list[LayerInfo]
    version: int = 1

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain data, for JSON."""
        layers = [{**vars(layer), "scheme": str(layer.scheme) if layer.scheme else None} for layer in self.layers]
        return {**vars(self), "groups": [asdict(group) for group in self.groups], "layers": layers}


def _packed_layer(reader: FormatReader, name: str, found: Mapping[str, Stored], is_downloaded: bool) -> LayerInfo:
    """The LayerInfo of a quantized layer, whose tensors are `found`."""
    spellings = ([name], [name, f"model.{name}"], with_server_names([name]))
    schemes = (
        reader.config.scheme_for(names, [kind]) for kind in ("Linear", "Embedding", "Conv1D") for names in spellings
    )
    scheme = next(filter(None, schemes), None)
    if scheme is None:
        raise checks.fault(
            f"{name}.{min(found)}", "is unexpected: the config ignores that layer, or does not target it"
        )
    codes = found.get("weight_packed")
    if not is_downloaded and "weight_shape" in found and codes is not None and len(codes.shape) == 2:
        # The exact width is a value, not a header. A last word that is not full makes this a little too large.
        rows, columns = codes.shape[0], codes.shape[1] * 32 // scheme.weights.num_bits
    elif "weight" in found and len(shape := found["weight"].shape) == 3:
        rows, columns = shape[0] * shape[1], shape[2]
    else:
        rows, columns = reader.shape(name)
    size = sum(stored.nbytes for leaf, stored in found.items() if leaf != "weight_shape")
    return LayerInfo(name, rows, columns, scheme, size)


def _dense_layers(tensors: Mapping[str, Stored]) -> list[LayerInfo]:
    """The LayerInfo of each dense matrix and stack of experts. Embeddings are left out."""
    layers = []
    for key, stored in tensors.items():
        name = key.removesuffix(".weight")
        is_embedding = any(word in name.rpartition(".")[2] for word in _EMBEDDINGS)
        is_matrix = len(stored.shape) == 2 and key.endswith(".weight") and not is_embedding
        if is_matrix or (len(stored.shape) == 3 and mentions_experts(key)):
            layers.append(LayerInfo(name, torch.Size(stored.shape[:-1]).numel(), stored.shape[-1], None, stored.nbytes))
    return layers


def _groups(layers: list[LayerInfo]) -> list[GroupInfo]:
    """The totals of the quantized layers, one GroupInfo for each scheme and format."""
    members: dict[tuple[str, str], list[LayerInfo]] = {}
    for layer in layers:
        if layer.scheme is not None:
            members.setdefault((str(layer.scheme), layer.scheme.format), []).append(layer)
    groups = []
    for (scheme, stored_as), same in members.items():
        weights = sum(layer.rows * layer.columns for layer in same)
        size = sum(layer.bytes for layer in same)
        groups.append(GroupInfo(scheme, stored_as, [layer.name for layer in same], weights, size, 8 * size / weights))
    return groups


def inspect_checkpoint(source: CheckpointSource) -> CheckpointInfo:
    """The summary of a checkpoint, from its config and headers. No model is built, and no remote code is run."""
    declared = source.declared
    settings = None if declared is None else declared.settings()
    if settings is None and declared is not None:
        method = declared.raw.get("quant_method")
        raise UnsupportedError(f"{source.name} has quant_method {method!r}, which this package does not read.")
    tensors = source.headers() or source.tensors()
    files = source.weight_files if source.is_downloaded else []

    kind = "dense"
    dense = tensors
    packed = []
    kv = None
    if settings is not None or has_neural_compressor_weights(files):
        reader = open_reader(settings, files, tensors)
        kind = declared.format.name if declared and declared.format else "neural-compressor"
        dense = reader.dense
        kv = reader.config.kv_cache_scheme
        packed = [_packed_layer(reader, name, found, bool(files)) for name, found in reader.quantized.items()]
    skipped = _dense_layers(dense)
    size = sum(stored.nbytes for stored in tensors.values())
    count = sum(layer.rows * layer.columns for layer in packed)
    count += sum(torch.Size(stored.shape).numel() for stored in dense.values())
    return CheckpointInfo(
        source=source.name,
        dialect=kind,
        architecture=next(map(str, source.raw_config.get("architectures") or ()), None),
        file_bytes=size,
        parameters=count,
        bits_per_weight=8 * size / max(count, 1),
        groups=_groups(packed),
        skipped=[layer.name for layer in skipped],
        kv_cache=None if kv is None else str(kv),
        layers=packed + skipped,
    )
