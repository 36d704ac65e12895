"""The common part of GPTQ and AWQ: integer codes in `qweight`, and `qzeros` and `scales` for each group of inputs."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.translating import Found, Translating
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError, validate
from hf_quant_plugin.formats.packing import pack_fields, packed_width
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme


class _GridSettings(BaseModel):
    """The keys of a GPTQ or AWQ config that define a grid, in both makers' spellings."""

    bits: int = Field(4, ge=2, le=8, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool = True
    desc_act: bool = False


def with_overrides(raw: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """A list of settings: the config's own, and then each quantizing override in `raw[key]` applied to them."""
    overrides = raw.get(key) or {}
    if not isinstance(overrides, Mapping) or not all(isinstance(entry, Mapping) for entry in overrides.values()):
        raise CheckpointError(f"quantization_config.{key} must map patterns to settings; correct config.json.")
    settings = [_without_none(raw)]
    for pattern, entry in overrides.items():
        stays_dense = pattern.startswith("-:") or entry.get("bits") in (16, 32)
        if not stays_dense:
            settings.append(_without_none(raw) | _without_none(entry))
    return settings


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def refuse_settings(method: str, settings: Mapping[str, Any], **readable: tuple[Any, ...]) -> None:
    """Refuse settings that cannot be read: each key of `readable` must be unset, or have one of its values."""
    for key, values in readable.items():
        value = settings.get(key)
        if value and (value.lower() if isinstance(value, str) else value) not in values:
            only = f"; only {', '.join(map(repr, values))} can be read" if values else ""
            raise StockFeatureError(f"{method} with {key} {value!r:.80} is not supported{only}.")


def read_schemes(settings: Iterable[Mapping[str, Any]]) -> tuple[Scheme, ...]:
    """The distinct schemes that a list of GPTQ or AWQ settings describes, in order."""
    schemes = []
    for grid in (validate(_GridSettings, entry, "quantization_config") for entry in settings):
        order = "group" if grid.desc_act and grid.group_size > 0 else None
        args = {"num_bits": grid.bits, "group_size": grid.group_size, "symmetric": grid.sym, "actorder": order}
        schemes.append(Scheme(weights=validate(QuantArgs, args, "quantization_config")))
    return tuple(dict.fromkeys(schemes))


class IntegerGroupReader(Translating):
    """The base of the readers of GPTQ and AWQ, which find each layer's scheme from its tensors' shapes.

    `schemes` are those of the config and of its overrides, and `bits` the widths whose packing is known. A layer takes
    the first scheme that its shapes fit. The overrides' patterns are not matched, since they are written for the names
    that a model had in another release of transformers.
    """

    marks = ("qweight", "qzeros", "g_idx")

    def __init__(
        self,
        method: str,
        schemes: tuple[Scheme, ...],
        bits: tuple[int, ...],
        tensors: Mapping[str, Stored],
        is_own: Callable[[str], bool],
    ) -> None:
        self._method = method
        self._schemes = schemes
        self._bits = bits
        super().__init__(method, tensors, is_own)

    @abstractmethod
    def shape_from_qweight(self, bits: int, qweight: tuple[int, ...]) -> tuple[int, int]:
        """A layer's `[N, K]`, from the shape of its `qweight` and the width of its codes."""

    def _exact_shape(self, module: str, bits: int) -> tuple[int, int]:
        """A layer's `[N, K]`, with K taken from `g_idx` where there is one.

        Only `g_idx` tells the number of inputs if the last word is not full, as for many vocabularies.
        """
        rows, columns = self.shape_from_qweight(bits, self.stored_shape(module, "qweight"))
        g_idx = self.quantized[module].get("g_idx")
        if g_idx and len(g_idx.shape) == 1 and packed_width(g_idx.shape[0], bits) == packed_width(columns, bits):
            columns = g_idx.shape[0]
        return rows, columns

    def scheme_of(self, module: str, found: Found) -> Scheme:
        """The first of the config's schemes that a layer's shapes fit, or else the one that they fit best."""

        def count_misfits(scheme: Scheme) -> int:
            forms = self.forms(scheme, found, *self._exact_shape(module, scheme.weights.num_bits))
            return sum(leaf not in found or found[leaf].shape != shapes[0][0] for leaf, shapes in forms.items())

        best = min(self._schemes, key=count_misfits)
        bits = best.weights.num_bits
        columns = self._exact_shape(module, bits)[1]
        fitting = [scheme.weights for scheme in self._schemes if not count_misfits(scheme)]
        sizes = {min(args.group_size or columns, columns) for args in fitting}
        if len(sizes) > 1 and "g_idx" not in found:
            raise StockFeatureError(f"The shape of {module}.scales fits the group sizes {sorted(sizes)} alike.")
        if fitting and bits not in self._bits:
            raise StockFeatureError(f"{module}.qweight has {bits} bits, which are not supported for {self._method}.")
        return best

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`, once all its tensors have been checked against that shape."""
        scheme = self.config.scheme_for([module], ())
        assert scheme is not None
        rows, columns = self._exact_shape(module, scheme.weights.num_bits)
        self.layer(module, scheme, self.quantized[module], rows, columns)
        return rows, columns

    def assemble(
        self, module: str, scheme: Scheme, words: Tensor, zeros: Tensor, scales: Tensor, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """A layer's scheme and tensors in this package's layout, from its codes, zero points and scales.

        `words` are the packed rows, `[N, K * b / 32]`. The unsigned `zeros` and the `scales` are both `[G, N]`.
        Negative scales stay negative, since auto-round's symmetric grids have them and would otherwise need zero
        points.
        """
        bits = scheme.weights.num_bits
        middle = 2 ** (bits - 1)
        tensors = {"weight_packed": words, "weight_scale": scales.T.contiguous()}
        tensors["weight_shape"] = torch.tensor([len(words), columns])
        low, high = (int(value) for value in zeros.aminmax())
        if scheme.weights.symmetric and low == high != middle:
            raise checks.fault(
                f"{module}.qzeros",
                f"gives every group the zero point {low}, but a symmetric grid has {middle}, so the config names the "
                "wrong checkpoint_format or packing_format",
            )
        # Some configs call a grid symmetric although its zero points vary.
        if scheme.weights.symmetric and low != high:
            scheme = scheme.model_copy(update={"weights": scheme.weights.replace(symmetric=False)})
        if not scheme.weights.symmetric:
            tensors["weight_zero_point"] = pack_fields(zeros, bits).T.contiguous()
        return scheme, tensors
