"""How a layer is quantized, in the vocabulary of compressed-tensors."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from hf_quant_plugin.formats import grids
from hf_quant_plugin.formats.grids import GGML_GRIDS, Grid

PACKED_INT = "pack-quantized"
#: The format PACKED_INT with a factor per input channel. Other readers do not know the name and raise, as they should.
SCALED_PACKED_INT = "input-scaled-pack-quantized"
NVFP4 = "nvfp4-pack-quantized"
MXFP4 = "mxfp4-pack-quantized"
MXFP6 = "mxfp6-pack-quantized"
MXFP8 = "mxfp8-quantized"
INT_BYTES = "int-quantized"
FLOAT_BYTES = "float-quantized"
NAIVE_BYTES = "naive-quantized"
#: The format of llama.cpp's grids. Other readers know neither the name nor the grids, and raise.
GGML_PACKED = "ggml-pack-quantized"
#: The grids that `type` names.
_NAMED_GRIDS = GGML_GRIDS | grids.WIDE_GRIDS
_Ggml = Literal["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "iq4_nl", "q4_1", "q5_1"]
_Wide = Literal["iq2_wide", "iq3_xxs_wide", "iq3_s_wide", "iq4_xs_wide", "q2_k_wide", "q4_k_wide", "q5_k_wide"]
#: The grids that have a format of their own.
_OWN_FORMATS: dict[Grid, str] = {grids.NVFP4: NVFP4, grids.MXFP4: MXFP4, grids.MXFP6: MXFP6, grids.MXFP8: MXFP8}
_OWN_FORMATS |= dict.fromkeys(_NAMED_GRIDS.values(), GGML_PACKED)
_MX_GRIDS = {4: grids.MXFP4, 6: grids.MXFP6, 8: grids.MXFP8}

#: The `scale_dtype` of the MX formats, whose scales are powers of two and are stored as exponents.
EXPONENTS = "torch.uint8"

#: The strategy and the group size of NVFP4 and of MXFP4.
_FP4_GROUPS = (("tensor_group", 16), ("group", 32))

#: Today's value for each earlier spelling of `actorder`.
_ACTORDER = {"static": "weight", "dynamic": "group", True: "group", False: None}


class QuantArgs(BaseModel):
    """How one tensor is quantized: its grid, and which of its values share a scale.

    The fields are those of `QuantizationArgs` in compressed-tensors. Beyond that, `type` may name one of llama.cpp's
    grids, such as "q4_k", from which the width, the symmetry and the groups follow.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    num_bits: int = Field(8, ge=2, le=8)
    type: Literal["int", "float", _Ggml, _Wide] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"] = "tensor"
    group_size: PositiveInt | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: bool | Literal["local"] = False
    actorder: Literal["weight", "group"] | None = None
    scale_dtype: Literal["torch.uint8"] | None = None
    observer: str | None = None
    observer_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _accept_old_spellings(cls, raw: Any) -> Any:
        """Bring the fields of a config from any release of compressed-tensors into today's spelling."""
        if not isinstance(raw, dict):
            return raw
        if blank := [key for key in ("num_bits", "type", "symmetric") if raw.get(key, "") is None]:
            raise ValueError(f"{blank[0]} has no value; give one")
        # The two dtypes follow from the other fields, but only `scale_dtype` tells MXFP8 from FP8 in groups.
        data = {k: v for k, v in raw.items() if v is not None and k not in ("scale_dtype", "zp_dtype")}
        for key in ("type", "strategy", "dynamic", "actorder"):
            if isinstance(data.get(key), str):
                data[key] = data[key].lower()
        if str(raw.get("scale_dtype")).endswith("uint8"):
            data["scale_dtype"] = EXPONENTS
        if isinstance(order := data.get("actorder"), str | bool):
            data["actorder"] = _ACTORDER.get(order, order)
        if isinstance(data.get("block_structure"), str):
            data["block_structure"] = data["block_structure"].split("x")
        if grid := _NAMED_GRIDS.get(str(data.get("type")).upper()):
            data = _fixed_fields(grid) | data
        if data.get("group_size") == -1:
            del data["group_size"]
            data.setdefault("strategy", "channel")
        elif "group_size" in data:
            data.setdefault("strategy", "group")
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if grid := _NAMED_GRIDS.get(self.type.upper()):
            for field, value in _fixed_fields(grid).items():
                if getattr(self, field) != value:
                    raise ValueError(f"{grid.name} has {field} {value}; leave {field} out")
        if (self.strategy in ("group", "tensor_group")) != (self.group_size is not None):
            raise ValueError("group_size goes with strategy 'group' or 'tensor_group', and they need it")
        if (self.strategy == "block") != (self.block_structure is not None):
            raise ValueError("block_structure goes with strategy 'block', and it needs one")
        if self.type == "float" and (self.num_bits not in (4, 6, 8) or not self.symmetric):
            raise ValueError("float grids must be symmetric and have 4, 6 or 8 bits")
        is_fp4 = (self.type, self.num_bits) == ("float", 4)
        groups = (self.strategy, self.group_size)
        if (is_fp4 or self.strategy == "tensor_group") and not (is_fp4 and groups in _FP4_GROUPS):
            raise ValueError("4-bit floats need 'tensor_group' 16 (NVFP4) or 'group' 32 (MXFP4), and only they use it")
        if self.type == "float" and self.num_bits < 8 and self.strategy != "tensor_group":
            object.__setattr__(self, "scale_dtype", EXPONENTS)
        if self.scale_dtype == EXPONENTS and (self.type, *groups) != ("float", "group", 32):
            raise ValueError("MX formats (6-bit floats, scale_dtype uint8) need floats in groups of 32")
        if self.dynamic == "local" and not self.grid.has_global_scale:
            raise ValueError("dynamic: local is for NVFP4 only")
        if self.actorder == "group" and (self.strategy != "group" or self.type != "int"):
            raise ValueError("actorder 'group' needs an integer grid with strategy 'group'")
        return self

    def __hash__(self) -> int:
        return hash((self.num_bits, self.type, self.symmetric, self.strategy, self.group_size))

    def replace(self, **changes: Any) -> "QuantArgs":
        """A validated copy with some fields changed."""
        return QuantArgs.model_validate({**self.model_dump(), **changes})

    @property
    def grid(self) -> Grid:
        """The grid that the fields spell."""
        if self.type == "int":
            return grids.INTEGER_GRIDS[self.num_bits, self.symmetric]
        if self.type != "float":
            return _NAMED_GRIDS[self.type.upper()]
        if self.scale_dtype == EXPONENTS:
            return _MX_GRIDS[self.num_bits]
        return grids.NVFP4 if self.num_bits == 4 else grids.E4M3

    def tile(self, rows: int, columns: int) -> tuple[int, int]:
        """The height and width of a tile: the region of a `[rows, columns]` matrix that shares one scale."""
        if self.block_structure:
            return self.block_structure
        return (rows if self.strategy == "tensor" else 1), (self.group_size or columns)

    def __str__(self) -> str:
        if self.grid.group_size:
            return self.grid.name
        words = [self.grid.name, self.strategy]
        if self.block_structure:
            words.append("x".join(map(str, self.block_structure)))
        elif self.group_size:
            words.append(str(self.group_size))
        if not self.symmetric:
            words.append("asymmetric")
        if self.dynamic:
            words.append("dynamic")
        return " ".join(words)


