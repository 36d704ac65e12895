"""Quantizing a dense model inside `from_pretrained(..., quantization_config=HfQuantConfig(recipe=...))`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_plugin.checkpoint.readers.registry import find_declared, has_neural_compressor_weights
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.loading.config import HfQuantConfig
from hf_quant_plugin.loading.quantizer import PackedQuantizer
from hf_quant_plugin.loading.takeover import check_loadable
from hf_quant_plugin.make.oneshot.in_memory import planned, quantize_model
from hf_quant_plugin.make.options import Options

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightTransform
    from transformers.modeling_utils import LoadStateDictConfig

_ALREADY_QUANTIZED = (
    "This checkpoint is quantized already, so a recipe cannot run on it. Leave out the recipe and the calibration "
    "options to load it, or start from the dense model."
)


class RecipeQuantizer(PackedQuantizer):
    """The quantizer that checks a recipe before the dense weights load, and runs it once they have loaded."""

    def __init__(self, quantization_config: HfQuantConfig, model_config: PreTrainedConfig) -> None:
        if find_declared(model_config) is not None:
            raise RecipeError(_ALREADY_QUANTIZED)
        check_loadable(model_config)
        super().__init__(quantization_config)
        self._options = Options(**quantization_config.run_options())

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype to load the dense model in, which is the config's `dtype` if that is set."""
        return self._options.dtype or dtype

    def preprocess_model(self, model: PreTrainedModel, dtype: torch.dtype | None = None, **kwargs: Any) -> None:
        """Note the checkpoint's files. The inherited method would also mark the model, which is dense, as quantized."""
        self._process_model_before_weight_loading(model, **kwargs)

    def update_weight_conversions(
        self, weight_conversions: "list[WeightTransform]", model: PreTrainedModel
    ) -> "list[WeightTransform]":
        """Check the recipe against the meta model, and return the conversions unchanged."""
        if has_neural_compressor_weights(self._files):
            raise RecipeError(_ALREADY_QUANTIZED)
        with planned(model, self.quantization_config.recipe, self._options):
            return weight_conversions

    def load_tensors(
        self,
        model: PreTrainedModel,
        state_dict: dict[str, torch.Tensor] | None,
        files: list[str] | None,
        load_config: "LoadStateDictConfig",
        stock_load: Callable[..., Any],
    ) -> Any:
        """Load the dense weights with transformers' own loader."""
        return stock_load(state_dict, files)

    def postprocess_model(self, model: PreTrainedModel, **_: Any) -> None:
        """Run the recipe on the loaded model, which then gets a PackedQuantizer in place of this one."""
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
