"""The tensors of a GGUF file under the names of transformers, checked against the model and read on request.

A tensor is read in strips of rows, each of which goes straight to its place in the result. So loading needs little more
memory than the model keeps.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.gguf.architecture import Architecture
from hf_quant_plugin.checkpoint.gguf.container import FileTensor
from hf_quant_plugin.checkpoint.gguf.conversion import FLOAT_TYPES, LATTICES, Packing, can_decode, to_floats
from hf_quant_plugin.checkpoint.gguf.links import Link, link_tensors
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata, damaged
from hf_quant_plugin.checkpoint.gguf.rope import FREQUENCIES, LONG, SHORT
from hf_quant_plugin.checkpoint.gguf.table import HEAD
from hf_quant_plugin.checkpoint.readers.gguf import BLOCKS, Blocks
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.formats.storage import row_strips, tensor_specs
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.utils.wording import some

#: A strip has this share of the file's weights, within the two limits. Its temporaries then take a few hundredths of
#: the file's size, and the operators on a large file's strips have enough work for several threads.
_STRIP_SHARE, _SMALLEST_STRIP, _LARGEST_STRIP = 1 / 1024, 1 << 19, 1 << 22
#: A file may hold the rows of several tensors in one, in this order. For experts, that is so within each expert.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_IN_A_BLOCK = re.compile(r"(blk\.(\d{1,9})\.)(\w+)(\..+)?")


class _Rows(NamedTuple):
    """Some rows of a file's tensor. A vector counts as one column."""

    tensor: FileTensor
    length: int
    first: int = 0
    #: How many rows lie between those of one expert and the next.
    stride: int = 0


@dataclass(frozen=True)
class _Source:
    """The rows in a file that make up one of a model's tensors."""

    link: Link
    parts: tuple[_Rows, ...]
    expert: int
    #: The number of weights that are read at once.
    strip_size: int

    @property
    def columns(self) -> int:
        """The length of a row in the file."""
        return _as_matrix(self.link)[1]

    def assemble(self, convert: Callable[[FileTensor, Tensor], dict[str, Tensor]]) -> dict[str, Tensor]:
        """The tensors that `convert` makes of strips of bytes, with all their rows and in the model's order."""
        order = self.link.row_order()
        rows = sum(part.length for part in self.parts)
        whole: dict[str, Tensor] = {}
        done = 0
        for part in self.parts:
            for own in row_strips(part.length, self.columns, self.strip_size):
                count = own.stop - own.start
                data = part.tensor.read(part.first + self.expert * part.stride + own.start, count, self.columns)
                places = slice(done, done + count) if order is None else order[done : done + count]
                for name, strip in convert(part.tensor, data).items():
                    if name not in whole:
                        whole[name] = strip.new_empty(rows, strip.shape[1])
                    whole[name].view(torch.uint8)[places] = strip.contiguous().view(torch.uint8)
                done += count
        return whole


