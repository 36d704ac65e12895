"""Lazy weights: each is read when first used, and evicted on request.

While a LazyWeights is open, each Parameter is replaced by a stand-in without storage. Using one reads the real
tensor, from the model or from disk, as a float32 copy on the working device with every edit so far applied.
The model's own tensors are never written, so a run that fails leaves the model as it was.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.kernels.reference import full_precision
from hf_quant_plugin.make.sequential.replay import on_exit
from hf_quant_plugin.modeling.embeddings import language_model
from hf_quant_plugin.nn.embedding import is_table
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.utils.modules import override_forward

#: A function that returns a changed copy of a weight.
Edit = Callable[[Tensor], Tensor]


@contextmanager
def isolated(device: torch.device, seed: int) -> Iterator[None]:
    """A context with no gradients, true float32 products and seeded random numbers, on the CPU and on `device`.

    The caller's settings and random state are restored afterwards.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        full_precision(device),
        torch.random.fork_rng(accelerators, device_type=device.type),
    ):
        # `torch.manual_seed` would seed every other GPU too.
        torch.default_generator.manual_seed(seed)
        for own in accelerators:
            torch.get_device_module(own).set_rng_state(torch.Generator(own).manual_seed(seed).get_state(), own)
        yield


class WeightReader(Protocol):
    """A source of the values of a meta model's Parameters, such as a checkpoint's files."""

    def read(self, name: str) -> Tensor:
        """The whole Parameter of this name."""

    def rows(self, name: str, indices: Tensor) -> Tensor:
        """The rows at `indices` of the Parameter of this name, read without the other rows."""


@dataclass(eq=False)
class Slot:
    """One Parameter of the model, with every module that holds it and the edits made to it so far."""

    name: str
    original: Tensor
    #: Each module that holds the Parameter, with its attribute name there.
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)

    def install(self, tensor: Tensor) -> None:
        """Put `tensor` in the Parameter's place in every module that holds it."""
        for module, leaf in self.owners:
            module._parameters[leaf] = tensor  # type: ignore[assignment]


class _StandIn(Tensor):
    """A tensor without storage that takes a Parameter's place, and loads the real values when an operation uses it."""

    lazy_weights: "LazyWeights"
    slot: Slot
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default and isinstance(table := args[0], cls) and not table.slot.edits:
            return table.lazy_weights.rows(table.slot, args[1])
        args, kwargs = tree_map_only(cls, lambda absent: absent.lazy_weights.load(absent.slot), (args, kwargs or {}))
        return func(*args, **kwargs)


