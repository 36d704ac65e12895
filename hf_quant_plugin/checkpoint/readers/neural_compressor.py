"""Intel Neural Compressor's weight-only checkpoints (TEQ and RTN), translated to the layout of `storage`.

With `p = 32 // bits` whole fields in a word, lowest first: `qweight` is int32 `[ceil(K / p), N]`, `qzeros` int32
`[G, ceil(N / p)]` and one too low, `scales` float16 `[G, N]`. A layer with run-time scales has `input_scale` `[K]`,
and its other tensors under `.linear`.
"""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.qconfig import GridOptions, IntegerDtype, quantized_entries
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener
from hf_quant_plugin.checkpoint.readers.translating import Forms, Found, Translating
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import validate
from hf_quant_plugin.formats.packing import pack_fields, packed_width, unpack_fields
from hf_quant_plugin.formats.scheme import PACKED_INT, SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, tile_counts

WEIGHTS_FILE = "quantized_weight.pt"
CONFIG_FILE = "qconfig.json"
_MAX_CONFIG_BYTES = 64 << 20
#: A buffer that Neural Compressor stores with every layer, and that the weights do not depend on.
_UNUSED_LEAF = "scale_bf16_to_fp8"


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is that of Neural Compressor's huggingface format.

    That config says `gptq`, but with a damping of zero, which GPTQ does not allow.
    """
    return declared.method == "gptq" and declared.raw.get("damp_percent") == 0


def parse(declared: Declaration) -> Opener:
    """The function that opens a checkpoint in Neural Compressor's huggingface format."""
    return lambda tensors, _: NeuralCompressor(declared.raw, tensors)


def _grid(options: Mapping[str, Any], where: str) -> QuantArgs:
    """The grid that a layer's options define. The other options only say how its values were found."""
    if options["dtype"] not in get_args(IntegerDtype):
        raise UnsupportedError(f"{where}: dtype {options['dtype']!r} is not supported; only integer weights are.")
    if options.get("group_dim", 1) != 1:
        raise UnsupportedError(f"{where}: group_dim {options['group_dim']} is not supported; only 1 is.")
    return validate(QuantArgs, validate(GridOptions, options, where).quant_args(), where)


def _read_grids(path: Path) -> dict[str, QuantArgs]:
    """The grid of each layer that a qconfig.json quantizes, by the layer's name."""
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 64 MiB")
        entries = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}); {WEIGHTS_FILE} needs it.") from None
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path} must map \"('name', 'Linear')\" to options.")
    grids = {}
    for layer, algorithm, options in quantized_entries(entries, CheckpointError):
        where = f"{CONFIG_FILE}, {layer}"
        grid = _grid(options, where)
        if algorithm not in ("teq", "rtn", "awq", "gptq"):
            raise UnsupportedError(f"{where}: the algorithm {algorithm!r} is not supported; TEQ and RTN are.")
        if algorithm == "teq" and (bits := grid.num_bits) < 4:
            raise CheckpointError(
                f"{where}: bits is {bits}, but Neural Compressor's TEQ rounds to 4 bits whatever it packs, so these "
                "weights are corrupt. Quantize again with bits 4."
            )
        grids[layer] = grid
    return grids


