"""The reader of the MXFP4 experts of gpt-oss.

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
    """Whether a quantization config names the method `mxfp4`."""
    return declared.method == "mxfp4"


def parse(declared: Declaration) -> Opener:
    """The function that opens an MXFP4 checkpoint. Architectures other than gpt-oss are refused."""
    if declared.model_type != "gpt_oss":
        raise StockFeatureError(f"quant_method 'mxfp4' is supported for gpt_oss, not for {declared.model_type}.")
    return partial(Mxfp4, "MXFP4")


class Mxfp4(Translating):
    """The reader of gpt-oss's stacks of experts, whose codes are in `blocks` and whose exponents are in `scales`."""

    marks = ("blocks", "scales")

    def sort_tensors(self, is_own: Callable[[str], bool]) -> None:
        """Sort the tensors, and split each stack into its experts' projections."""
        super().sort_tensors(is_own)
        self.split_stacks(transposed=False, interleaved=True)

    def scheme_of(self, module: str, found: Found) -> Scheme:
        """The scheme of every layer in this format: MXFP4 weights with unrounded inputs."""
        return PRESETS["MXFP4A16"]

    def shape(self, module: str) -> tuple[int, int]:
        """A layer's `[N, K]`, from its `blocks`, which hold 32 inputs each."""
        rows, groups, _ = self.stored_shape(module, "blocks", 3)
        return rows, 32 * groups

    def forms(self, scheme: Scheme, found: Found, rows: int, columns: int) -> Forms:
        """The shapes and dtypes of the `blocks` and the `scales` of one expert's projection."""
        groups = -(-columns // 32)
        return {"blocks": [((rows, groups, 16), torch.uint8)], "scales": [((rows, groups), torch.uint8)]}

    def translate(
        self, module: str, scheme: Scheme, found: Found, rows: int, columns: int
    ) -> tuple[Scheme, dict[str, Tensor]]:
        """Read a layer into this package's layout, by joining its blocks into rows."""
        codes = found["blocks"].read().flatten(1)[:, : columns // 2].contiguous()
        return scheme, {"weight_packed": codes, "weight_scale": self.read_checked(module, "scales", found["scales"])}