class LazyWeights:
    """A context in which a model's weights are read when first used, and can be edited and evicted.

    Inside it the model is in eval mode, and a model without a `forward` calls its language model. Weights come from
    `source`, or else from the model itself. They are cast to `dtype`, unless that is None. The `untied` modules stop
    sharing their weight with an embedding.
    """

    def __init__(
        self,
        model: nn.Module,
        device: str | torch.device = "cpu",
        source: WeightReader | None = None,
        dtype: torch.dtype | None = torch.float32,
        untied: Collection[nn.Module] = (),
    ) -> None:
        self.model = model
        self.device = torch.device(device)
        self.source = source
        self.dtype = dtype
        #: A cache for values derived from weights, which `evict` empties too.
        self.scratch: dict[Any, Any] = {}
        self._slots: dict[tuple[nn.Module, str], Slot] = {}
        self._stand_ins: dict[Slot, Tensor] = {}
        self._loaded: dict[Slot, Tensor] = {}
        self._undo = ExitStack()
        tables = {id(m.weight) for m in model.modules() if is_table(m)}
        by_identity: dict[tuple[int, bool], Slot] = {}
        for prefix, module in model.named_modules():
            for leaf, tensor in module._parameters.items():
                if tensor is not None:
                    key = (id(tensor), id(tensor) in tables and module in untied)
                    slot = by_identity.setdefault(key, Slot(f"{prefix}.{leaf}".lstrip("."), tensor))
                    slot.owners.append((module, leaf))
                    self._slots[module, leaf] = slot
        if source is None and (absent := [slot.name for slot in by_identity.values() if slot.original.is_meta]):
            raise UnsupportedError(
                f"{absent[0]} is offloaded or was never loaded. Load the model without offloading, or give its id or "
                "folder to 'hf-quant quantize', which reads one block at a time."
            )

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException:  # The device may have no room for the buffers.
            self.__exit__()
            raise
        return self

    def _open(self) -> None:
        """Put stand-ins in the Parameters' places, and move the buffers to the working device."""
        for slot in dict.fromkeys(self._slots.values()):
            dtype = self._working_dtype(slot.original)
            stand_in = Tensor._make_wrapper_subclass(_StandIn, slot.original.shape, dtype=dtype, device=self.device)
            stand_in.lazy_weights, stand_in.slot = self, slot
            self._stand_ins[slot] = stand_in
            self._undo.callback(slot.install, slot.original)
            slot.install(stand_in)
        for module in self.model.modules():
            self._undo.callback(setattr, module, "training", module.training)
            module.training = False
            if "_old_forward" in module.__dict__:  # accelerate would move inputs to the weights' own devices
                override_forward(module, module._old_forward, self._undo)
            if isinstance(module, PackedModule):
                self._prepare_packed(module)
            stored = module._stored_names() if isinstance(module, PackedModule) else ()
            if buffers := {n: t for n, t in module._buffers.items() if t is not None and n not in stored}:
                self._undo.callback(module._buffers.update, buffers)
                module._buffers.update({n: t.to(self.device, self._working_dtype(t)) for n, t in buffers.items()})
        if (inner := language_model(self.model)) is not self.model:
            override_forward(self.model, inner, self._undo)

    def _prepare_packed(self, layer: PackedModule) -> None:
        """Make a packed layer compute on the working device and in the working dtype, until the context ends."""
        stored = layer.stored_tensors()
        forward = layer.forward
        moved = {name: tensor.to(self.device) for name, tensor in stored.items()}  # they keep their stored dtypes
        if any(moved[name] is not stored[name] for name in stored):
            self._undo.callback(layer.set_tensors, stored)
            layer.set_tensors(moved)
        # Some models cast their activations to a weight's dtype.
        self._undo.callback(setattr, layer, "dense_dtype", layer.dense_dtype)
        layer.dense_dtype = self.dtype or layer.dense_dtype

        def with_bias(input: Tensor) -> Tensor:
            self.get(layer, "bias")  # a kernel reads the bias by its address, which would not load a stand-in
            return forward(input)

        if layer._parameters.get("bias") is not None:
            override_forward(layer, with_bias, self._undo)

    def __exit__(self, *_: object) -> None:
        self.evict()
        self._undo.close()
        self._stand_ins.clear()

    def _working_dtype(self, tensor: Tensor) -> torch.dtype:
        return self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype

    def slot(self, module: nn.Module, leaf: str = "weight") -> Slot:
        """The slot of the Parameter that `module` holds under the name `leaf`."""
        return self._slots[module, leaf]

    def get(self, module: nn.Module, leaf: str = "weight") -> Tensor:
        """The value of a module's Parameter, with all edits so far.

        The result must not be changed in place, since it may be the model's own tensor.
        """
        return self.load(self._slots[module, leaf])

    def get_rows(self, module: nn.Module, rows: slice) -> Tensor:
        """Some rows of a module's weight, as `get` gives them. If possible, the other rows are not read."""
        slot = self._slots[module, "weight"]
        if rows == slice(None):
            return self.load(slot)
        if slot.edits or slot in self._loaded:
            return self.load(slot)[rows]
        tensor = self.rows(slot, torch.arange(len(slot.original))[rows])
        _check_finite(slot, tensor)
        return tensor

    def load(self, slot: Slot) -> Tensor:
        """The value of a slot's Parameter with all edits so far, which is read and put into the model if need be."""
        if slot not in self._loaded:
            stored = slot.original.detach() if self.source is None else self.source.read(slot.name)
            tensor = stored.to(self.device, self._working_dtype(slot.original))
            if tensor.is_inference():
                tensor = tensor.clone()
            _check_finite(slot, tensor)
            for edit in slot.edits:
                tensor = edit(tensor)
            self._loaded[slot] = tensor
            slot.install(tensor)
        return self._loaded[slot]

    def rows(self, slot: Slot, indices: Tensor) -> Tensor:
        """The rows of an embedding table at `indices`, read without loading the whole table."""
        wanted, places = indices.unique(return_inverse=True)
        if self.source is None:
            rows = slot.original.detach().index_select(0, wanted.to(slot.original.device))
        else:
            rows = self.source.rows(slot.name, wanted.cpu())
        return rows.to(self.device, self._working_dtype(slot.original))[places]

    def edit(self, slot: Slot, edit: Edit) -> None:
        """Replace a weight by `edit` of it, now and whenever it is read again. `edit` must not work in place."""
        slot.edits.append(edit)
        if slot in self._loaded:
            self._loaded[slot] = edit(self._loaded[slot])
            slot.install(self._loaded[slot])

    def undo_edit(self, slot: Slot) -> None:
        """Take back the latest edit of a weight."""
        slot.edits.pop()
        if self._loaded.pop(slot, None) is not None:
            slot.install(self._stand_ins[slot])

    def evict(self) -> None:
        """Drop every weight that has been read, and put its stand-in back."""
        for slot in self._loaded:
            slot.install(self._stand_ins[slot])
        self._loaded.clear()
        self.scratch.clear()


def _check_finite(slot: Slot, tensor: Tensor) -> None:
    """Raise if a matrix that was read for a slot holds NaN or infinity."""
    if tensor.dim() == 2 and not tensor.sum().isfinite() and not tensor.isfinite().all():
        raise CheckpointError(f"{slot.name} holds NaN or infinity. Start from an undamaged checkpoint.")


def evicting(lazy_weights: LazyWeights, blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """A context that evicts the weights after each block, so that a call of the model holds one block at a time."""
    return on_exit(blocks, lambda *_: lazy_weights.evict())
