"""The reader of GPTQ, as AutoGPTQ, GPTQModel, optimum and auto-round write it.

`qweight` is int32 `[K * b / 32, N]` with a bit stream down each column, and `qzeros` int32 `[G, N * b / 32]` with one
along each row. `scales` is `[G, N]`, and `g_idx` `[K]` gives the group of each input.

GPTQModel stores an embedding as a layer whose inputs are the tokens, so that its groups run along the vocabulary.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.integer_groups import (
    IntegerGroupReader,
    read_schemes,
    refuse_settings,
    with_overrides,
)
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener, StoredLayer
from hf_quant_plugin.checkpoint.readers.translating import Forms, Found
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.packing import pack_fields, packed_width, unpack_fields
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.formats.storage import decode, tensor_specs, tile_counts

#: How zero points are stored: as they are, or one too low. GPTQModel subtracts the ones from whole words, so that a
#: field may borrow from the next, and its older releases have another rule at 3 bits.
Zeros = Literal["exact", "low", "gptqmodel", "old gptqmodel"]

_FORMATS = ("gptq", "gptq_v2")
#: For each width that divides a word, the word in which every field is 1.
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
_GPTQMODEL = re.compile(r"gptqmodel:(\d{1,9})\.(\d{1,9})", re.IGNORECASE)


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is GPTQ's. Old configs name no method, but have `bits` and `desc_act` or `sym`."""
    unnamed = declared.method is None and "bits" in declared.raw and bool({"desc_act", "sym"} & declared.raw.keys())
    return declared.method == "gptq" or unnamed


def weight_names(raw: Mapping[str, Any]) -> list[str]:
    """The file names under which AutoGPTQ may have stored the weights that go with this config."""
    stems = filter(None, [raw.get("model_file_base_name"), f"gptq_model-{raw.get('bits')}bit-{raw.get('group_size')}g"])
    return [f"{stem}{suffix}" for stem in stems for suffix in (".safetensors", ".safetensors.index.json", ".bin")]


def parse(declared: Declaration) -> Opener:
    """The function that opens a GPTQ checkpoint. Settings that cannot be read are refused."""
    settings = with_overrides(declared.raw, "dynamic")
    for entry in settings:
        refuse_settings("GPTQ", entry, checkpoint_format=_FORMATS, format=_FORMATS, pack_dtype=("int32",))
        refuse_settings("GPTQ", entry, is_marlin_format=(), rotation=(), adapter=(), activation=())
    stored_as = settings[0].get("checkpoint_format") or settings[0].get("format")
    meta = settings[0].get("meta")
    zeros: Zeros = "low"
    if str(stored_as).lower() == "gptq_v2":
        zeros = "exact"
    elif isinstance(meta, Mapping) and (release := _GPTQMODEL.search(str(meta.get("quantizer")))):
        zeros = "gptqmodel" if (int(release[1]), int(release[2])) >= (7, 3) else "old gptqmodel"
    # GPTQModel stores 5, 6 and 7 bits as bit planes, in tensors of the same shapes.
    return partial(GptqReader, zeros, "GPTQ", read_schemes(settings), (2, 3, 4, 8))


