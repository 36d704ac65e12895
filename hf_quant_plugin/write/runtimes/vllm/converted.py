"""Saying why vLLM would not read the same numbers from another maker's checkpoint, once it is compressed-tensors."""

import warnings
from typing import Any

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.errors import FallbackWarning
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.modeling.fused import fused_sets, model_type_of
from hf_quant_plugin.nn.linear import PackedLinear
from hf_quant_plugin.write.runtimes.vllm.verdict import VLLM_VERSION, check_serving


def warn_if_unserved(model: Any, config: CompressedConfig, provenance: Provenance) -> None:
    """A model that this package quantized has a card to say so."""
    declared = provenance.source.declared if provenance.source else None
    if declared is None or not declared.is_foreign or provenance.recipe is not None:
        return
    if problems := check_serving(model, config).problems + _unshared_global_scales(model):
        warnings.warn(
            f"The codes and scales were saved as they are, and this plugin reads them, but vLLM {VLLM_VERSION} would "
            f"refuse or misread the result. {' '.join(problems)} Serve the original checkpoint, or make another from "
            "it with `hf-quant quantize`.",
            FallbackWarning,
            stacklevel=2,
        )


def _unshared_global_scales(model: Any) -> list[str]:
    layers = {
        name: module.stored_tensors() for name, module in model.named_modules() if isinstance(module, PackedLinear)
    }
    scales = {name: t["weight_global_scale"].item() for name, t in layers.items() if "weight_global_scale" in t}
    for first, *others in fused_sets(scales, model_type_of(model)):
        if any(scales[name] != scales[first] for name in others):
            return [f"It keeps one NVFP4 global scale for {first} and the layers fused with it, whose scales differ."]
    return []