def _fixed_fields(grid: Grid) -> dict[str, Any]:
    """The fields of QuantArgs that follow from the name of one of llama.cpp's grids."""
    return {"num_bits": grid.bits, "symmetric": grid.symmetric, "strategy": "group", "group_size": grid.group_size}


class Scheme(BaseModel):
    """How one layer is quantized: the grids of its weight and of its input, and its storage format.

    An empty `format` is replaced by the customary one for the grids.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    weights: QuantArgs
    input_activations: QuantArgs | None = None
    format: str = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        weights, inputs = self.weights, self.input_activations
        if weights.dynamic or weights.strategy in ("token", "attn_head"):
            raise ValueError("weights cannot be dynamic, per token or per head")
        if inputs is not None:
            if not inputs.grid.is_portable:
                raise ValueError(f"{inputs} is a grid for weights, and not for input_activations")
            if not weights.grid.is_portable:
                raise ValueError(f"{weights} weights take no input_activations; leave them out")
            if inputs.grid.has_global_scale != (inputs.dynamic == "local"):
                raise ValueError("NVFP4 input_activations need dynamic: local")
            is_per_token_or_group = inputs.strategy == "token" or inputs.group_size is not None
            if inputs.strategy != "tensor" and not (inputs.dynamic and is_per_token_or_group):
                raise ValueError("input_activations are static per tensor, or dynamic per tensor, token or group")
        formats = self._formats()
        if not self.format:
            object.__setattr__(self, "format", formats[0])
        elif self.format not in formats:
            raise ValueError(f"format {self.format!r} cannot hold {weights} weights; use {' or '.join(formats)}")
        return self

    def _formats(self) -> tuple[str, ...]:
        """The storage formats that can hold this scheme's weights, the customary one first."""
        weight_only = self.input_activations is None
        if own := _OWN_FORMATS.get(self.weights.grid):
            return (own,)
        if self.weights.type == "float":
            return (NAIVE_BYTES, FLOAT_BYTES) if weight_only else (FLOAT_BYTES, NAIVE_BYTES)
        if weight_only:
            return (PACKED_INT, SCALED_PACKED_INT, INT_BYTES, NAIVE_BYTES)
        return (INT_BYTES, PACKED_INT, NAIVE_BYTES)

    @property
    def has_static_inputs(self) -> bool:
        """Whether the inputs are quantized with a scale that is calibrated and stored."""
        return self.input_activations is not None and self.input_activations.dynamic is not True

    @property
    def has_channel_scale(self) -> bool:
        """Whether the input is multiplied by a stored vector at run time, as unfolded TEQ needs."""
        return self.format == SCALED_PACKED_INT

    def __str__(self) -> str:
        inputs = f", inputs {self.input_activations}" if self.input_activations else ""
        return f"{self.weights}{inputs}{', input scales' if self.has_channel_scale else ''}"