class GptqReader(IntegerGroupReader):
    """The reader of GPTQ's layout. `zeros` says how the writer stored the zero points."""

    def __init__(
        self,
        zeros: Zeros,
        method: str,
        schemes: tuple[Scheme, ...],
        bits: tuple[int, ...],
        tensors: Mapping[str, Stored],
        is_own: Callable[[str], bool],
    ) -> None:
        self._zeros = zeros
        super().__init__(method, schemes, bits, tensors, is_own)

    def shape_from_qweight(self, bits: int, qweight: tuple[int, ...]) -> tuple[int, int]:
        """A layer's `[N, K]`, from a `qweight` of `[K * bits / 32, N]`."""
        return qweight[1], qweight[0] * 32 // bits

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes of a layer's tensors in GPTQ's layout."""
        bits = scheme.weights.num_bits
        groups = tile_counts(scheme.weights, rows, columns)[1]
        forms: Forms = {
            "qweight": [((packed_width(columns, bits), rows), torch.int32)],
            "qzeros": [((groups, packed_width(rows, bits)), torch.int32)],
            "scales": [((groups, rows), checks.ANY_FLOAT)],
        }
        if "g_idx" in found or scheme.weights.actorder == "group":
            forms["g_idx"] = [((columns,), torch.int32), ((columns,), torch.int64)]
        return forms

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout. Its `g_idx` is kept only if it reorders the inputs."""
        args = scheme.weights
        scales = self.read_checked(module, "scales", found["scales"])
        size = args.group_size or columns
        in_order = torch.arange(columns, dtype=torch.int32) // size
        g_idx = found["g_idx"].read_once() if "g_idx" in found else in_order
        checks.check_range(f"{module}.g_idx", g_idx, 0, len(scales) - 1, "the groups")
        if (largest := int(g_idx.bincount().max())) > size:
            raise checks.fault(f"{module}.g_idx", f"puts {largest} inputs in one group, but group_size is {size}")
        # `desc_act` does not decide: with static groups, the inputs keep their order.
        order = None if torch.equal(g_idx.int(), in_order) else "group"
        if order != args.actorder:
            scheme = scheme.model_copy(update={"weights": args.replace(actorder=order)})
        zeros = self._zero_points(f"{module}.qzeros", found["qzeros"].read_once(), args.num_bits, rows)
        words = found["qweight"].read_once().T.contiguous()
        scheme, tensors = self.assemble(module, scheme, words, zeros, scales, columns)
        if order is not None:
            tensors["weight_g_idx"] = g_idx.int()
        return scheme, tensors

    def table(self, module: str, scheme: Scheme, found: Found, tokens: int, width: int) -> StoredLayer | None:
        """An embedding as a packed `[tokens, width]` layer, whose scales each cover one column of a run of tokens.

        The result is None if `g_idx` shuffles the tokens, for which there is no packed form.
        """
        stored = self.layer(module, scheme, found, width, tokens)
        size = scheme.weights.group_size or tokens
        if "g_idx" in found and not torch.equal(found["g_idx"].read_once().long(), torch.arange(tokens) // size):
            return None
        transposed = _table_scheme(scheme, size)
        specs = tensor_specs(transposed, tokens, width, torch.float16)
        placeholders = {leaf: torch.empty(shape, dtype=dtype, device="meta") for leaf, (shape, dtype) in specs.items()}
        return StoredLayer(transposed, placeholders, partial(_read_table, stored, size, tokens, width))

    def expanded_table(self, module: str, scheme: Scheme, found: Found, tokens: int, width: int) -> Stored:
        """An embedding that is dequantized to float32 `[tokens, width]` when it is read."""
        stored = self.layer(module, scheme, found, width, tokens)

        def read() -> Tensor:
            return decode(*stored.read(), tokens).dequantize().T.contiguous()

        return Stored.computed((tokens, width), torch.float32, read)

    def _zero_points(self, name: str, words: Tensor, bits: int, rows: int) -> Tensor:
        """The true zero points, uint8 `[G, N]`, from the words of `qzeros`."""
        if self._zeros.endswith("gptqmodel") and bits in _ONES:
            return unpack_fields(words + _ONES[bits], bits, rows, straddle=True)
        stored = unpack_fields(words, bits, rows, straddle=True)
        top = 2**bits - 1
        if self._zeros == "old gptqmodel" and not stored.any():
            return stored + 4
        if self._zeros == "old gptqmodel" and (stored != 3).any():
            raise UnsupportedError(
                f"{name} holds asymmetric 3-bit zero points, which GPTQModel before 7.3 stored in more than one way. "
                "Load the checkpoint with the release that wrote it, and save it with format='gptq_v2'."
            )
        if self._zeros == "low" and bits in _ONES and _shows_overwritten_zeros(stored == top, 32 // bits):
            message = f"AutoGPTQ has overwritten some zero points, as in {name}. Those weights are wrong in any loader."
            warnings.warn(message, FallbackWarning, stacklevel=2)
        return stored if self._zeros == "exact" else (stored + 1) & top


def _table_scheme(scheme: Scheme, size: int) -> Scheme:
    """The scheme of a transposed layer: blocks of `size` rows and one column take the place of its groups."""
    weights = scheme.weights.replace(strategy="block", block_structure=(size, 1), group_size=None, actorder=None)
    return Scheme(weights=weights)


def _read_table(stored: StoredLayer, size: int, tokens: int, width: int) -> tuple[Scheme, dict[str, Tensor]]:
    """The transpose of a layer with `width` outputs and `tokens` inputs, with the same codes."""
    scheme, tensors = stored.read()
    bits = scheme.weights.num_bits
    codes = unpack_fields(tensors["weight_packed"], bits, tokens, straddle=True)
    table = {
        "weight_packed": pack_fields(codes.T, bits),
        "weight_scale": tensors["weight_scale"].T.contiguous(),
        "weight_shape": torch.tensor([tokens, width]),
    }
    if "weight_zero_point" in tensors:
        zeros = unpack_fields(tensors["weight_zero_point"].T, bits, width, straddle=True)
        table["weight_zero_point"] = (zeros.int() - 2 ** (bits - 1)).to(torch.int8)
    return _table_scheme(scheme, size), table


def _shows_overwritten_zeros(all_ones: Tensor, per_word: int) -> bool:
    """Whether `qzeros` shows AutoGPTQ's fault: within a word, only fields of all ones follow such a field.

    AutoGPTQ overwrites the higher fields in this way when it subtracts one from a zero point of 0.
    """
    if all_ones.shape[1] % per_word:
        return False
    fields = all_ones.reshape(-1, per_word)
    return bool(fields[:, :-1].any() and not (fields[:, :-1] & ~fields[:, 1:]).any())
