"""The MXFP4 experts of gpt-oss.

`gate_up_proj_blocks` is uint8 `[E, N, K / 32, 16]`, `gate_up_proj_scales` uint8 `[E, N, K / 32]` and
`gate_up_proj_bias` `[E, N]`, and likewise for `down_proj`. Even rows are the gate's, and odd rows the up projection's.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.readers.protocol import Declaration, Opener
from hf_quant_plugin.checkpoint.readers.translating import Forms, Found, Translating
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import Scheme


def recognises(declared: Declaration) -> bool:
    return declared.method == "mxfp4"


def parse(declared: Declaration) -> Opener:
    if declared.model_type != "gpt_oss":
        raise StockFeatureError(f"quant_method 'mxfp4' is supported for gpt_oss, not for {declared.model_type}.")
    return partial(Mxfp4, "MXFP4")


class Mxfp4(Translating):
    marks = ("blocks", "scales")

    def sort(self, is_own: Callable[[str], bool]) -> None:
        super().sort(is_own)
        self.split_stacks(transposed=False, interleaved=True)

    def scheme_of(self, module: str, found: Found) -> Scheme:
        return PRESETS["MXFP4A16"]

    def shape(self, module: str) -> tuple[int, int]:
        rows, groups, _ = self.header(module, "blocks", 3)
        return rows, 32 * groups

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        groups = -(-columns // 32)
        return {"blocks": [((rows, groups, 16), torch.uint8)], "scales": [((rows, groups), torch.uint8)]}

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        codes = found["blocks"].read().flatten(1)[:, : columns // 2].contiguous()
        return scheme, {"weight_packed": codes, "weight_scale": self.checked(module, "scales", found["scales"])}
