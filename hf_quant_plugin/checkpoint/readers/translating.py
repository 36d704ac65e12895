"""The base class of the readers that translate another format to `formats/storage.py`, with the codes unchanged.

The tensors say which layers are quantized. The configs' lists of skipped layers are not read, since each loader matches
them in its own way.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.protocol import StoredLayer
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group, StockFeatureError
from hf_quant_plugin.formats.grids import FP8, TensorSpec
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.modeling.expert_names import FUSED_PROJECTIONS, fused_tensor_name, parse_fused_tensor

#: A layer's stored tensors, by their leaves. A leaf is the last part of a tensor's name, such as `weight_scale`.
Found = Mapping[str, Stored]
#: The shapes and dtypes that each of a layer's tensors may have, by leaf.
Forms = dict[str, list[TensorSpec]]

#: A scale of these dtypes is `2 ** (byte - 127)`.
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


class Translating(ABC):
    """A reader that translates the layers of another maker's format into this package's layout.

    A subclass gives `marks` and the four abstract methods. `method` names the format in errors. `is_own` tells the
    names of the model's own tensors, in case any is named like a scale.
    """

    #: The leaves that show a layer to be quantized. A `weight` that does not hold floats shows it too.
    marks: ClassVar[tuple[str, ...]]

    def __init__(self, method: str, tensors: Mapping[str, Stored], is_own: Callable[[str], bool]) -> None:
        self.dense = dict(tensors)
        self.quantized: dict[str, dict[str, Stored]] = {}
        self.kv: dict[str, dict[str, Stored]] = {}
        self.kv_cache_scheme: QuantArgs | None = None
        #: For each layer whose tensors lie in a stack, the stack's name.
        self.stacks: dict[str, str] = {}
        #: The names in the files of the tensors that belong to a layer, but are not stored under it.
        self.aliases: dict[tuple[str, str], str] = {}
        self.sort_tensors(is_own)
        if not self.configured_layers():
            raise StockFeatureError(
                f"The quantization_config says {method}, but no tensor is stored that way. If the weights are dense, "
                "remove that key from config.json."
            )
        if codes := next((key for key, stored in self.dense.items() if stored.dtype == FP8), None):
            raise StockFeatureError(f"The tensor {codes} holds FP8 codes in a layout that is not supported.")
        names: dict[Scheme, list[str]] = {}
        for module in self.configured_layers():
            scheme = self.scheme_of(module, self.quantized.get(module, {}))
            names.setdefault(scheme, []).append(module)
        groups = tuple(Group(tuple(targets), scheme) for scheme, targets in names.items())
        self.config = CompressedConfig(groups, kv_cache_scheme=self.kv_cache_scheme)

    @abstractmethod
    def scheme_of(self, module: str, found: Found) -> Scheme:
        """A layer's scheme, from the config and its tensors' shapes and dtypes, which may be damaged."""

    @abstractmethod
    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The tensors that a layer must have, the codes first, with the shapes and dtypes allowed for each."""

    @abstractmethod
    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read and check a layer's values, and return its scheme and its tensors in this package's layout."""

    @abstractmethod
    def shape(self, module: str) -> tuple[int, int]:
        """A layer's numbers of outputs and inputs, `[N, K]`, worked out from its tensors alone."""

    def configured_layers(self) -> Collection[str]:
        """The names of the layers that get a scheme: by default, those that have quantized tensors."""
        return self.quantized.keys()

    def describe_layer(self, scheme: Scheme, rows: int, columns: int) -> str:
        """The words by which an error says what the config makes of a layer."""
        return f"a [{rows}, {columns}] layer of {scheme} (bits {scheme.weights.num_bits}, by the config)"

    def sort_tensors(self, is_own: Callable[[str], bool]) -> None:
        """Move every tensor under a quantized layer from `dense` to `quantized`.

        Tensors of unknown use are moved too, so that `layer` refuses them.
        """
        homes = {key: module_and_leaf(key) for key in self.dense}
        for key, (module, leaf) in homes.items():
            holds_codes = leaf == "weight" and self.dense[key].dtype not in FLOATS
            if holds_codes or (leaf in self.marks and not is_own(key)):
                self.quantized[module] = {}
                if parse_fused_tensor(key):
                    self.stacks[module] = module
        for key, (module, leaf) in homes.items():
            parent, _, child = module.rpartition(".")
            if module in self.quantized and leaf != "bias":
                self.quantized[module][leaf] = self.dense.pop(key)
            elif parent in self.quantized and not is_own(key):
                self.quantized[parent][f"{child}.{leaf}"] = self.dense.pop(key)

    def split_stacks(self, transposed: bool, interleaved: bool) -> None:
        """Replace each stack of experts by one layer for every expert and projection.

        The tensors are `[E, N, ...]`, or `[E, K, N]` if `transposed`. Gate and up share the outputs: by turns if
        `interleaved`, and otherwise by halves. A single value may stand for an expert, or for all.
        """
        for stack in list(self.stacks):
            del self.stacks[stack]
            found = self.quantized.pop(stack)
            if f"{stack}_bias" in self.dense:
                found["bias"] = self.dense.pop(f"{stack}_bias")
            experts, _, fused = stack.rpartition(".")
            parts = FUSED_PROJECTIONS[fused]
            stacked = {leaf: stored for leaf, stored in found.items() if stored.shape not in ((), (1,))}
            count = max((stored.shape[0] for stored in stacked.values()), default=0)
            for leaf, stored in found.items():
                outputs = stored.shape[-1 if transposed else 1] if prod(stored.shape[1:]) > 1 else 0
                if not count or (leaf in stacked and (stored.shape[0] != count or outputs % len(parts))):
                    problem = f"has shape {list(stored.shape)}, which does not stack the {fused} of {count} experts"
                    raise checks.fault(fused_tensor_name(stack, leaf), problem)
            for index in range(count):
                for part, projection in enumerate(parts):
                    module = f"{experts}.{index}.{projection}"
                    cut = partial(_expert_part, index, part, len(parts), transposed, interleaved)
                    layer = found | {leaf: cut(stored) for leaf, stored in stacked.items()}
                    if "bias" in layer:
                        self.dense[f"{module}.bias"] = layer.pop("bias")
                    self.quantized[module] = layer
                    self.stacks[module] = stack

    def stored_name(self, module: str, leaf: str) -> str:
        """The name in the files of a layer's tensor."""
        if module in self.stacks:
            return fused_tensor_name(self.stacks[module], leaf)
        return self.aliases.get((module, leaf), f"{module}.{leaf}")

    def stored_shape(self, module: str, leaf: str, dimensions: int = 2) -> tuple[int, ...]:
        """The shape of one of a layer's tensors, which must exist and have this number of dimensions."""
        stored = self.quantized[module].get(leaf)
        if stored is None or len(stored.shape) != dimensions or 0 in stored.shape:
            raise checks.fault(self.stored_name(module, leaf), "is missing or misshapen")
        return stored.shape

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The leaves that an error should list when a layer has no tensors."""
        return self.marks

    def layer(self, module: str, scheme: Scheme, found: Found, rows: int, columns: int) -> StoredLayer:
        """A `[rows, columns]` layer that is ready to be read, once its tensors are checked against `forms`."""
        why = self.describe_layer(scheme, rows, columns)
        checks.check_headers(
            "",
            {self.stored_name(module, leaf): stored for leaf, stored in found.items()},
            {self.stored_name(module, leaf): forms for leaf, forms in self.forms(scheme, found, rows, columns).items()},
            f"each expert, as {why}," if module in self.stacks else why,
        )
        specs = tensor_specs(scheme, rows, columns, torch.float16)
        placeholders = {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in specs.items()}
        return StoredLayer(scheme, placeholders, partial(self.translate, module, scheme, found, rows, columns))

    def read_checked(self, module: str, leaf: str, stored: Stored, positive: bool = False) -> Tensor:
        """Read a layer's tensor of floats or of uint8 exponents, and check that its values are finite."""
        tensor = stored.read() if leaf == "weight" else stored.read_once()
        if tensor.dtype in EXPONENT_DTYPES:
            tensor = tensor.view(torch.uint8)
            checks.check_range(self.stored_name(module, leaf), tensor, 0, 254, "finite exponents")
        else:
            checks.check_finite(self.stored_name(module, leaf), tensor, positive)
        return tensor


def module_and_leaf(key: str) -> tuple[str, str]:
    """The layer or the stack of experts that a tensor belongs to, and the tensor's name in it."""
    if in_stack := parse_fused_tensor(key):
        return in_stack
    module, _, leaf = key.rpartition(".")
    return module, leaf


def _expert_part(index: int, part: int, parts: int, transposed: bool, interleaved: bool, stack: Stored) -> Stored:
    """One expert's share of a stacked tensor, unread: projection number `part` of `parts`, outputs first."""
    if prod(stack.shape[1:]) == 1:
        return Stored.computed(stack.shape[1:], stack.dtype, lambda: stack.rows([index])[0])

    def read() -> Tensor:
        expert = stack.rows([index])[0]
        expert = expert.movedim(-1, 0) if transposed else expert
        rows = expert[part::parts] if interleaved else expert.chunk(parts)[part]
        return rows.clone(memory_format=torch.contiguous_format)

    outputs, *others = (stack.shape[-1], *stack.shape[1:-1]) if transposed else stack.shape[1:]
    return Stored.computed((outputs // parts, *others), stack.dtype, read)
