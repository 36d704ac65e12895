"""AWQ, as AutoAWQ, GPTQModel and auto-round write it. Codes and zero points have 4 bits, and are stored as they are.

In version `gemm`, `qweight` is int32 `[K, N / 8]`, `qzeros` int32 `[G, N / 8]` and `scales` `[G, N]`, and a word holds
eight outputs in the order 0 2 4 6 1 3 5 7. In `gemv` they are `[N, K / 8]`, `[N, P]` and `[N, 8 * P]`, in the natural
order and padded past G.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint import checks
from hf_quant_plugin.checkpoint.readers.integer_groups import Grouped, read_schemes, refuse_settings, with_overrides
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
_DIVISORS = "activation scales"


def recognises(declared: Declaration) -> bool:
    return declared.method == "awq" or (declared.method is None and "w_bit" in declared.raw)


def parse(declared: Declaration) -> Opener:
    settings = with_overrides(declared.raw, "dynamic")
    for entry in settings:
        refuse_settings("AWQ", entry, version=_VERSIONS, format=_VERSIONS, checkpoint_format=_VERSIONS)
        refuse_settings("AWQ", entry, pack_dtype=("int32",), pack_method=("reorder",), rotation=(), adapter=())
        if "llm-awq" in str(entry.get("backend")).lower().replace("_", "-"):
            refuse_settings("AWQ", entry, backend=())
        entry.update(sym=entry.get("zero_point") is False, desc_act=False)
    versions = {str(settings[0].get(key)).lower() for key in ("version", "format", "checkpoint_format")}
    return partial(AwqGemv if "gemv" in versions else AwqGemm, "AWQ", read_schemes(settings), (4,))


class _Awq(Grouped):
    def sort(self, is_own: Callable[[str], bool]) -> None:
        super().sort(is_own)
        for key in [key for key in self.dense if key.endswith(_ACTIVATION_SCALES) and not is_own(key)]:
            layers = [f"{key.rsplit('.', 2)[0]}.{leaf}" for leaf in _NEXT_LAYERS]
            if (module := next(filter(self.quantized.__contains__, layers), None)) is None:
                raise checks.fault(key, "is unexpected: no quantized layer follows that activation")
            self.quantized[module][_DIVISORS] = self.dense.pop(key)
            self.aliases[module, _DIVISORS] = key

    def scheme_of(self, module: str, found: Found) -> Scheme:
        scheme = super().scheme_of(module, found)
        return Scheme(weights=scheme.weights, format=SCALED_PACKED_INT) if _DIVISORS in found else scheme

    def _divisor_forms(self, found: Found, columns: int) -> Forms:
        return {_DIVISORS: [((columns,), checks.ANY_FLOAT)]} if _DIVISORS in found else {}

    def _input_scales(self, module: str, found: Found) -> dict[str, Tensor]:
        if _DIVISORS not in found:
            return {}
        return {CHANNEL_SCALE: 1 / self.checked(module, _DIVISORS, found[_DIVISORS], positive=True).float()}


class AwqGemm(_Awq):
    def shape_with(self, bits: int, qweight: tuple[int, ...]) -> tuple[int, int]:
        return qweight[1] * 32 // bits, qweight[0]

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        width, groups = packed_width(rows, scheme.weights.num_bits), tile_counts(scheme.weights, rows, columns)[1]
        return {
            "qweight": [((columns, width), torch.int32)],
            "qzeros": [((groups, width), torch.int32)],
            "scales": [((groups, rows), checks.ANY_FLOAT)],
            **self._divisor_forms(found, columns),
        }

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        words, zero_words = (
            transpose_nibbles(found[leaf].read_once(), _PLACES)[:rows] for leaf in ("qweight", "qzeros")
        )
        zeros = unpack_fields(zero_words, 4, found["qzeros"].shape[0], straddle=True).T
        scales = self.checked(module, "scales", found["scales"])
        scheme, tensors = self.assembled(module, scheme, words, zeros, scales, columns)
        return scheme, tensors | self._input_scales(module, found)


class AwqGemv(_Awq):
    def shape_with(self, bits: int, qweight: tuple[int, ...]) -> tuple[int, int]:
        return qweight[0], qweight[1] * 32 // bits

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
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
        groups, scales = tile_counts(scheme.weights, rows, columns)[1], self.checked(module, "scales", found["scales"])
        if scales[:, groups:].any() or not scales[:, groups - 1].any():
            raise checks.fault(f"{module}.scales", f"does not hold the {groups} groups that group_size implies")
        words, zeros = found["qweight"].read(), unpack_fields(found["qzeros"].read_once(), 4, groups)
        scheme, tensors = self.assembled(module, scheme, words, zeros.T, scales[:, :groups].T, columns)
        return scheme, tensors | self._input_scales(module, found)
