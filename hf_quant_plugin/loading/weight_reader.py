"""Reading a model's tensors from its checkpoint on demand, through the renamings and conversions of transformers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loader
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.modeling.names import MemoryNames
from hf_quant_plugin.nn.experts import SplitExperts


class FileWeightReader:
    """The reader of the values of a meta model's Parameters from its checkpoint, by the Parameters' names."""

    def __init__(self, tensors: dict[str, Stored], dtypes: dict[str, torch.dtype]) -> None:
        self.tensors = tensors
        self._dtypes = dtypes

    def read(self, name: str) -> Tensor:
        """The values of a Parameter, in its dtype, and in memory that is freed with the tensor."""
        return self.tensors[name].read().to(self._dtypes[name])

    def stored(self, name: str) -> Tensor:
        """The values of a Parameter in the dtype of the file, which may differ from the Parameter's."""
        return self.tensors[name].read()

    def rows(self, name: str, indices: Tensor) -> Tensor:
        """Some rows of a Parameter, as `read(name)[indices]` gives them, but without reading the other rows."""
        wanted, places = indices.cpu().unique(return_inverse=True)
        return self.tensors[name].rows(wanted.tolist()).to(self._dtypes[name])[places]


@dataclass
class MatchedTensors:
    """A checkpoint's tensors, sorted by where they go in a model whose experts are still fused."""

    #: The tensors that the model holds, by their keys in its `state_dict()`.
    held: dict[str, Stored] = field(default_factory=dict)
    #: For each fused Parameter that is stored expert by expert, a list of the experts' tensors for each projection.
    pieces: dict[str, list[list[Stored]]] = field(default_factory=dict)
    #: The tensors that the model has no place for, by their stored keys.
    unused: dict[str, Stored] = field(default_factory=dict)
    #: The conversions that applied to at least one tensor.
    conversions: list[loader.WeightTransform] = field(default_factory=list)


def match_tensors(
    model: PreTrainedModel, tensors: Mapping[str, Stored], conversions: Sequence[loader.WeightTransform] | None = None
) -> MatchedTensors:
    """Match a checkpoint's dense tensors with those of a meta model, as `from_pretrained` would, but read none.

    Keys are resolved by `MemoryNames.of`, as they are for a packed load.
    """
    if conversions is None:
        conversions = get_model_conversion_mapping(model)
    state = model.state_dict()
    names = MemoryNames(conversions, state.keys(), model.base_model_prefix)
    converters = [entry for entry in conversions if isinstance(entry, loader.WeightConverter)]
    matched = MatchedTensors()
    # For each tensor that a converter makes, this holds the converter and its inputs.
    converted: dict[str, tuple[loader.WeightConverter, list[tuple[str, str, Stored]]]] = {}
    for key in sorted(tensors, key=loader.dot_natural_key):
        name, is_converted = names.of(key)
        if name is None:
            matched.unused[key] = tensors[key]
        elif is_converted:
            converter, pattern = _converter_for(names.renamed(key), converters)
            converted.setdefault(name, (converter, []))[1].append((key, pattern, tensors[key]))
        else:
            matched.held.setdefault(name, tensors[key])
    matched.conversions = [entry for entry in conversions if entry.was_used()]
    if not converted:
        return matched
    # Converters look at the model, and the caller is about to split its experts.
    unsplit = copy.deepcopy(model)
    # Two results are cached, because the gate and up projections are read in turns with the down projections.
    convert = lru_cache(2)(_Conversion.run)
    for name, (converter, members) in converted.items():
        conversion = _Conversion(name, state[name].dtype, converter, members, unsplit)
        matched.held.update(conversion.outputs(convert))
        if pieces := conversion.pieces():
            matched.pieces[name] = pieces
    return matched


def _converter_for(key: str, converters: Sequence[loader.WeightConverter]) -> tuple[loader.WeightConverter, str]:
    """The converter that takes a renamed key as an input, and the source pattern by which it does."""
    matches = ((converter, converter.rename_source_key(key)[1]) for converter in converters)
    return next((converter, pattern) for converter, pattern in matches if pattern is not None)


@dataclass(eq=False)
class _Conversion:
    """One of transformers' weight converters with its stored inputs, from which it makes the model's tensor `name`."""

    name: str
    dtype: torch.dtype
    converter: loader.WeightConverter
    #: The stored key, the source pattern and the tensor of each input.
    members: list[tuple[str, str, Stored]]
    #: The model with its experts still fused, which converters may look at.
    model: PreTrainedModel

    def run(self, take: Callable[[Stored], Tensor] = lambda stored: stored.read()) -> dict[str, Tensor]:
        """Run the converter, and return its outputs by name. `take` turns a stored input into a tensor."""
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.members:
            converter.add_tensor(self.name, key, pattern, take(stored).to(self.dtype))
        outputs = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in outputs.items()}

    def outputs(self, convert: Callable[["_Conversion"], dict[str, Tensor]]) -> dict[str, Stored]:
        """The converter's outputs by name, each to be computed when it is read. `convert` is a cached `run`.

        A plain transposition is read directly, so that single experts can be read from it.
        """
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
            name, output = next(iter(outputs.items()))
            stored = self.members[0][2]
            if operation.check_dims and output.shape == stored.shape:
                return {name: stored}
            if min(operation.dim0, operation.dim1) > 0:
                read = partial(_read_transposed, stored, operation.dim0, operation.dim1)
                return {name: Stored(tuple(output.shape), stored.dtype, read, read, read)}

        def read_one(name: str) -> Tensor:
            return convert(self)[name].clone(memory_format=torch.contiguous_format)

        return {name: Stored.computed(tuple(t.shape), t.dtype, partial(read_one, name)) for name, t in outputs.items()}

    def pieces(self) -> list[list[Stored]] | None:
        """The inputs as a list of experts for each projection, or None unless the converter only stacks and joins."""
        steps = [(type(step), getattr(step, "dim", None)) for step in self.converter.operations]
        stack = (loader.MergeModulelist, 0)
        join = (loader.Concatenate, 1)
        if steps not in ([stack], [stack, join]):
            return None
        return [[stored for _, p, stored in self.members if p == pattern] for pattern in self.converter.source_patterns]


def _read_transposed(stored: Stored, first: int, second: int, rows: Sequence[int] | None = None) -> Tensor:
    """A stored tensor, or the given rows of it, with the dimensions `first` and `second` swapped."""
    return (stored.read() if rows is None else stored.rows(rows)).transpose(first, second).contiguous()


def expert_tensors(name: str, experts: SplitExperts, matched: MatchedTensors) -> dict[str, Stored]:
    """The stored tensors of the split experts `name`, by Parameter name. Each can be read without the other experts."""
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
                        fused = matched.held[key]
                        shape = getattr(getattr(experts[index], projection), kind).shape
                        read = partial(_read_part, experts, fused, index, part, len(projections))
                        stored = Stored.computed(tuple(shape), fused.dtype, read)
                    tensors[f"{name}.{index}.{projection}.{kind}"] = stored
    return tensors


def _read_part(experts: SplitExperts, fused: Stored, index: int, part: int, count: int) -> Tensor:
    """One of the `count` projections of one expert, read from a fused tensor."""
    return experts._parts(fused.rows([index])[0], count)[part].clone(memory_format=torch.contiguous_format)
