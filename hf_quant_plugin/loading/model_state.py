"""The state that this package keeps on a model, and the tests for packed models and layers.

This module is imported along with transformers, so it imports nothing heavy.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeGuard, TypeVar

from hf_quant_plugin.loading.config import METHOD

if TYPE_CHECKING:
    import torch
    from torch import nn
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    from hf_quant_plugin.checkpoint.fold_record import Folds
    from hf_quant_plugin.checkpoint.report import Report
    from hf_quant_plugin.nn.packed import PackedModule

_ATTRIBUTE = "_hf_quant_state"
_Value = TypeVar("_Value")


@dataclass
class History:
    """What a model was made from, recorded when this package quantized, smoothed or dequantized its weights.

    Such a model can no longer be compared with the checkpoint that it was loaded from, so later changes of its
    weights are detected by checksums.
    """

    report: "Report | None"
    recipe: str | None
    #: The arguments of `CheckpointSource.of` for the base model.
    base: dict[str, Any] | None
    #: The `CheckpointSource.stamp` of the base model, which changes when its files do.
    base_stamp: str | None
    #: For each tensor, its dtype and the checksums of its values after each cast that does not count as a change.
    checksums: "dict[str, tuple[torch.dtype, set[int]]]"
    tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None"
    #: Whether the user passed the tokenizer. If not, it is saved only when the source's own files are gone.
    tokenizer_was_given: bool
    folds: "Folds"


class _SecretToken:
    """A Hub token that deep copies of a model share, and that is pickled as None."""

    def __init__(self, value: str | bool) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


class _Field(Generic[_Value]):
    """One attribute of ModelState, which is stored as an entry of a plain dict on the model."""

    def __init__(self, default: _Value) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, state: "ModelState", owner: type | None = None) -> _Value:
        return vars(state.model).get(_ATTRIBUTE, {}).get(self._name, self._default)

    def __set__(self, state: "ModelState", value: _Value) -> None:
        # The dict is replaced and not changed, because a shallow copy of the model shares it.
        attributes = vars(state.model)
        attributes[_ATTRIBUTE] = {**attributes.get(_ATTRIBUTE, {}), self._name: value}


class ModelState:
    """A typed view of what this package knows of a model, as in `ModelState(model).origin`.

    Reading an attribute leaves the model untouched. The values are stored in a plain dict, and all but `history` are
    plain data, so a model that was only loaded can be unpickled without this package.
    """

    #: The arguments of `CheckpointSource.of` for the checkpoint that the model was loaded from.
    origin = _Field[dict[str, Any] | None](None)
    #: The contents of the fold record that was read along with the weights.
    fold_record = _Field[bytes | None](None)
    #: What the model was made from. It is None until this package changes the model's weights.
    history = _Field[History | None](None)
    #: The folders or Hub ids of the adapters that were loaded into the model, and may have been merged.
    adapter_names = _Field[tuple[str, ...]](())
    #: For each adapter state dict that the model has returned while it had folded scales, by the fingerprint of its
    #: tensors, the fold record that the model had then.
    returned_adapters = _Field[dict[bytes, bytes]]({})
    _token = _Field[_SecretToken | None](None)

    def __init__(self, model: "nn.Module") -> None:
        self.model = model

    @property
    def token(self) -> str | bool | None:
        """The Hub token that `from_pretrained` was given for this model. It is never pickled."""
        return None if self._token is None else self._token.value

    @token.setter
    def token(self, value: str | bool | None) -> None:
        """Keep a Hub token with the model."""
        self._token = None if value is None else _SecretToken(value)


def is_packed_model(module: "nn.Module") -> "TypeGuard[PreTrainedModel]":
    """Whether this module is a transformers model whose quantizer is this package's."""
    quantizer = getattr(module, "hf_quantizer", None)
    return getattr(getattr(quantizer, "quantization_config", None), "quant_method", None) == METHOD


def packed_models_in(model: "nn.Module") -> "list[PreTrainedModel]":
    """The packed transformers models among the modules of `model`, without the wrappers that forward to them."""
    return [module for module in model.modules() if "hf_quantizer" in vars(module) and is_packed_model(module)]


def is_packed_layer(module: "nn.Module") -> "TypeGuard[PackedModule]":
    """Whether this module is a PackedModule.

    `isinstance` would need that class, and importing it imports the kernels, which a dense model does not need.
    """
    return hasattr(type(module), "stored_tensors")


def has_packed_layers(model: "nn.Module") -> bool:
    """Whether any module of `model` is a PackedModule."""
    return any(is_packed_layer(module) for module in model.modules())
