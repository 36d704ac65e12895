"""The last step of both loading and quantizing a model: settling its ties, and choosing its kernels."""

from transformers import PreTrainedModel

from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.modeling.self_rescaling import stop_rescaling
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.dense import accelerate_dense
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import set_kv_rounding


def prepare_to_run(model: PreTrainedModel, options: HfQuantConfig) -> None:
    """Make a model whose layers have just been packed ready to run, on the kernels that `options` asks for."""
    stop_rescaling(model)
    settle_ties(model)
    # Settling the ties may have copied the config, whose options must stay those of the quantizer.
    model.config.quantization_config = options
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.backend = options.backend
            module.quantize_activations = options.quantize_activations
            module.warm_up()
        else:
            set_kv_rounding(module, options.quantize_activations)
    accelerate_dense(model, options.backend, options.fuse_blocks)
