"""The `HfQuantizer` of packed models, whose hooks `from_pretrained` and `dequantize` call.

This module is imported along with transformers, so the modules that do the work are imported when they are needed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer

from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.config import METHOD, HfQuantConfig

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightTransform
    from transformers.modeling_utils import LoadStateDictConfig

    from hf_quant_plugin.checkpoint.readers.registry import Settings
    from hf_quant_plugin.loading.reading import PackedLoad

register_quantization_config(METHOD)(HfQuantConfig)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    """The quantizer that loads a quantized checkpoint into packed layers.

    `settings` is the checkpoint's parsed `quantization_config`. It is None if the checkpoint has none, as in Neural
    Compressor's default format.
    """

    is_trainable = True
    #: Without this, `Trainer` refuses the model even for `evaluate` and `predict`. patches/training.py refuses `train`.
    is_qat_trainable = True
    is_compileable = True
    quantization_config: HfQuantConfig

    def __init__(self, quantization_config: HfQuantConfig, settings: "Settings | None" = None, **_: Any) -> None:
        super().__init__(quantization_config, pre_quantized=quantization_config.recipe is None)
        self._settings = settings
        self._files: list[str] | None = None
        self._load: PackedLoad | None = None

    def is_serializable(self) -> bool:
        """Whether `save_pretrained` can write a packed model, which it always can."""
        return True

    def _process_model_before_weight_loading(
        self, model: "PreTrainedModel", checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        """Note the checkpoint's files. The layers are replaced later, once it is known how keys are renamed."""
        self._files = checkpoint_files

    def update_weight_conversions(
        self, weight_conversions: "list[WeightTransform]", model: "PreTrainedModel"
    ) -> "list[WeightTransform]":
        """Replace the meta model's quantized layers by packed ones, and return the conversions unchanged.

        This is the first hook that knows how keys are renamed, and the last one before devices are assigned by size.
        """
        if self._files:
            self._start_load(model, weight_conversions, None)
        return weight_conversions

    def load_tensors(
        self,
        model: "PreTrainedModel",
        state_dict: "dict[str, torch.Tensor] | None",
        files: list[str] | None,
        load_config: "LoadStateDictConfig",
        stock_load: Callable[..., Any],
    ) -> Any:
        """Load the tensors that are not packed, and return what `_load_pretrained_model` returns.

        The patch of that method calls this. `stock_load(state_dict, files)` runs transformers' own version of it.
        """
        load = self._load or self._start_load(model, load_config.weight_mapping or [], state_dict)
        return load.load_dense(model, load_config, stock_load)

    def _start_load(
        self,
        model: "PreTrainedModel",
        conversions: "list[WeightTransform]",
        state_dict: "dict[str, torch.Tensor] | None",
    ) -> "PackedLoad":
        from hf_quant_plugin.loading.reading import PackedLoad

        self._load = PackedLoad(model, self._settings, self._files or [], state_dict, conversions)
        return self._load

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **_: Any) -> "PreTrainedModel":
        """Give the packed layers their tensors and their kernels."""
        from hf_quant_plugin.loading.ready import prepare_to_run

        load = self._load
        # The quantizer stays on the model, and is copied and pickled with it, so it must not hold on to the files.
        self._settings = self._files = self._load = None
        if load is None:
            raise HfQuantError("This kind of checkpoint cannot be loaded packed; leave out HfQuantConfig.")
        self.quantization_config.checkpoint = load.finish(model)
        prepare_to_run(model, self.quantization_config)
        return model

    def _dequantize(self, model: "PreTrainedModel", dtype: "torch.dtype | None" = None) -> "PreTrainedModel":
        from hf_quant_plugin.loading.dequantize import expand_model

        expand_model(model, dtype)
        return model

    def dequantize(self, model: "PreTrainedModel", dtype: "torch.dtype | None" = None) -> "PreTrainedModel":
        """Make the model dense in place, in `dtype` or else in the dtypes that it has now.

        The inherited method differs in two ways. It defaults to the config's dtype, which would undo `model.float()`
        and round a trained adapter. It also forgets the conversions, by which a save restores the stored names.
        """
        conversions = getattr(model, "_weight_conversions", None)
        self._dequantize(model, dtype)
        self.remove_quantization_config(model)
        if conversions is not None:
            model._weight_conversions = conversions
        return model
