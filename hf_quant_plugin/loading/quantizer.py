"""The hooks that `from_pretrained` and `dequantize` call.

This module is imported along with transformers, so the modules that do the work are imported when they are needed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig

if TYPE_CHECKING:
    from hf_quant_plugin.checkpoint.readers.registry import Settings
    from hf_quant_plugin.loading.reading import Reading

register_quantization_config(METHOD)(HfQuantConfig)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    """`settings` is what the checkpoint's config says, if it says anything."""

    is_trainable = True
    #: Without this, `Trainer` refuses the model even for `evaluate` and `predict`. patches/training.py refuses `train`.
    is_qat_trainable = True
    is_compileable = True
    quantization_config: HfQuantConfig

    def __init__(self, quantization_config: HfQuantConfig, settings: "Settings | None" = None, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=quantization_config.recipe is None)
        self._settings = settings
        self._files: list[str] | None = None
        self._reading: Reading | None = None

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, checkpoint_files: list[str] | None = None, **_: Any) -> None:
        self._files = checkpoint_files

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        # The first hook that knows how keys are renamed, and the last one before devices are assigned by size.
        if self._files:
            self._begin(model, weight_conversions, None)
        return weight_conversions

    def _begin(self, model: Any, conversions: list[Any], state_dict: Any) -> "Reading":
        from hf_quant_plugin.loading.reading import Reading

        self._reading = Reading(model, self._settings, self._files or [], state_dict, conversions)
        return self._reading

    def load_tensors(self, model: Any, state_dict: Any, files: Any, config: Any, proceed: Callable[..., Any]) -> Any:
        """Stands around transformers' own loading, `proceed(state_dict, files)`."""
        reading = self._reading or self._begin(model, config.weight_mapping or [], state_dict)
        return reading.load_dense(model, config, proceed)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        from hf_quant_plugin.loading.marking import mark_quantized

        reading, self._settings, self._files, self._reading = self._reading, None, None, None
        if reading is None:
            raise HfQuantError("This kind of checkpoint cannot be loaded packed; leave out HfQuantConfig.")
        self.quantization_config.checkpoint = reading.finish(model)
        mark_quantized(model, self)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        from hf_quant_plugin.loading.dequantize import dequantize

        return dequantize(model, dtype)