class FileWeights:
    """The tensors of a GGUF file, matched with those of a meta model whose experts are split.

    Making one refuses a file that lacks a tensor, has one of another shape, or has one that the model cannot use.
    """

    def __init__(
        self, model: PreTrainedModel, row: Architecture, metadata: Metadata, tensors: Mapping[str, FileTensor]
    ) -> None:
        self._metadata = metadata
        self._tensors = tensors
        weights = sum(math.prod(tensor.shape) for tensor in tensors.values())
        self._strip_size = min(max(round(weights * _STRIP_SHARE), _SMALLEST_STRIP), _LARGEST_STRIP)
        #: The tensors by the names that transformers gives them. A quantized layer has one entry, its `Blocks`.
        self.stored: dict[str, Stored] = {}
        self._widened: Counter[str] = Counter()
        self._expanded: list[str] = []
        self._used = {FREQUENCIES, LONG, SHORT}
        links = [link for link in link_tensors(model, row) if link.names != (HEAD,) or HEAD in tensors]
        self._rows = self._find_rows(links)
        # NVFP4's global scales come first, since Gemma 4 has a tensor of its own under one of their names.
        for link in sorted(links, key=lambda link: link.leaf != "weight"):
            self._add(link, row)
        self._refuse_unused(row, model.config.num_hidden_layers)
        for path, module in model.named_modules():
            if isinstance(module, SplitExperts):
                _fuse_dense_experts(self.stored, path, module)

    @property
    def notes(self) -> list[str]:
        """The ways in which the model takes more memory than the file, or does less than it does in llama.cpp."""
        notes = []
        if self._widened:
            kinds = ", ".join(f"{count} in {kind}" for kind, count in self._widened.items())
            notes.append(
                f"{self._metadata.name} has tensors in lattice types ({kinds}). They are widened exactly to about 4.5 "
                "bits per weight, so the model takes more memory than the file."
            )
        if self._expanded:
            notes.append(f"No grid holds {some(self._expanded)} of {self._metadata.name}, which are read as floats.")
        if self._metadata.get("pooling_type"):
            notes.append(
                f"{self._metadata.name} is an embedder or a reranker. It loads without its pooling and rank head."
            )
        return notes

    def _find_rows(self, links: Sequence[Link]) -> dict[str, _Rows]:
        """The rows of the file for each name that the links have, where the file holds them alone or with others."""
        wanted = {name: link for link in links for name in link.names}
        found = {}
        for name, tensor in self._tensors.items():
            names = [name]
            match = _IN_A_BLOCK.fullmatch(name)
            if name not in wanted and match and match[3] in _JOINED:
                names = [f"{match[1]}{part}{match[4]}" for part in _JOINED[match[3]]]
            if not all(each in wanted and each not in found for each in names):
                continue
            counts = [_as_matrix(wanted[each])[0] for each in names]
            self._check_shape(tensor, wanted[names[0]], sum(counts) if len(names) > 1 else None)
            for index, each in enumerate(names):
                found[each] = _Rows(tensor, counts[index], sum(counts[:index]), sum(counts))
        return found

    def _check_shape(self, tensor: FileTensor, link: Link, rows: int | None) -> None:
        """Raise unless a tensor has a link's shape, with `rows` in the place of its own, and a type that is read."""
        shape = list(link.file_shape)
        if rows is not None:
            shape[link.is_stacked] = rows
        # llama.cpp pads every shape with ones.
        if [1] * (4 - len(shape)) + shape != [1] * (4 - len(tensor.shape)) + list(tensor.shape):
            cause = f"{tensor.name} has the shape {list(tensor.shape)}, but its metadata implies {shape}"
            raise damaged(self._metadata.name, cause)
        if not can_decode(tensor.kind) or _as_matrix(link)[1] % tensor.block_columns:
            raise self._metadata.unsupported(f"{tensor.name} in the type {tensor.kind}")

    def _add(self, link: Link, row: Architecture) -> None:
        """Add the tensors of one link to `stored`."""
        if link.names[0] in self._used:  # The file's NVFP4 scales include this factor.
            return self._add_constant(link, 1)
        if missing := [name for name in link.names if name not in self._rows]:
            if row.optional and re.search(row.optional, missing[0]):
                return self._add_constant(link, 0)
            raise damaged(self._metadata.name, f"it lacks the tensor {missing[0]}")
        parts = tuple(self._rows[name] for name in link.names)
        self._used |= {part.tensor.name for part in parts}
        scales = {part.tensor.name: self._global_scales(part.tensor, len(link.paths)) for part in parts}
        packing = self._packing(link, parts)
        for expert, path in enumerate(link.paths):
            source = _Source(link, parts, expert, self._strip_size)
            own = {name: each[expert] for name, each in scales.items() if each is not None}
            if packing is None:
                self.stored[f"{path}.{link.leaf}"] = _dense(source, own)
            else:
                self.stored[f"{path}.{BLOCKS}"] = _blocks(source, packing, own)
        return None

    def _add_constant(self, link: Link, value: float) -> None:
        for key in link.keys:
            make = partial(torch.full, link.shape, value, dtype=torch.float32, device="cpu")
            self.stored[key] = Stored.computed(link.shape, torch.float32, make)

    def _global_scales(self, tensor: FileTensor, count: int) -> Tensor | None:
        """The factor on each expert of an NVFP4 tensor, or on the whole of it. Other types have none."""
        if tensor.kind != "NVFP4":
            return None
        stem = tensor.name.removesuffix("weight")
        self._used |= {f"{stem}scale", f"{stem}input_scale"}
        return self._metadata.factors(f"{stem}scale", count)

    def _packing(self, link: Link, parts: Sequence[_Rows]) -> Packing | None:
        """How a link's tensors are packed, or None if they are floats or must become floats."""
        kinds = {part.tensor.kind for part in parts}
        if kinds <= FLOAT_TYPES.keys():
            return None
        packing = None
        # A layer has one type and one global scale, although the file may hold it in parts.
        if len(link.shape) == 2 and len(kinds) == 1 and (len(parts) == 1 or kinds != {"NVFP4"}):
            order = link.column_order()
            packing = Packing.of(
                min(kinds), link.shape[1], None if order is None else order.argsort(), link.column_run()
            )
        if packing is None:
            self._expanded += link.names
        elif packing.kind in LATTICES:
            self._widened[packing.kind] += len(parts)
        return packing

    def _refuse_unused(self, row: Architecture, blocks: int) -> None:
        """Raise for a tensor that the model has no use for, unless llama.cpp has none either."""
        for name in self._tensors.keys() - self._used:
            match = _IN_A_BLOCK.fullmatch(name)
            predicts_ahead = match and blocks <= int(match[2]) < self._metadata.count("block_count")
            if not (predicts_ahead or (row.unused and re.search(row.unused, name))):
                raise self._metadata.unsupported(f"a {row.name} with the tensor {name:.100}")


