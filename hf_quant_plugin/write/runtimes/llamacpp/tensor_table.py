"""The tensors of a GGUF file: their names, types and sizes. Only shapes are needed."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.links import Link, link_tensors
from hf_quant_plugin.checkpoint.gguf.table import EMBEDDING, HEAD, architecture_of
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.write.runtimes.file_format import PlannedLayer
from hf_quant_plugin.write.runtimes.llamacpp import ggml_types

RANK_HEAD = "cls.output.weight"
#: llama.cpp does not apply NVFP4's global scale to the tensors that match this.
_WITHOUT_GLOBAL_SCALE = re.compile(r"(token_embd|position_embd|per_layer_\w+|blk\.\d+\.(inp_gate|proj))\.weight")
_ALIGNMENT = 32
#: These bytes leave room for the file's first bytes, the keys that the writer adds and the model's name.
_PREAMBLE_BYTES = 512


@dataclass(frozen=True)
class GgufTensor:
    """The name, the GGML type and the shape of one tensor of a GGUF file."""

    name: str
    kind: str
    shape: tuple[int, ...]
    #: The model's tensors that this one comes from. It is None for a Header's tensor.
    link: Link | None = None
    #: Which share of the link's rows the tensor holds, where the file has several.
    part: int = 0
    #: The experts' up projections, where each one's rows follow those of its gate projection in `link`.
    joined: Link | None = None
    #: The NVFP4 layers whose inverse global scales the tensor holds, one for each expert. Where it also has a link,
    #: it holds the product of the two.
    scaled: tuple[str, ...] = ()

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
    links = {link.names[0]: link for link in link_tensors(model)}

    def weight_of(name: str) -> object:
        return packed.get(links[name].paths[0]) or model.get_submodule(links[name].paths[0]).weight

    if HEAD in links and weight_of(HEAD) is weight_of(EMBEDDING):
        del links[HEAD]
    entries = {name: GgufTensor(name, "F32", tuple(tensor.shape)) for name, tensor in header.tensors.items()}
    for link in links.values():
        # llama.cpp takes norms, biases and routers as float32 only.
        kind = "F32"
        if link.is_matrix:
            dense = ggml_types.FLOAT_TYPES.get(model.get_submodule(link.paths[0]).weight.dtype, "F32")
            kinds = {type_of(path, link.shape[1]) if path in packed else dense for path in link.paths}
            kind = _common_type(link.names[0], kinds)
            _refuse_split_blocks(link, kind)
        entries |= {name: GgufTensor(name, kind, link.file_shape, link, part) for part, name in enumerate(link.names)}
    for entry in [entry for entry in entries.values() if entry.kind == "NVFP4"]:
        assert entry.link is not None
        name, paths = entry.name.removesuffix("weight") + "scale", tuple(entry.link.paths)
        entries[name] = replace(entries.get(name) or GgufTensor(name, "F32", (len(paths),)), scaled=paths)
    if architecture_of(model).joins_experts:
        _join_experts(entries)
    if header.rank_tokens:
        entries[RANK_HEAD] = _rank_head(entries.get(HEAD) or entries[EMBEDDING], len(header.rank_tokens))
    return list(entries.values())


def _join_experts(entries: dict[str, GgufTensor]) -> None:
    """Replace the experts' gate and up projections by one tensor, wherever one type and one scale serve both."""
    for name in [name for name in entries if name.endswith("ffn_gate_exps.weight")]:
        gate, up = entries[name], entries[name.replace("gate", "up")]
        if gate.kind == up.kind != "NVFP4":
            del entries[gate.name], entries[up.name]
            experts, rows, columns = gate.shape
            both = name.replace("gate", "gate_up")
            entries[both] = replace(gate, name=both, shape=(experts, 2 * rows, columns), joined=up.link)


def _refuse_split_blocks(link: Link, kind: str) -> None:
    """Raise if the file reorders a layer's columns in runs that would cut the blocks of its type."""
    block = ggml_types.BLOCK_SIZES[kind][0]
    if link.column_order() is not None and link.column_run() % block:
        raise UnsupportedError(
            f"llama.cpp reorders the columns of {link.paths[0]} in runs of {link.column_run()}, but {kind} has blocks "
            f"of {block}. Give that layer a type with smaller blocks, or put it in --ignore (ignore)."
        )


def _rank_head(head: GgufTensor, rows: int) -> GgufTensor:
    """The tensor of a reranker's rank head, which consists of some rows of the model's head as they are stored."""
    if head.kind == "NVFP4":
        raise UnsupportedError(f"llama.cpp does not apply NVFP4's global scale to a rank head. {ggml_types.REMEDY}")
    return GgufTensor(RANK_HEAD, head.kind, (rows, head.shape[1]), head.link)


def _common_type(name: str, kinds: set[str]) -> str:
    """The one GGML type of a tensor whose parts need the types `kinds`. Only experts have several parts."""
    if "NVFP4" in kinds and _WITHOUT_GLOBAL_SCALE.fullmatch(name):
        what = "an embedding" if "embd" in name else name
        raise UnsupportedError(f"llama.cpp does not apply NVFP4's global scale to {what}. {ggml_types.REMEDY}")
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
