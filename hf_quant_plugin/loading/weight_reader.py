"""A model's tensors, read from its checkpoint on request, through the renamings and conversions of transformers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loader
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.nn.experts import SplitExperts


class FileWeightReader:
    """The values of a meta model's Parameters, by name."""

    def __init__(self, tensors: dict[str, Stored], dtypes: dict[str, torch.dtype]) -> None:
        self.tensors, self._dtypes = tensors, dtypes

    def read(self, name: str) -> Tensor:
        """In the Parameter's dtype, and in memory that is freed with the tensor."""
        return self.tensors[name].read().to(self._dtypes[name])

    def stored(self, name: str) -> Tensor:
        """In the dtype of the file, which may be another than the Parameter's."""
        return self.tensors[name].read()

    def rows(self, name: str, indices: Tensor) -> Tensor:
        """`read(name)[indices]`, without reading the other rows."""
        wanted, places = indices.cpu().unique(return_inverse=True)
        return self.tensors[name].rows(wanted.tolist()).to(self._dtypes[name])[places]


@dataclass
class Matched:
    """A checkpoint's tensors, sorted by where they go in a model whose experts are still fused."""

    #: By the names of `state_dict()`.
    held: dict[str, Stored] = field(default_factory=dict)
    #: For a fused Parameter that is stored in pieces: each projection's list of experts.
    pieces: dict[str, list[list[Stored]]] = field(default_factory=dict)
    #: What the model has no place for, by stored name.
    unused: dict[str, Stored] = field(default_factory=dict)
    #: The conversions that applied.
    conversions: list[Any] = field(default_factory=list)


def match_tensors(model: Any, tensors: Mapping[str, Stored], conversions: Sequence[Any] | None = None) -> Matched:
    """Do what `from_pretrained` would, but on headers. `model` is on the meta device."""
    conversions = get_model_conversion_mapping(model) if conversions is None else conversions
    renamings = [entry for entry in conversions if isinstance(entry, loader.WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, loader.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, prefix, matched = model.state_dict(), model.base_model_prefix, Matched()
    groups: dict[str, list[tuple[str, str, Stored]]] = {}
    for key in sorted(tensors, key=loader.dot_natural_key):
        name, pattern = loader.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = loader.rename_source_key(key, [], [], prefix, state)
        if name not in state:
            matched.unused[key] = tensors[key]
        elif pattern is None:
            matched.held.setdefault(name, tensors[key])
        else:
            groups.setdefault(name, []).append((key, pattern, tensors[key]))
    matched.conversions = [entry for entry in conversions if entry.was_used()]
    # Converters look at the model, and the caller is about to split its experts.
    unsplit = copy.deepcopy(model) if groups else None
    # Gate and up projections take turns with down projections.
    convert = lru_cache(2)(_Conversion.run)
    for name, members in groups.items():
        conversion = _Conversion(name, state[name].dtype, by_pattern[members[0][1]], members, unsplit)
        matched.held.update(conversion.outputs(convert))
        if pieces := conversion.pieces():
            matched.pieces[name] = pieces
    return matched


@dataclass(eq=False)
class _Conversion:
    """One converter, and the stored name, pattern and tensor of everything that goes into it."""

    name: str
    dtype: torch.dtype
    converter: Any
    members: list[tuple[str, str, Stored]]
    model: Any

    def run(self, take: Callable[[Stored], Tensor] = lambda stored: stored.read()) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.members:
            converter.add_tensor(self.name, key, pattern, take(stored).to(self.dtype))
        outputs = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}

    def outputs(self, convert: Callable[["_Conversion"], dict[str, Tensor]]) -> dict[str, Stored]:
        try:
            outputs = self.run(Stored.placeholder)
        except Exception as error:  # Converters raise whatever torch does.
            first = self.members[0][0]
            raise CheckpointError(
                f"{self.name} cannot be put together from {first} and its like ({error}). The checkpoint is "
                "incomplete, or does not fit its config.json; download it again."
            ) from None
        operation, *more = self.converter.operations
        if isinstance(operation, loader.Transpose) and not more and len(self.members) == 1 == len(outputs):
            ((name, output),), stored = outputs.items(), self.members[0][2]
            if operation.check_dims and output.shape == stored.shape:
                return {name: stored}
            if min(operation.dim0, operation.dim1) > 0:
                read = partial(_read_transposed, stored, operation.dim0, operation.dim1)
                return {name: Stored(tuple(output.shape), stored.dtype, read, read, read)}

        def read_one(name: str) -> Tensor:
            return convert(self)[name].clone(memory_format=torch.contiguous_format)

        return {name: Stored.computed(tuple(t.shape), t.dtype, partial(read_one, name)) for name, t in outputs.items()}

    def pieces(self) -> list[list[Stored]] | None:
        """The inputs, if they are only stacked by expert and then joined by rows."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        stack, join = (loader.MergeModulelist, 0), (loader.Concatenate, 1)
        if steps not in ([stack], [stack, join]):
            return None
        return [[stored for _, p, stored in self.members if p == pattern] for pattern in self.converter.source_patterns]


def _read_transposed(stored: Stored, first: int, second: int, rows: Sequence[int] | None = None) -> Tensor:
    return (stored.read() if rows is None else stored.rows(rows)).transpose(first, second).contiguous()


def expert_tensors(name: str, experts: SplitExperts, matched: Matched) -> dict[str, Stored]:
    """The Parameters of a module that has been split, each readable without the other experts."""
    tensors = {}
    for fused_name, projections in experts.layout.items():
        for kind, key in (("weight", f"{name}.{fused_name}"), ("bias", f"{name}.{fused_name}_bias")):
            if key not in matched.held:
                continue
            pieces = matched.pieces.get(key, []) if experts.is_concatenated and not experts.is_transposed else []
            for part, projection in enumerate(projections):
                for index in range(len(experts)):
                    if len(pieces) == len(projections):
                        stored = pieces[part][index]
                    else:
                        fused, shape = matched.held[key], getattr(getattr(experts[index], projection), kind).shape
                        read = partial(_read_part, experts, fused, index, part, len(projections))
                        stored = Stored.computed(tuple(shape), fused.dtype, read)
                    tensors[f"{name}.{index}.{projection}.{kind}"] = stored
    return tensors


def _read_part(experts: SplitExperts, fused: Stored, index: int, part: int, count: int) -> Tensor:
    return experts._parts(fused.rows([index])[0], count)[part].clone(memory_format=torch.contiguous_format)