def _as_matrix(link: Link) -> tuple[int, int]:
    """The rows and the columns of one of a link's tensors in the file, or of one expert's share."""
    rows, *others = link.file_shape[link.is_stacked :]
    return rows, math.prod(others)


def _label(tensor: FileTensor) -> str:
    return f"{tensor.name} of {tensor.path}"


def _dense(source: _Source, scales: Mapping[str, Tensor]) -> Stored:
    """A tensor of floats, unread. `scales` holds the factors of its NVFP4 parts, by their names."""
    link = source.link
    kinds = {part.tensor.kind for part in source.parts}
    dtype = FLOAT_TYPES.get(min(kinds), torch.float32) if len(kinds) == 1 and not link.rule.to_model else torch.float32

    def convert(tensor: FileTensor, data: Tensor) -> dict[str, Tensor]:
        values = to_floats(tensor.kind, data).to(dtype)
        if tensor.name in scales:
            values *= scales[tensor.name]
        if link.rule.to_model:
            values = link.rule.to_model(link.config, values)
        checks.check_finite(_label(tensor), values)
        order = link.column_order()
        return {"": values if order is None else values[:, order.argsort()]}

    def read() -> Tensor:
        values = source.assemble(convert)[""].view(link.shape)
        return values.T.contiguous() if link.is_transposed else values

    def read_rows(indices: Sequence[int]) -> Tensor:
        (part,) = source.parts
        if not all(0 <= index < part.length for index in indices):
            raise IndexError(f"A row outside 0 to {part.length - 1} was asked for.")
        return convert(part.tensor, torch.cat([part.tensor.read(index, 1, source.columns) for index in indices]))[""]

    is_table = link.names[0].endswith("embd.weight")
    return Stored(link.shape[:: -1 if link.is_transposed else 1], dtype, read, read, read_rows if is_table else None)


def _blocks(source: _Source, packing: Packing, scales: Mapping[str, Tensor]) -> Blocks:
    """A quantized layer, unread. `scales` holds its factor if it is NVFP4."""
    rows, columns = source.link.shape

    def convert(tensor: FileTensor, data: Tensor) -> dict[str, Tensor]:
        # The tensors that describe the whole layer have one dimension.
        strips = {name: strip for name, strip in packing.convert(data).items() if strip.dim() == 2}
        checks.check_layer_values(_label(tensor), packing.scheme, strips, len(data), columns)
        return strips

    def read_layer() -> dict[str, Tensor]:
        tensors = source.assemble(convert)
        specs = tensor_specs(packing.scheme, rows, columns, packing.scale_dtype)
        if "weight_shape" in specs:
            tensors["weight_shape"] = torch.tensor([rows, columns], device="cpu")
        if "weight_global_scale" in specs:
            tensors["weight_global_scale"] = 1 / torch.tensor([float(*scales.values() or [1])], device="cpu")
        return tensors

    file_bytes = source.parts[0].tensor.bytes_of(rows * columns)
    return Blocks.of_layer(packing.scheme, (rows, columns), packing.scale_dtype, file_bytes, read_layer)


def _fuse_dense_experts(stored: dict[str, Stored], path: str, experts: SplitExperts) -> None:
    """Replace the entries of experts that are all floats by those of the fused tensors that transformers holds."""
    projections = [projection for parts in experts.layout.values() for projection in parts]
    if any(f"{path}.0.{projection}.{BLOCKS}" in stored for projection in projections):
        return
    for name, parts in experts.layout.items():
        for leaf, fused_name in (("weight", name), ("bias", f"{name}_bias")):
            if f"{path}.0.{parts[0]}.{leaf}" in stored:
                members = [[stored.pop(f"{path}.{i}.{part}.{leaf}") for part in parts] for i in range(len(experts))]
                stored[f"{path}.{fused_name}"] = _fused(members, experts.is_concatenated, experts.is_transposed)


def _fused(members: list[list[Stored]], is_concatenated: bool, is_transposed: bool) -> Stored:
    """The fused tensor of the weights or biases `members[expert][projection]`, unread."""
    first = members[0][0]
    dtype = first.dtype if all(part.dtype == first.dtype for part in members[0]) else torch.float32
    shape = (len(members[0]) * first.shape[0], *first.shape[1:])[:: -1 if is_transposed else 1]

    def read(indices: Sequence[int] = range(len(members))) -> Tensor:
        whole = torch.empty(len(indices), *shape, dtype=dtype, device="cpu")
        for place, index in zip(whole, indices, strict=True):
            parts = [part.read().to(dtype) for part in members[index]]
            joined = torch.cat(parts) if is_concatenated else torch.stack(parts, 1).flatten(0, 1)
            place.copy_(joined.t() if is_transposed else joined)
        return whole

    return Stored((len(members), *shape), dtype, read, read, read)
