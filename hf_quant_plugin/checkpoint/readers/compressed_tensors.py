"""The reader of compressed-tensors checkpoints, from any release of their writers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.protocol import StoredLayer
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.formats.packing import pack_fields, packed_width, unpack_fields
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, QuantizedWeight, encode, is_packed_int, tensor_specs

KV_LEAVES = frozenset(f"{which}_{kind}" for which in "kv" for kind in ("scale", "zero_point"))
_LEAVES = frozenset(
    {f"{base}_{kind}" for base in ("weight", "input", "output") for kind in ("scale", "zero_point", "global_scale")}
    | {"weight_packed", "weight_shape", "weight_g_idx", CHANNEL_SCALE}
    | {"weight_offset", "weight_block_scale", "weight_block_offset"}
)


class CompressedTensors:
    """The reader of compressed-tensors, which is also the layout that this package holds in memory.

    `is_own` tells the names of the model's own tensors, in case any is named like a scale.
    """

    def __init__(
        self, config: CompressedConfig, tensors: Mapping[str, Stored], is_own: Callable[[str], bool] = lambda _: False
    ) -> None:
        self.config = config
        self.dense: dict[str, Stored] = {}
        self.quantized: dict[str, dict[str, Stored]] = {}
        self.kv: dict[str, dict[str, Stored]] = {}
        for key, stored in tensors.items():
            module, _, leaf = key.rpartition(".")
            parent, _, child = module.rpartition(".")
            if config.kv_cache_scheme and child in ("k_proj", "v_proj") and leaf.startswith("output_"):
                # The first releases kept the cache's scales as the output scales of these projections.
                self.kv.setdefault(parent, {})[leaf.replace("output", child[0])] = stored
            elif leaf in KV_LEAVES and not is_own(key):
                self.kv.setdefault(module, {})[leaf] = stored
            elif (leaf in _LEAVES and not is_own(key)) or (leaf == "weight" and stored.dtype not in FLOATS):
                self.quantized.setdefault(module, {})[leaf] = stored
            else:
                self.dense[key] = stored
        for module, found in self.quantized.items():
            if f"{module}.weight" in self.dense:
                found["weight"] = self.dense.pop(f"{module}.weight")
        zeros = [found["weight_zero_point"] for found in self.quantized.values() if "weight_zero_point" in found]
        #: Whether zero points may be missing, since the writers of 2024 left out those that were all zero.
        self._omits_zeros = config.legacy and not any(zero_point.dtype == torch.int32 for zero_point in zeros)
        #: The packings of 3, 5, 6 and 7 bits that `layer` has met: "new" (fields straddle words), "old" (they do not),
        #: and "either" for a tensor whose width fits both.
        self._packings: set[str] = set()

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`, from its `weight_shape` or else from the shape of its codes."""
        found = self.quantized[module]
        if "weight_shape" in found and found["weight_shape"].shape == (2,):
            rows, columns = found["weight_shape"].read().long().tolist()
        else:
            codes = found.get("weight_packed") or found.get("weight")
            if codes is None or len(codes.shape) != 2 or codes.dtype == torch.int32:
                lacking = "weight_packed" if codes is None else "weight_shape"
                raise checks.fault(f"{module}.{lacking}", "is missing or misshapen")
            rows, columns = codes.shape
            if "weight_packed" in found:
                # A group of FP4 has at most 16 bytes, and one of FP6 has 24.
                groups = found["weight_scale"].shape[1:] if "weight_scale" in found else ()
                columns = columns * 8 // (6 if groups and columns > 16 * groups[0] else 4)
        if min(rows, columns) < 1:
            raise checks.fault(f"{module}.weight_shape", f"says [{rows}, {columns}]")
        return rows, columns

    def missing(self, scheme: Scheme) -> Sequence[str]:
        """The leaves that an error should list when a layer of this scheme has no quantized tensors."""
        return sorted(tensor_specs(scheme, 32, 32, torch.float32).keys() - {"weight"})

    def layer(self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> StoredLayer:
        """A `[rows, columns]` layer that is ready to be read, once its tensors are checked against its scheme."""
        found = dict(found)
        needed = tensor_specs(scheme, rows, columns, torch.float32)
        if self.config.legacy or not self.config.compressed:
            self._drop_placeholders(found, needed)
            if self._omits_zeros and "weight_scale" in found and "weight_zero_point" in needed:
                found.setdefault(
                    "weight_zero_point", Stored.of(torch.zeros(needed["weight_scale"][0], dtype=torch.int8))
                )
            if self._omits_zeros and "input_zero_point" in needed:
                found.setdefault("input_zero_point", Stored.of(torch.zeros(1, dtype=torch.int8)))
        if not self.config.compressed and "weight" in found and found["weight"].dtype in FLOATS:
            found = _compress(module, scheme, found, rows, columns)
        checks.check_layer_headers(module, scheme, found, rows, columns)
        for leaf, count, words in _packed_fields(scheme, found, rows, columns):
            self._packings.add(_packing_of(count, words, scheme.weights.num_bits))
            if {"new", "old"} <= self._packings:
                raise checks.fault(f"{module}.{leaf}", "is packed in another way than the other layers")
        placeholders = {leaf: stored.placeholder() for leaf, stored in found.items()}
        return StoredLayer(scheme, placeholders, partial(self._read, module, scheme, found, rows, columns))

    @staticmethod
    def _drop_placeholders(found: dict[str, Stored], needed: Collection[str]) -> None:
        """Drop the blank zero points and group indices that some writers store although the scheme has none."""
        for leaf in found.keys() - needed:
            blank = {"weight_zero_point": 0, "input_zero_point": 0, "weight_g_idx": -1}.get(leaf)
            if blank is not None and (found[leaf].read().float() == blank).all():
                del found[leaf]

    def _read(
        self, module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read and check a layer's values, and give its tensors the present shapes and dtypes."""
        tensors = {leaf: stored.read() for leaf, stored in found.items()}
        checks.check_layer_values(module, scheme, tensors, rows, columns)
        for leaf, (shape, dtype) in tensor_specs(scheme, rows, columns, torch.float32).items():
            if tensors[leaf].dim() == 0:
                tensors[leaf] = tensors[leaf].reshape(shape)
            if leaf.endswith(("global_scale", "g_idx", "shape")):
                tensors[leaf] = tensors[leaf].to(dtype)
        if {"old", "either"} <= self._packings:
            # Narrow tensors do not show their packing, and would be read as the present one.
            bits = scheme.weights.num_bits
            for leaf, count, _ in _packed_fields(scheme, found, rows, columns):
                words = tensors[leaf] if leaf == "weight_packed" else tensors[leaf].T
                words = pack_fields(unpack_fields(words, bits, count, straddle=False), bits)
                tensors[leaf] = words if leaf == "weight_packed" else words.T.contiguous()
        return scheme, tensors


def read_kv_scales(module: str, args: QuantArgs, found: Mapping[str, Stored], heads: int) -> dict[str, Tensor]:
    """Read and check the cache's scales and zero points of one attention module with `heads` key-value heads."""
    per_head = args.strategy == "attn_head"
    shape = (heads, 1, 1) if per_head else (1,)
    forms = {"scale": checks.ANY_FLOAT} if args.symmetric else {"scale": checks.ANY_FLOAT, "zero_point": torch.int8}
    wanted = {f"{which}_{kind}": dtype for which in "kv" for kind, dtype in forms.items() if not args.dynamic}
    blank = [leaf for leaf in found.keys() - wanted if "zero" in leaf and not found[leaf].read().float().any()]
    kept = {leaf: stored for leaf, stored in found.items() if leaf not in blank}
    allowed = {leaf: checks.with_scalars([(shape, dtype)]) for leaf, dtype in wanted.items()}
    why = f"a kv_cache_scheme of {args}"
    if per_head:
        why += f" for {heads} heads"
    checks.check_headers(module, kept, allowed, why)
    tensors = {leaf: stored.read_once().reshape(shape) for leaf, stored in kept.items()}
    for which in "kv":
        checks.check_activation_values(module, args, tensors, which)
    return tensors


def _packing_of(count: int, words: int, bits: int) -> str:
    """The packing that puts `count` fields into this many words: "new", "old", or "either" if both do."""
    new_width = packed_width(count, bits, straddle=True)
    if new_width == packed_width(count, bits, straddle=False):
        return "either"
    return "new" if words == new_width else "old"


def _packed_fields(scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> list[tuple[str, int, int]]:
    """The leaf, the number of fields and the number of words of each tensor that can be packed in two ways."""
    if not is_packed_int(scheme) or 32 % scheme.weights.num_bits == 0:
        return []
    fields = [("weight_packed", columns, found["weight_packed"].shape[1])]
    zero_point = found.get("weight_zero_point")
    if zero_point is not None and zero_point.dtype == torch.int32:
        fields.append(("weight_zero_point", rows, zero_point.shape[0]))
    return fields


def _compress(module: str, scheme: Scheme, found: dict[str, Stored], rows: int, columns: int) -> dict[str, Stored]:
    """Round a weight that was saved as floats beside its scales (status `frozen`)."""
    args = scheme.weights
    if args.grid.group_size:  # such a grid's scales are not stored as plain floats
        raise CheckpointError(
            f"{module}.weight is not packed yet (quantization_status). Compress it with its writer, or pass "
            "quantization_config=CompressedTensorsConfig() to use the stock loader."
        )
    unpacked = scheme.model_copy(update={"format": "naive-quantized"})
    forms = checks.layer_forms(unpacked, rows, columns)
    forms["weight"] = [((rows, columns), checks.ANY_FLOAT)]
    checks.check_headers(module, found, forms, f"a [{rows}, {columns}] layer of {scheme}")
    tensors = {leaf: stored.read_once() for leaf, stored in found.items()}
    checks.check_layer_values(module, scheme, tensors, rows, columns)
    scale = torch.atleast_2d(tensors["weight_scale"].float())
    checks.check_finite(f"{module}.weight_scale", scale, positive=True)
    zero_point = tensors.get("weight_zero_point")
    if zero_point is not None:
        zero_point = torch.atleast_2d(zero_point.float())
    weight = QuantizedWeight(args, tensors["weight"].float(), scale, zero_point, g_idx=tensors.get("weight_g_idx"))
    spread_zero_point = None if zero_point is None else weight.spread(zero_point)
    weight.codes = args.grid.to_codes(weight.codes, weight.spread(scale), spread_zero_point)
    inputs = {leaf: stored for leaf, stored in found.items() if not leaf.startswith("weight")}
    encoded = encode(scheme, weight, found["weight_scale"].dtype)
    return {**inputs, **{leaf: Stored.of(tensor) for leaf, tensor in encoded.items()}}
