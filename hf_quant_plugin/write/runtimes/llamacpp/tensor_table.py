"""The tensors of a GGUF file: their names, types and sizes. Only shapes are needed."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.write.runtimes.file_format import PlannedLayer
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types
from hf_quant_plugin.write.runtimes.llamacpp.architectures import architecture_of
from hf_quant_plugin.write.runtimes.llamacpp.header import Header

_EMBEDDING = "token_embd.weight"
_HEAD = "output.weight"
RANK_HEAD = "cls.output.weight"
_ALIGNMENT = 32
#: These bytes leave room for the file's first bytes, the keys that the writer adds and the model's name.
_PREAMBLE_BYTES = 512


@dataclass(frozen=True)
class GgufTensor:
    """The name, the GGML type and the shape of one tensor of a GGUF file."""

    name: str
    kind: str
    shape: tuple[int, ...]
    #: The paths of the modules that the tensor comes from: one, one for each expert, or none for a Header's tensor.
    paths: tuple[str, ...] = ()

    @property
    def leaf(self) -> str:
        """The last part of the tensor's name: `weight`, `bias`, or `scale` for the inverse of NVFP4's global scale."""
        return self.name.rpartition(".")[2]

    @property
    def nbytes(self) -> int:
        """The size of the tensor's data in the file."""
        columns, size = ggml_types.BLOCK_SIZES[self.kind]
        return math.prod(self.shape) // columns * size


def lay_out(
    header: Header, model: PreTrainedModel, packed: Mapping[str, object], type_of: Callable[[str, int], str]
) -> list[GgufTensor]:
    """The tensors of the GGUF file for a model whose experts are split. Any vision tower is left out.

    `packed` has an object for each quantized module, the same one where modules are tied. `type_of` gives the GGML type
    of such a module from its path and its number of columns.
    """
    names = _gguf_names(model)

    def weight_of(name: str) -> object:
        return packed.get(names[name][0]) or model.get_submodule(names[name][0]).weight

    if _HEAD in names and weight_of(_HEAD) is weight_of(_EMBEDDING):
        del names[_HEAD]
    entries = [GgufTensor(name, "F32", tuple(tensor.shape)) for name, tensor in header.tensors.items()]
    for name, paths in names.items():
        first = getattr(model.get_submodule(paths[0]), name.rpartition(".")[2])
        # llama.cpp takes norms, biases and routers as float32 only.
        is_matrix = first.dim() == 2 and "ffn_gate_inp" not in name
        dense = ggml_types.FLOAT_TYPES.get(first.dtype, "F32") if is_matrix else "F32"
        kind = _common_type(name, {type_of(p, first.shape[1]) if is_matrix and p in packed else dense for p in paths})
        shape = (len(paths), *first.shape) if "_exps." in name else tuple(first.shape)
        entries.append(GgufTensor(name, kind, shape, tuple(paths)))
        if kind == "NVFP4":
            entries.append(GgufTensor(name.removesuffix("weight") + "scale", "F32", (len(paths),), tuple(paths)))
    if header.rank_tokens:
        entries.append(_rank_head(entries, _HEAD if _HEAD in names else _EMBEDDING, len(header.rank_tokens)))
    return entries


def _rank_head(entries: list[GgufTensor], head_name: str, rows: int) -> GgufTensor:
    """The tensor of a reranker's rank head, which consists of some rows of the model's head as they are stored."""
    (head,) = [entry for entry in entries if entry.name == head_name]
    if head.kind == "NVFP4":
        raise UnsupportedError(f"llama.cpp does not apply NVFP4's global scale to a rank head. {ggml_types.REMEDY}")
    return GgufTensor(RANK_HEAD, head.kind, (rows, head.shape[1]), head.paths)


def _gguf_names(model: PreTrainedModel) -> dict[str, list[str]]:
    """The paths of the modules that go into each GGUF tensor, by the tensor's name."""
    row = architecture_of(model)
    decoder = model.get_decoder()
    head = model.get_output_embeddings()
    outside = {decoder.embed_tokens: "token_embd", decoder.norm: "output_norm", head: "output"}
    paths = {module: path for path, module in model.named_modules()}
    names: dict[str, list[str]] = {}
    modules = list(decoder.modules())
    if head is not None:
        modules.append(head)
    for module in modules:
        leaves = [leaf for leaf in ("weight", "bias") if isinstance(getattr(module, leaf, None), Tensor)]
        found = re.search(r"\blayers\.(\d+)\.(.+)", paths[module])
        name = outside.get(module)
        if found and (inner := row.modules.get(re.sub(r"\.\d+\.", ".*.", found[2]))):
            name = f"blk.{found[1]}.{inner}"
        if name is None and (leaves or module._parameters):
            raise UnsupportedError(f"llama.cpp's {row.name} has no place for {paths[module]}. Write a folder instead.")
        for leaf in leaves:
            names.setdefault(f"{name}.{leaf}", []).append(paths[module])
    return names


def _common_type(name: str, kinds: set[str]) -> str:
    """The one GGML type of a tensor whose parts need the types `kinds`. Only experts have several parts."""
    if name == _EMBEDDING and "NVFP4" in kinds:
        raise UnsupportedError(f"llama.cpp does not apply NVFP4's global scale to an embedding. {ggml_types.REMEDY}")
    if kinds <= ggml_types.INTEGER_TYPES.keys():
        return max(kinds, key=ggml_types.INTEGER_TYPES.__getitem__)
    if len(kinds) > 1:
        needed = " and ".join(sorted(kinds))
        raise UnsupportedError(
            f"The experts of {name} need {needed}, but GGUF stacks them in one type. {ggml_types.REMEDY}"
        )
    return min(kinds)


def largest_file_bytes(header: Header, entries: list[GgufTensor]) -> int:
    """An upper bound on the size of a GGUF file, which is at most a few hundred bytes too high."""
    # A key is followed by its value's type. A tensor's name is followed by its rank, shape, type and offset.
    total = _PREAMBLE_BYTES + sum(_value_bytes(key) + 4 + _value_bytes(value) for key, value in header.values.items())
    total += sum(_value_bytes(entry.name) + 16 + 8 * len(entry.shape) for entry in entries)
    return total + sum(entry.nbytes + -entry.nbytes % _ALIGNMENT for entry in entries)


def _value_bytes(value: object) -> int:
    """The size of a metadata value or of a key in the file."""
    if isinstance(value, list):
        return 12 + sum(map(_value_bytes, value))
    return 8 + len(value.encode()) if isinstance(value, str) else 4


def planned_file_bytes(header: Header, model: PreTrainedModel, layers: Mapping[str, PlannedLayer]) -> int:
    """An upper bound on the size of the GGUF file for a dense model and the `layers` of its Plan.

    A plan that GGUF cannot hold is refused.
    """
    entries = lay_out(
        header, model, layers, lambda path, columns: ggml_types.block_type(path, layers[path].scheme, columns)
    )
    return largest_file_bytes(header, entries)