class NeuralCompressor(Translating):
    """The reader of Neural Compressor's checkpoints.

    `settings` is the path of qconfig.json, or the `quantization_config` of the huggingface format.
    """

    marks = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Path | Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
        self._settings = settings
        #: The layers that have an `input_scale`, and their other tensors under `.linear`.
        self._wrapped: set[str] = set()
        super().__init__("Neural Compressor", tensors, is_own=lambda _: False)

    def sort_tensors(self, is_own: Callable[[str], bool]) -> None:
        """Sort the tensors under their layers' names without `.linear`, and read each layer's grid."""
        tensors = self.dense
        self.dense = {}
        scales = {key.removesuffix(".input_scale"): t for key, t in tensors.items() if key.endswith(".input_scale")}
        for key, stored in tensors.items():
            module, _, leaf = key.rpartition(".")
            if module.endswith(".linear") and module.removesuffix(".linear") in scales:
                module = module.removesuffix(".linear")
                self._wrapped.add(module)
            if leaf in (*self.marks, "g_idx"):
                self.quantized.setdefault(module, {})[leaf] = stored
            elif leaf not in ("input_scale", _UNUSED_LEAF):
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
        if isinstance(self._settings, Path):
            self._grids = _read_grids(self._settings)
        else:
            options = {"use_sym": self._settings.get("sym", True), **self._settings, "dtype": "int"}
            self._grids = dict.fromkeys(self.quantized, _grid(options, "quantization_config"))

    def configured_layers(self) -> Collection[str]:
        """The names of the layers that the config quantizes, so that tensors which contradict it are refused."""
        return self._grids.keys()

    def scheme_of(self, module: str, found: Found) -> Scheme:
        """The layer's grid from the config, with an order of inputs and input scales if its tensors have them."""
        if not found and f"{module}.linear" in self.quantized:
            raise checks.fault(f"{module}.input_scale", f"is missing, and {module}.linear needs it")
        grid = self._grids[module]
        if "g_idx" in found and grid.strategy == "group":
            grid = grid.replace(actorder="group")
        return Scheme(weights=grid, format=SCALED_PACKED_INT if "input_scale" in found else PACKED_INT)

    def _fold_into_dense(self, module: str, scale: Stored) -> None:
        """Multiply the input scale of a layer that is not quantized, such as a head, into its weight."""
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

    def stored_name(self, module: str, leaf: str) -> str:
        """The stored name of a layer's tensor, which lies under `.linear` if the layer has an input scale."""
        if module in self._wrapped and leaf != "input_scale":
            return f"{module}.linear.{leaf}"
        return f"{module}.{leaf}"

    def describe_layer(self, scheme: Scheme, rows: int, columns: int) -> str:
        """The words by which an error describes a layer, with the names of the qconfig's options."""
        args = scheme.weights
        return f"a [{rows}, {columns}] layer with bits {args.num_bits} and group_size {args.group_size or -1}"

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`. Without an input scale to tell K, the last word of codes is taken to be full."""
        if module not in self._grids:
            raise checks.fault(self.stored_name(module, "qweight"), f"is not listed in {CONFIG_FILE}")
        words, rows = self.stored_shape(module, "qweight")
        if "input_scale" in self.quantized[module]:
            return rows, self.stored_shape(module, "input_scale", 1)[0]
        return rows, words * (32 // self._grids[module].num_bits)

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes that Neural Compressor gives a layer's tensors."""
        bits = scheme.weights.num_bits
        groups = tile_counts(scheme.weights, rows, columns)[1]
        forms: Forms = {
            "qweight": [((packed_width(columns, bits, straddle=False), rows), torch.int32)],
            "qzeros": [((groups, packed_width(rows, bits, straddle=False)), torch.int32)],
            "scales": [((groups, rows), checks.ANY_FLOAT)],
        }
        if "g_idx" in found:
            forms["g_idx"] = [((columns,), torch.int32), ((columns,), torch.int64)]
        if scheme.has_channel_scale:
            forms["input_scale"] = [((columns,), checks.ANY_FLOAT)]
        return forms

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout: transposed, with positive scales and true zero points."""
        bits = scheme.weights.num_bits
        top = 2**bits - 1
        scales = self.read_checked(module, "scales", found["scales"]).T.contiguous()
        words = found["qweight"].read_once().T.contiguous()
        zeros = (unpack_fields(found["qzeros"].read_once(), bits, rows, straddle=False).T + 1) & top
        tensors = {"weight_shape": torch.tensor([rows, columns]), "weight_scale": scales.abs()}
        group_of = torch.arange(columns) // (scheme.weights.group_size or columns)
        if "g_idx" in found:
            group_of = found["g_idx"].read_once().long()
            checks.check_range(self.stored_name(module, "g_idx"), group_of, 0, scales.shape[1] - 1, "the groups")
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
            tensors[CHANNEL_SCALE] = self.read_checked(module, "input_scale", found["input_scale"]).float()
        return scheme, tensors
