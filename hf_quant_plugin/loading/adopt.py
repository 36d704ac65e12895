"""Taking in a dense model whose layers have just been packed."""

from collections.abc import Sequence
from typing import Any

from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.marking import mark_quantized
from hf_quant_plugin.loading.quantizer import PackedQuantizer
from hf_quant_plugin.nn.experts import fuse_experts, split_experts


def adopt(
    model: Any,
    groups: Sequence[tuple[Sequence[str], Scheme]],
    kv_cache_scheme: QuantArgs | None = None,
    ignore: Sequence[str] = (),
    **options: Any,
) -> None:
    """`build_config` explains `groups` and `ignore`, and `options` are those of HfQuantConfig."""
    fuse_experts(model)
    # The stock loader expects these one by one in any compressed-tensors checkpoint, packed or not.
    split_experts(model, {name for name, m in model.named_modules() if type(m).__name__ == "Llama4TextExperts"})
    config = HfQuantConfig(**options)
    config.checkpoint = build_config(model, groups, kv_cache_scheme, ignore)
    mark_quantized(model, PackedQuantizer(config))
