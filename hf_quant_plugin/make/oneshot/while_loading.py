"""`from_pretrained(..., quantization_config=HfQuantConfig(recipe=...))`."""

from collections.abc import Callable
from typing import Any

from hf_quant_plugin.checkpoint.readers.registry import find_declared, has_neural_compressor_weights
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer
from hf_quant_plugin.loading.takeover import check_loadable
from hf_quant_plugin.make.oneshot.in_memory import planned, quantize_model
from hf_quant_plugin.make.options import Options

_ALREADY_QUANTIZED = (
    "This checkpoint is quantized already, so a recipe cannot run on it. Leave out the recipe and the calibration "
    "options to load it, or start from the dense model."
)


class RecipeQuantizer(PackedQuantizer):
    """Checks the recipe before the dense weights load, and runs it afterwards."""

    def __init__(self, quantization_config: HfQuantConfig, model_config: Any) -> None:
        if find_declared(model_config) is not None:
            raise RecipeError(_ALREADY_QUANTIZED)
        check_loadable(model_config)
        super().__init__(quantization_config)
        self._options = Options(**quantization_config.run_options())

    def update_dtype(self, dtype: Any) -> Any:
        return self._options.dtype or dtype

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if has_neural_compressor_weights(self._files):
            raise RecipeError(_ALREADY_QUANTIZED)
        with planned(model, self.quantization_config.recipe, self._options):
            return weight_conversions

    def load_tensors(self, model: Any, state_dict: Any, files: Any, config: Any, proceed: Callable[..., Any]) -> Any:
        return proceed(state_dict, files)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        del model.hf_quantizer
        quantize_model(
            model,
            config.recipe,
            self._options,
            backend=config.backend,
            quantize_activations=config.quantize_activations,
            fuse_blocks=config.fuse_blocks,
        )
