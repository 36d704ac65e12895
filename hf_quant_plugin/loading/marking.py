"""Making a model with packed layers a quantized model in the eyes of transformers."""

from typing import Any

from transformers import PreTrainedModel

from hf_quant_plugin.loading.config import METHOD
from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.modeling.self_rescaling import stop_rescaling
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.packed import PackedModule


def mark_quantized(model: Any, quantizer: Any) -> None:
    """Give the model its config, its quantizer and its kernels."""
    options = quantizer.quantization_config
    stop_rescaling(model)
    detach_configs(model)
    settle_ties(model)
    model.config.quantization_config, model.hf_quantizer = options, quantizer
    model.is_quantized, model.quantization_method = True, METHOD
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True
        elif isinstance(module, PackedModule):
            module.backend, module.quantize_activations = options.backend, options.quantize_activations
            module.warm_up()
        elif "round_kv_cache" in module.__dict__:
            module.round_kv_cache = options.quantize_activations
    accelerate_dense(model, options.backend, options.fuse_blocks)
