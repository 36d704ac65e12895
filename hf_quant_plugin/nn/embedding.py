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


def is_table(module: Any) -> bool:
    """Whether this is a dense Embedding that can be packed. One with `max_norm` writes to its rows."""
    return isinstance(module, nn.Embedding) and "weight" in module._parameters and module.max_norm is None


def table_scheme(scheme: Scheme) -> Scheme:
    """A table's inputs are ids, which no writer quantizes."""
    return scheme if scheme.input_activations is None else Scheme(weights=scheme.weights, format=scheme.format)


def packed_like(dense: Any, scheme: Scheme, tensors: Mapping[str, Tensor], **options: Any) -> PackedModule:
    """The stand-in for a table, a Linear or a Conv1D. `options` are those of PackedLinear."""
    if not is_table(dense):
        return PackedLinear.replacing(dense, scheme, tensors, **options)
    packed = _copy_as(_packed_class(dense.__class__), dense)
    packed.scheme, packed.dense_dtype = scheme, packed._parameters.pop("weight").dtype
    packed.set_tensors(tensors)
    return packed


class _TableView(WeightView):
    """Some models index a table's weight on every call, for which only those rows are decoded."""

    _expand: Any  # a method of the table

    def rows(self, ids: Tensor) -> Tensor:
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
    """Ids to `[..., K]`, decoding only the rows that are asked for. A tied head holds the same tensors.

    It stands below the model's own subclass of Embedding, if there is one, whose `forward` still scales the rows.
    """

    #: Loading leaves it to the model's initialiser to fill a subclass's buffers, such as its scale.
    _is_hf_initialized = False
    _view = _TableView
    _dense_class: type[nn.Embedding] = nn.Embedding

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def rows(self, ids: Tensor) -> Tensor:
        if ids.dtype not in (torch.int64, torch.int32):
            raise RuntimeError(f"An embedding takes ids of torch.int64 or torch.int32, not {ids.dtype}.")
        tensors = list(self.stored_tensors().values())
        return torch.ops.hf_quant.embedding(ids, tensors, self._description, self.embedding_dim).to(self.dense_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self.rows(input)

    def with_dense_weight(self, weight: nn.Parameter) -> nn.Module:
        """The module that this replaced."""
        dense = _copy_as(self._dense_class, self)
        for name in self._stored_names():
            del dense._buffers[name]
        for name in ("scheme", "dense_dtype", "_description", "backend", "quantize_activations", "offloaded"):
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
    if dense is nn.Embedding:
        return PackedEmbedding
    return type(f"Packed{dense.__name__}", (dense, PackedEmbedding), {"_dense_class": dense})


def _blank(dense: Any) -> Any:
    return object.__new__(_packed_class(dense))


def _copy_as(cls: Any, module: nn.Module) -> Any:
    """A module of another class with the same attributes and hooks, less accelerate's, which call the original."""
    result = object.__new__(cls)
    for name, value in vars(module).items():
        if name not in ("forward", "_old_forward", "_hf_hook"):
            vars(result)[name] = value.copy() if isinstance(value, dict | set) else value
    return result
