"""The factors that take each layer's tensors from one model's folded scales to another's.

A fold turns a weight W into `r W c`, for diagonal r and c. Any two foldings of one model differ in that way too.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE, Folds
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.nn.experts import is_fused_experts, layout_of
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d

#: The parts that PEFT's wrappers add to the name of the layer that they hold.
WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.|$)")
_BLOCK = re.compile(r"(?P<parent>.*?)\.?(?P<list>\w+)\.\d+(?:\..*)?")
_MISFIT = f"{FOLDS_FILE} does not fit the model"
_MISFIT_REMEDY = "Use the model that the record came with, or download the record again."


@dataclass
class Factors:
    """The vectors that one layer's output channels (`rows`) and input channels (`columns`) are multiplied by.

    None stands for a vector of ones.
    """

    rows: Tensor | None = None
    columns: Tensor | None = None
    #: The number that a norm adds to its weight before multiplying, such as 1 in Gemma.
    offset: float = 0.0

    def rescale_matrix(self, weight: Tensor) -> Tensor:
        """An `[N, K]` matrix, with its rows and its columns multiplied by the factors."""
        return times(times(weight, self.rows), self.columns, dim=1)

    def rescale(self, leaf: str, tensor: Tensor, transposed: bool = False) -> Tensor:
        """The layer's `weight` or `bias`, rescaled in float32. `transposed` is for a Conv1D."""
        value = tensor.float()
        if leaf == "bias":
            return times(value, self.rows)
        if value.dim() == 1:
            return times(value + self.offset, self.rows) - self.offset
        return self.rescale_matrix(value.T).T if transposed else self.rescale_matrix(value)


def times(tensor: Tensor, factor: Tensor | None, dim: int = 0) -> Tensor:
    """The tensor, multiplied along one dimension by a vector."""
    if factor is None:
        return tensor
    if tensor.shape[dim] != len(factor):
        raise CheckpointError(
            f"{_MISFIT} or the adapter: {len(factor)} scales meet {tensor.shape[dim]} channels. {_MISFIT_REMEDY}"
        )
    return tensor * factor.to(tensor.device).view(-1, *[1] * (tensor.dim() - 1 - dim))


def factors_between(model: PreTrainedModel, start: Folds, end: Folds) -> dict[str, Factors]:
    """The factors that take a model with the folds `start` to one with the folds `end`, by the names of `layers_of`.

    This raises if either record does not fit the model as a whole, or has rotations.
    """
    if start.rotated or end.rotated:
        raise UnsupportedError(
            "The adapter was trained on another model than this one, and the weights of one of them are rotated, or "
            "have folded scales in a GGUF file. Quantize without the rotation or with --no-fold, or merge the "
            "adapter first: hf-quant quantize ADAPTER."
        )
    layers = layers_of(model)
    found: dict[str, Factors] = {}
    for scales in ([scale.undone() for scale in start.scales], end.scales):
        recorded = {name for scale in scales for name in (*scale.smooth_layers, *scale.balance_layers)}
        names = match_names(recorded, layers)
        _check_absent_layers(recorded, names, layers)
        for scale in scales:
            for name in filter(None, map(names.get, scale.smooth_layers)):
                _check_width(name, layers[name], scale.rows, dim=0)
                factors = found.setdefault(name, Factors())
                factors.rows = times(1 / scale.rows, factors.rows)
                factors.offset = scale.offset or 0.0
            for name in filter(None, map(names.get, scale.balance_layers)):
                _check_width(name, layers[name], scale.columns, dim=1)
                factors = found.setdefault(name, Factors())
                factors.columns = times(scale.columns, factors.columns)
    return found


def is_transposed(layer: nn.Module | None) -> bool:
    """Whether the layer is a Conv1D, packed or dense, whose `weight` is `[K, N]`."""
    if isinstance(layer, PackedLinear):
        return layer.transposed
    return layer is not None and is_conv1d(layer)


def layers_of(model: nn.Module) -> dict[str, nn.Module | None]:
    """The model's own modules, under the names that they have without PEFT's wrappers.

    Records name the projections of each expert. Where experts are fused, those names are listed too, with None.
    """
    layers: dict[str, nn.Module | None] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # A wrapper comes before the layer that it holds, which then takes its place.
        name = WRAPPERS.sub("", path)
        layers[name] = module
        if is_fused_experts(module):
            layers.update(dict.fromkeys(_projection_names(name, module)))
    return layers


def _projection_names(name: str, experts: nn.Module) -> Iterator[str]:
    """The names that the projections of the fused experts `name` would have as separate layers."""
    for index in range(len(experts.get_parameter("down_proj"))):
        for projections in layout_of(experts).values():
            yield from (f"{name}.{index}.{projection}" for projection in projections)


def match_names(names: Collection[str], layers: Collection[str]) -> dict[str, str]:
    """A mapping from each of `names` to the name of the same layer among a model's `layers`, where there is one.

    Another class nests the same layers more or less deeply. So a name also matches the closest layer that is in the
    same place of the same block, and whose path only adds parts to the name or only leaves parts out.

    Unlike `find_adapted_modules`, this allows names that the model lacks, because a fold record covers a whole
    checkpoint, of which a class may load a part.
    """
    matched = {name: name for name in names if name in layers}
    by_tail: dict[str, list[str]] = {}
    for layer in layers:
        by_tail.setdefault(_tail(layer), []).append(layer)
    candidates = []
    for name in set(names) - matched.keys():
        for layer in by_tail.get(_tail(name), ()):
            short, long = sorted((set(name.split(".")), set(layer.split("."))), key=len)
            if short <= long:
                candidates.append((len(long - short), name, layer))
    taken = set(matched)
    for _, name, layer in sorted(candidates):
        if name not in matched and layer not in taken:
            matched[name] = layer
            taken.add(layer)
    return matched


def is_in_block(name: str) -> bool:
    """Whether a layer's name lies in a numbered block, as `model.layers.3.mlp` does."""
    return _BLOCK.fullmatch(name) is not None


def _tail(name: str) -> str:
    """The end of a layer's name that every class shares: `layers.3.mlp.up_proj` in a block, and else the last part."""
    block = _BLOCK.fullmatch(name)
    return name[block.start("list") :] if block else name.rpartition(".")[2]


def _check_absent_layers(recorded: Iterable[str], matched: Collection[str], layers: Collection[str]) -> None:
    """Raise for a recorded layer that the model lacks, unless its class leaves out that whole tower or head."""
    parents = {block["parent"] for block in map(_BLOCK.fullmatch, matched) if block}
    for name in sorted(set(recorded) - set(matched)):
        block = _BLOCK.fullmatch(name)
        if not matched or (block and (block["parent"] in parents or block["parent"] in layers)):
            raise CheckpointError(f"{_MISFIT}, which has no layer {name:.200}. {_MISFIT_REMEDY}")


def _check_width(name: str, layer: nn.Module | None, scales: Tensor, dim: int) -> None:
    """Raise unless a layer has one channel for each of the recorded scales, along the dimension `dim` of `[N, K]`."""
    if layer is None:
        return
    shape = tuple(getattr(getattr(layer, "weight", None), "shape", ()))
    if is_transposed(layer):
        shape = shape[::-1]
    # DeepSpeed leaves an empty tensor in place of a weight that it has sharded.
    if shape != (0,) and shape[dim : dim + 1] != (len(scales),):
        raise CheckpointError(f"{_MISFIT}, whose layer {name} does not have {len(scales)} channels. {_MISFIT_REMEDY}")
