"""Turning a dense model whose layers have just been packed into a quantized model, as transformers knows one."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer
from hf_quant_plugin.loading.ready import prepare_to_run
from hf_quant_plugin.modeling.configs import detach_configs
from hf_quant_plugin.nn.experts import fuse_experts, split_experts


def adopt(
    model: PreTrainedModel,
    groups: Sequence[tuple[Sequence[str], Scheme]],
    kv_cache_scheme: QuantArgs | None = None,
    ignore: Sequence[str] = (),
    **options: Any,
) -> None:
    """Give a model whose layers were packed in memory the config, quantizer and kernels that loading would give it.

    `build_config` explains `groups` and `ignore`, and `options` are those of HfQuantConfig.
    """
    fuse_experts(model)
    # The stock loader expects Llama 4's experts one by one in any compressed-tensors checkpoint, packed or not.
    split_experts(model, {name for name, m in model.named_modules() if type(m).__name__ == "Llama4TextExperts"})
    config = HfQuantConfig(**options)
    config.checkpoint = build_config(model, groups, kv_cache_scheme, ignore)
    # Another model may share this model's config objects, and must not be marked as quantized.
    detach_configs(model)
    # In `from_pretrained`, transformers sets these attributes itself.
    vars(model).update(hf_quantizer=PackedQuantizer(config), is_quantized=True, quantization_method=METHOD)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True
    prepare_to_run(model, config)
