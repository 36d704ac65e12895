"""The readers of AWQ, as AutoAWQ, GPTQModel and auto-round write it, with 4-bit codes and exact zero points.

In version `gemm`, `qweight` is int32 `[K, N / 8]`, `qzeros` int32 `[G, N / 8]` and `scales` `[G, N]`, and a word holds
eight outputs in the order 0 2 4 6 1 3 5 7. In `gemv` they are `[N, K / 8]`, `[N, P]` and `[N, 8 * P]`, in the natural
order and padded past G.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.integer_groups import (
    IntegerGroupReader,
    read_schemes,
    refuse_settings,
    with_overrides,
)
from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener
from hf_quant_plugin.checkpoint.readers.translating import Forms, Found
from hf_quant_plugin.formats.packing import packed_width, transpose_nibbles, unpack_fields
from hf_quant_plugin.formats.scheme import SCALED_PACKED_INT, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, tile_counts

_VERSIONS = ("gemm", "gemv")
#: For each of eight outputs, its place in a word.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
#: Where an MLP has no gate to fold AWQ's scales into, they divide its activation's output, the next layer's input.
_ACTIVATION_SCALES = ("act.scales", "gelu_impl.scales")
_NEXT_LAYERS = ("dense_4h_to_h", "down_proj", "c_proj", "fc_out")
#: The leaf under which those scales are kept with the layer whose input they divide.
_DIVISORS = "activation scales"


def recognises(declared: Declaration) -> bool:
    """Whether a quantization config is AWQ's. Old configs name no method, but have `w_bit`."""
    return declared.method == "awq" or (declared.method is None and "w_bit" in declared.raw)


def parse(declared: Declaration) -> Opener:
    """The function that opens an AWQ checkpoint. Settings that cannot be read are refused."""
    settings = with_overrides(declared.raw, "dynamic")
    for entry in settings:
        refuse_settings("AWQ", entry, version=_VERSIONS, format=_VERSIONS, checkpoint_format=_VERSIONS)
        refuse_settings("AWQ", entry, pack_dtype=("int32",), pack_method=("reorder",), rotation=(), adapter=())
        if "llm-awq" in str(entry.get("backend")).lower().replace("_", "-"):
            refuse_settings("AWQ", entry, backend=())
        entry.update(sym=entry.get("zero_point") is False, desc_act=False)
    versions = {str(settings[0].get(key)).lower() for key in ("version", "format", "checkpoint_format")}
    return partial(AwqGemv if "gemv" in versions else AwqGemm, "AWQ", read_schemes(settings), (4,))


class _Awq(IntegerGroupReader):
    """What AWQ's two layouts share: the scales that some MLPs apply to their activation's output at run time."""

    def sort_tensors(self, is_own: Callable[[str], bool]) -> None:
        """Sort the tensors, and give each activation's scales to the layer that follows the activation."""
        super().sort_tensors(is_own)
        for key in [key for key in self.dense if key.endswith(_ACTIVATION_SCALES) and not is_own(key)]:
            layers = [f"{key.rsplit('.', 2)[0]}.{leaf}" for leaf in _NEXT_LAYERS]
            module = next((layer for layer in layers if layer in self.quantized), None)
            if module is None:
                raise checks.fault(key, "is unexpected: no quantized layer follows that activation")
            self.quantized[module][_DIVISORS] = self.dense.pop(key)
            self.aliases[module, _DIVISORS] = key

    def scheme_of(self, module: str, found: Found) -> Scheme:
        """The scheme that a layer's shapes fit, with input scales if the activation before it is scaled."""
        scheme = super().scheme_of(module, found)
        return Scheme(weights=scheme.weights, format=SCALED_PACKED_INT) if _DIVISORS in found else scheme

    def _divisor_forms(self, found: Found, columns: int) -> Forms:
        return {_DIVISORS: [((columns,), checks.ANY_FLOAT)]} if _DIVISORS in found else {}

    def _input_scales(self, module: str, found: Found) -> dict[str, Tensor]:
        """The factors on a layer's input that stand for its activation's divisors, if it has any."""
        if _DIVISORS not in found:
            return {}
        return {CHANNEL_SCALE: 1 / self.read_checked(module, _DIVISORS, found[_DIVISORS], positive=True).float()}


class AwqGemm(_Awq):
    """The reader of AWQ's version `gemm`, whose words each hold eight outputs of one input."""

    def shape_from_qweight(self, bits: int, qweight: tuple[int, ...]) -> tuple[int, int]:
        """A layer's `[N, K]`, from a `qweight` of `[K, N / 8]`."""
        return qweight[1] * 32 // bits, qweight[0]

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes of a layer's tensors in AWQ's `gemm` layout."""
        width = packed_width(rows, scheme.weights.num_bits)
        groups = tile_counts(scheme.weights, rows, columns)[1]
        return {
            "qweight": [((columns, width), torch.int32)],
            "qzeros": [((groups, width), torch.int32)],
            "scales": [((groups, rows), checks.ANY_FLOAT)],
            **self._divisor_forms(found, columns),
        }

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout, by transposing its 4-bit codes and zero points."""
        words = transpose_nibbles(found["qweight"].read_once(), _PLACES)[:rows]
        zero_words = transpose_nibbles(found["qzeros"].read_once(), _PLACES)[:rows]
        zeros = unpack_fields(zero_words, 4, found["qzeros"].shape[0], straddle=True).T
        scales = self.read_checked(module, "scales", found["scales"])
        scheme, tensors = self.assemble(module, scheme, words, zeros, scales, columns)
        return scheme, tensors | self._input_scales(module, found)


class AwqGemv(_Awq):
    """The reader of AWQ's version `gemv`, whose words each hold eight inputs of one output."""

    def shape_from_qweight(self, bits: int, qweight: tuple[int, ...]) -> tuple[int, int]:
        """A layer's `[N, K]`, from a `qweight` of `[N, K / 8]`."""
        return qweight[0], qweight[1] * 32 // bits

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes of a layer's tensors in AWQ's `gemv` layout, whose groups are padded."""
        args = scheme.weights
        multiple = {64: 2, 32: 4}.get(args.group_size or columns, 1)
        width = -(-tile_counts(args, rows, columns)[1] // (8 * multiple)) * multiple
        return {
            "qweight": [((rows, packed_width(columns, args.num_bits)), torch.int32)],
            "qzeros": [((rows, width), torch.int32)],
            "scales": [((rows, 8 * width), checks.ANY_FLOAT)],
            **self._divisor_forms(found, columns),
        }

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout, without the padding of its scales and zero points."""
        groups = tile_counts(scheme.weights, rows, columns)[1]
        scales = self.read_checked(module, "scales", found["scales"])
        if scales[:, groups:].any() or not scales[:, groups - 1].any():
            raise checks.fault(f"{module}.scales", f"does not hold the {groups} groups that group_size implies")
        words = found["qweight"].read()
        zeros = unpack_fields(found["qzeros"].read_once(), 4, groups)
        scheme, tensors = self.assemble(module, scheme, words, zeros.T, scales[:, :groups].T, columns)
        return scheme, tensors | self._input_scales(module, found)
