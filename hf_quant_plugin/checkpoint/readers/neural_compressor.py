"""Intel Neural Compressor's weight-only checkpoints (TEQ and RTN), translated to the layout of `storage`.

With `p = 32 // bits` whole fields in a word, lowest first: `qweight` is int32 `[ceil(K / p), N]`, `qzeros` int32
`[G, ceil(N / p)]` and one too low, `scales` float16 `[G, N]`. A layer with run-time scales has `input_scale` `[K]`,
and its other tensors under `.linear`.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import regex
import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener, StoredLayer
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group, validate
from hf_quant_plugin.formats.packing import pack_fields, packed_width, unpack_fields
from hf_quant_plugin.formats.scheme import PACKED_INT, SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, TensorSpec, tensor_specs, tile_counts

WEIGHTS_FILE = "quantized_weight.pt"
CONFIG_FILE = "qconfig.json"
_MAX_CONFIG_BYTES = 64 << 20
_KEY = regex.compile(r"""\(\s*['"]([^'"]*)['"]\s*,\s*['"][^'"]*['"]\s*\)""")
_LEAVES = ("qweight", "qzeros", "scales", "g_idx", "scale_bf16_to_fp8")


def recognises(declared: Declaration) -> bool:
    """The config of the huggingface format says `gptq`, but with a damping of zero, which GPTQ does not allow."""
    return declared.method == "gptq" and declared.raw.get("damp_percent") == 0


def parse(declared: Declaration) -> Opener:
    return lambda tensors, _: NeuralCompressor(declared.raw, tensors)


class _StorageOptions(BaseModel):
    """The options that say how a layer is stored. The others say how its values were found."""

    bits: int = Field(4, ge=2, le=8)
    group_size: int = Field(32, ge=-1)
    use_sym: bool = Field(True, validation_alias=AliasChoices("use_sym", "sym"))
    group_dim: int = 1


def _grid(raw: Mapping[str, Any], where: str) -> QuantArgs | None:
    """None for a layer that is not quantized."""
    dtype = str(raw.get("dtype", "int")).strip().lower()
    if dtype in ("fp32", "fp16", "bf16"):
        return None
    width = regex.fullmatch(r"int([2-8]?)", dtype)
    if not width:
        raise UnsupportedError(f"{where}: dtype {raw['dtype']!r} is not supported; only integer weights are.")
    options = validate(_StorageOptions, raw, where)
    if options.group_dim != 1:
        raise UnsupportedError(f"{where}: group_dim {options.group_dim} is not supported; only 1 is.")
    grid = {"num_bits": int(width[1] or options.bits), "group_size": options.group_size, "symmetric": options.use_sym}
    return validate(QuantArgs, grid, where)


def read_qconfig(path: Path) -> dict[str, QuantArgs]:
    """The grid of each quantized layer."""
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 64 MiB")
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}); {WEIGHTS_FILE} needs it.") from None
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path} must map \"('name', 'Linear')\" to options.")
    grids = {}
    for key, entry in entries.items():
        match, where = _KEY.fullmatch(key), f"{CONFIG_FILE}, {key}"
        algorithm, options = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (None, None)
        if not match or not isinstance(options, dict):
            raise CheckpointError(f"{where}: expected \"('name', 'Linear')\" and the options of one algorithm.")
        if (grid := _grid(options, where)) is None:
            continue
        if algorithm not in ("teq", "rtn", "awq", "gptq"):
            raise UnsupportedError(f"{where}: the algorithm {algorithm!r} is not supported; TEQ and RTN are.")
        if algorithm == "teq" and (bits := grid.num_bits) < 4:
            raise CheckpointError(
                f"{where}: bits is {bits}, but Neural Compressor's TEQ rounds to 4 bits whatever it packs, so these "
                "weights are corrupt. Quantize again with bits 4."
            )
        grids[match[1].removesuffix(".orig_layer")] = grid
    return grids


class NeuralCompressor:
    """`settings` is the path of qconfig.json, or the `quantization_config` of the huggingface format."""

    def __init__(self, settings: Path | Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
        self.dense: dict[str, Stored] = {}
        self.quantized: dict[str, dict[str, Stored]] = {}
        self.kv: dict[str, dict[str, Stored]] = {}
        scales = {key.removesuffix(".input_scale"): t for key, t in tensors.items() if key.endswith(".input_scale")}
        #: Layers whose tensors lie under `.linear`, with the name that errors should give.
        self._wrapped: dict[str, str] = {}
        for key, stored in tensors.items():
            module, _, leaf = key.rpartition(".")
            if module.endswith(".linear") and module.removesuffix(".linear") in scales:
                module = module.removesuffix(".linear")
                self._wrapped[module] = f"{module}.linear"
            if leaf in _LEAVES:
                self.quantized.setdefault(module, {})[leaf] = stored
            elif leaf != "input_scale":
                self.dense[f"{module}.{leaf}" if module else leaf] = stored
        for module, scale in scales.items():
            if module not in self._wrapped:
                raise checks.fault(
                    f"{module}.input_scale", f"is unexpected: there are no tensors under {module}.linear"
                )
            if module in self.quantized:
                self.quantized[module]["input_scale"] = scale
            else:
                self._fold_into_dense(module, scale)
        if isinstance(settings, Path):
            grids = read_qconfig(settings)
        else:
            grid = _grid({**settings, "dtype": "int"}, "quantization_config")
            grids = {module: grid for module in self.quantized if grid}
        self.config = CompressedConfig(self._groups(grids))

    def _groups(self, grids: Mapping[str, QuantArgs]) -> tuple[Group, ...]:
        names: dict[Scheme, list[str]] = {}
        for module, grid in grids.items():
            found = self.quantized.get(module, {})
            if not found and f"{module}.linear" in self.quantized:
                raise checks.fault(f"{module}.input_scale", f"is missing, and {module}.linear needs it")
            if "g_idx" in found and grid.strategy == "group":
                grid = grid.replace(actorder="group")
            scheme = Scheme(weights=grid, format=SCALED_PACKED_INT if "input_scale" in found else PACKED_INT)
            names.setdefault(scheme, []).append(module)
        return tuple(Group(tuple(targets), scheme) for scheme, targets in names.items())

    def _fold_into_dense(self, module: str, scale: Stored) -> None:
        weight = self.dense.get(f"{module}.weight")
        if weight is None or len(weight.shape) != 2 or weight.dtype not in FLOATS:
            raise checks.fault(f"{module}.linear.weight", "is missing or misshapen")
        checks.check_headers(
            module, {"input_scale": scale}, {"input_scale": [(weight.shape[1:], checks.ANY_FLOAT)]}, "the layer"
        )

        def fold() -> Tensor:
            factors = scale.read_once()
            checks.check_finite(f"{module}.input_scale", factors)
            return (weight.read_once() * factors).to(weight.dtype)

        self.dense[f"{module}.weight"] = Stored.computed(weight.shape, weight.dtype, fold)

    def missing(self, scheme: Scheme) -> Sequence[str]:
        return _LEAVES[:3]

    def shape(self, module: str) -> tuple[int, int]:
        found, scheme = self.quantized[module], self.config.scheme_for([module], ())
        if scheme is None or "qweight" not in found or len(found["qweight"].shape) != 2:
            raise checks.fault(f"{module}.qweight", f"is missing, misshapen, or not listed in {CONFIG_FILE}")
        words, rows = found["qweight"].shape
        return rows, found["input_scale"].shape[0] if "input_scale" in found else words * (
            32 // scheme.weights.num_bits
        )

    def layer(self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> StoredLayer:
        args = scheme.weights
        bits, groups = args.num_bits, tile_counts(args, rows, columns)[1]
        forms: dict[str, list[TensorSpec]] = {
            "qweight": [((packed_width(columns, bits, False), rows), torch.int32)],
            "qzeros": [((groups, packed_width(rows, bits, False)), torch.int32)],
            "scales": [((groups, rows), checks.ANY_FLOAT)],
        }
        if "g_idx" in found:
            forms["g_idx"] = [((columns,), torch.int32), ((columns,), torch.int64)]
        inner = {leaf: stored for leaf, stored in found.items() if leaf not in ("input_scale", "scale_bf16_to_fp8")}
        why = f"a [{rows}, {columns}] layer with bits {bits} and group_size {args.group_size or -1}"
        checks.check_headers(self._wrapped.get(module, module), inner, forms, why)
        if scheme.has_channel_scale:
            scale = {"input_scale": found["input_scale"]}
            checks.check_headers(module, scale, {"input_scale": [((columns,), checks.ANY_FLOAT)]}, why)
        specs = tensor_specs(scheme, rows, columns, found["scales"].dtype)
        placeholders = {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in specs.items()}
        return StoredLayer(scheme, placeholders, partial(self._read, module, scheme, found, rows, columns))

    def _read(
        self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        bits, inner = scheme.weights.num_bits, self._wrapped.get(module, module)
        top = 2**bits - 1
        scales, words = found["scales"].read_once().T.contiguous(), found["qweight"].read_once().T.contiguous()
        checks.check_finite(f"{inner}.scales", scales)
        zeros = (unpack_fields(found["qzeros"].read_once(), bits, rows, straddle=False).T + 1) & top
        tensors = {"weight_shape": torch.tensor([rows, columns]), "weight_scale": scales.abs()}
        group_of = torch.arange(columns) // (scheme.weights.group_size or columns)
        if "g_idx" in found:
            group_of = found["g_idx"].read_once().long()
            checks.check_range(f"{inner}.g_idx", group_of, 0, scales.shape[1] - 1, "the groups")
        if scheme.weights.actorder == "group":
            tensors["weight_g_idx"] = group_of.int()
        negative = scales < 0
        if 32 % bits or negative.any():
            # Mirroring the codes and the zero makes a scale positive, which some readers need.
            codes = unpack_fields(words, bits, columns, straddle=False)
            words = pack_fields(torch.where(negative[:, group_of], top - codes, codes), bits)
            zeros = torch.where(negative, top - zeros, zeros)
        tensors["weight_packed"] = words
        # The stored zero points are what the writer computes with, whatever its config says.
        if scheme.weights.symmetric and (zeros != 2 ** (bits - 1)).any():
            scheme = scheme.model_copy(update={"weights": scheme.weights.replace(symmetric=False)})
        if not scheme.weights.symmetric:
            tensors["weight_zero_point"] = pack_fields(zeros.T, bits).T.contiguous()
        if scheme.has_channel_scale:
            tensors[CHANNEL_SCALE] = found["input_scale"].read_once().float()
            checks.check_finite(f"{module}.input_scale", tensors[CHANNEL_SCALE])
        return scheme, tensors
