"""The `quantization_config` that users pass, and that a packed model carries."""

import inspect
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.utils.defaults import DEFAULT_PRESET

if TYPE_CHECKING:
    from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
    from hf_quant_plugin.make.options import QuantizeOptions

#: The method's name in memory. It is never saved, because transformers loads an unknown method as random weights.
METHOD = "hf_quant"


class _SignatureWithOptions:
    """The `__signature__` of HfQuantConfig, which is built on request, because the options are in the make layer."""

    def __get__(self, instance: object, owner: type["HfQuantConfig"]) -> inspect.Signature:
        from hf_quant_plugin.make.options import QuantizeOptions, keyword_parameters, signature_with

        signature = signature_with(owner.__init__, keyword_parameters(QuantizeOptions))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class HfQuantConfig(QuantizationConfigMixin):
    """The `quantization_config` for `from_pretrained`, which quantizes a dense model or says how a quantized one runs.

    The arguments that say how a model runs are not saved with it. An argument that is None gets its default.

    Args:
        backend: The kernels to run on. The default, "auto", takes the fastest that keep the model's results. "int8"
            reads prompts faster on a CPU by rounding their activations. "reference" is slow, plain torch.
        quantize_activations: False leaves inputs, keys and values unrounded, whatever the checkpoint says.
        recipe: A preset or a recipe, with which a dense checkpoint is quantized while it loads.
        fuse_blocks: False runs each block with transformers' own code around the packed layers, which is slower.
        options: The options of `quantize`. Any of them also quantizes a dense checkpoint, by default to W4A16.
    """

    __signature__ = _SignatureWithOptions()

    def __init__(
        self,
        backend: str | None = None,
        quantize_activations: bool | None = None,
        recipe: Any = None,
        *,
        fuse_blocks: bool | None = None,
        **options: "Unpack[QuantizeOptions]",
    ) -> None:
        from hf_quant_plugin.nn.linear import check_backend

        self.quant_method = METHOD
        self.backend = "auto" if backend is None else backend
        check_backend(self.backend)
        self.quantize_activations = _on_unless_false("quantize_activations", quantize_activations)
        self.fuse_blocks = _on_unless_false("fuse_blocks", fuse_blocks)
        self.recipe = recipe
        #: How a packed model's layers are quantized. Only this part of the config is saved.
        self.checkpoint: CompressedConfig | None = None
        if recipe is not None or options:
            self._set_options(dict(options))

    def _set_options(self, given: dict[str, Any]) -> None:
        """Check the options of `quantize`, and make each of them an attribute."""
        from hf_quant_plugin.make.options import Options, QuantizeOptions, options_in, refuse_unknown

        refuse_unknown(given, inspect.signature(HfQuantConfig).parameters)
        for name in options_in(QuantizeOptions):
            setattr(self, name, _with_torch_objects_named(given.get(name)))
        Options(**self.run_options())
        if self.recipe is None and self.run_options():
            self.recipe = DEFAULT_PRESET

    def run_options(self) -> dict[str, Any]:
        """The options of `quantize` that this config sets."""
        from hf_quant_plugin.make.options import QuantizeOptions, options_in

        values = {name: getattr(self, name, None) for name in options_in(QuantizeOptions)}
        return {name: value for name, value in values.items() if value is not None}

    def to_dict(self) -> dict[str, Any]:
        """The compressed-tensors config of a packed model, or else the arguments that make this config."""
        if self.checkpoint is not None:
            return self.checkpoint.to_dict()
        arguments = {"quant_method": METHOD, "backend": self.backend, "quantize_activations": self.quantize_activations}
        if not self.fuse_blocks:
            arguments["fuse_blocks"] = False
        if self.recipe is not None:
            arguments.update(recipe=self.recipe, **self.run_options())
        return arguments

    def to_json_string(self, use_diff: bool = True) -> str:
        """The config as JSON. A data set or a tokenizer in memory has no JSON form, so only its type is shown."""
        return json.dumps(self.to_dict(), indent=2, sort_keys=True, default=_path_or_type_name) + "\n"

    def __repr__(self) -> str:
        return f"{type(self).__name__} {self.to_json_string()}"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The config that has these arguments, as `to_dict` gives them."""
        arguments = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(arguments, *args, **kwargs)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HfQuantConfig) and self.to_dict() == other.to_dict()


def _on_unless_false(name: str, value: object) -> bool:
    """The value of a switch that is on by default."""
    if not isinstance(value, bool | None):
        raise HfQuantError(f"{name} is {value!r}; pass True or False.")
    return value is not False


def _with_torch_objects_named(value: object) -> object:
    """The name of a torch dtype or device, which JSON can hold. Any other value is returned as it is."""
    import torch

    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    return value


def _path_or_type_name(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"
