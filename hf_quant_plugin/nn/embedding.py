"""An Embedding whose table stays in its stored form."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.weight import WeightView


def is_table(module: nn.Module | None) -> bool:
    """Whether a module is a dense Embedding that can be packed. One with `max_norm` writes to its rows, so cannot."""
    return isinstance(module, nn.Embedding) and "weight" in module._parameters and module.max_norm is None


def table_scheme(scheme: Scheme) -> Scheme:
    """The scheme for an embedding table: `scheme` without input activations, since a table's inputs are ids."""
    return scheme if scheme.input_activations is None else Scheme(weights=scheme.weights, format=scheme.format)


def packed_like(dense: nn.Module, scheme: Scheme, tensors: Mapping[str, Tensor], **options: Any) -> PackedModule:
    """The packed module that replaces a dense Embedding, Linear or Conv1D. `options` are those of PackedLinear."""
    if not is_table(dense):
        return PackedLinear.replacing(dense, scheme, tensors, **options)
    packed = _copy_as(_packed_class(type(dense)), dense)  # type: ignore[arg-type]
    packed.scheme = scheme
    packed.dense_dtype = packed._parameters.pop("weight").dtype
    packed.set_tensors(tensors)
    return packed


class _TableView(WeightView):
    """The `weight` of a PackedEmbedding, which decodes only the rows that are indexed.

    Some models index a table's weight on every call.
    """

    _expand: Any  # This is a bound method of the table, through which `rows` reaches it.

    def rows(self, ids: Tensor) -> Tensor:
        """The table's decoded rows for these ids."""
        return self._expand.__self__.rows(ids)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding and isinstance(args[1], cls) and (kwargs or {}).get("max_norm") is None:
            return args[1].rows(args[0])
        if func is Tensor.__getitem__ and isinstance(args[0], cls):
            first, *rest = args[1] if isinstance(args[1], tuple) and args[1] else args[1:]
            if type(first) in (int, slice):
                rows = args[0].rows(torch.arange(len(args[0]), device=args[0].device)[first])
                rows = rows[tuple(rest if type(first) is int else [slice(None), *rest])]
                return WeightView.of(lambda: rows, rows.shape, rows.dtype, rows.device)
        return super().__torch_function__(func, types, args, kwargs)


class PackedEmbedding(PackedModule, nn.Embedding):  # type: ignore[override]
    """An Embedding whose table stays packed, and which decodes only the rows that are asked for.

    A tied head holds the same tensors. If the model has its own subclass of Embedding, the packed module inherits from
    that first, so that its `forward` still scales the rows.
    """

    #: Loading leaves it to the model's initialiser to fill a subclass's buffers, such as its scale.
    _is_hf_initialized = False
    _view = _TableView
    _dense_class: type[nn.Embedding] = nn.Embedding

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The table's shape as `(num_embeddings, embedding_dim)`."""
        return self.num_embeddings, self.embedding_dim

    def rows(self, ids: Tensor) -> Tensor:
        """The decoded rows for these ids, as `[..., embedding_dim]` in the dense table's dtype."""
        if ids.dtype not in (torch.int64, torch.int32):
            raise RuntimeError(f"An embedding takes ids of torch.int64 or torch.int32, not {ids.dtype}.")
        tensors = list(self.stored_tensors().values())
        return torch.ops.hf_quant.embedding(ids, tensors, self._description, self.embedding_dim).to(self.dense_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self.rows(input)

    def with_dense_weight(self, weight: nn.Parameter) -> nn.Module:
        """A dense Embedding of the class that this module replaced, with `weight` as its table."""
        dense = _copy_as(self._dense_class, self)
        for name in self._stored_names():
            del dense._buffers[name]
        settings = ("backend", "quantize_activations", "offloaded", "visited_device")
        for name in ("scheme", "dense_dtype", "_description", *settings):
            vars(dense).pop(name, None)
        dense.weight = weight
        return dense

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A class that is made at run time cannot be pickled by its name.
        return _blank, (self._dense_class,), self.__getstate__()


@cache
def _packed_class(dense: Any) -> Any:
    """The packed counterpart of an Embedding class."""
    if dense is nn.Embedding:
        return PackedEmbedding
    return type(f"Packed{dense.__name__}", (dense, PackedEmbedding), {"_dense_class": dense})


def _blank(dense: Any) -> Any:
    """An uninitialized packed module for an Embedding class, which pickle then fills."""
    return object.__new__(_packed_class(dense))


def _copy_as(cls: Any, module: nn.Module) -> Any:
    """A copy of a module that has the class `cls`, and the same attributes and hooks.

    accelerate's hooks are left out, because they would call the original module.
    """
    result = object.__new__(cls)
    for name, value in vars(module).items():
        if name not in ("forward", "_old_forward", "_hf_hook"):
            vars(result)[name] = value.copy() if isinstance(value, dict | set) else value
    return result
