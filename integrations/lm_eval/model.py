"""The harness's transformers model, with its weights kept packed."""

from typing import Any

from hf_quant_plugin import HfQuantConfig
from lm_eval.models.huggingface import HFLM


class PackedLM(HFLM):
    """The harness's model type `hf-quant`, which keeps the weights packed.

    It takes the arguments of the type `hf`, and also `kernel` and `quantize_activations` for HfQuantConfig.
    """

    def __init__(self, *args: Any, kernel: str | None = None, quantize_activations: bool | None = None, **kwargs: Any):
        given = kernel is not None or quantize_activations is not None
        self._options = HfQuantConfig(backend=kernel, quantize_activations=quantize_activations) if given else None
        super().__init__(*args, **kwargs)

    def _get_config(self, *args: Any, **kwargs: Any) -> None:
        super()._get_config(*args, **kwargs)
        # Only the harness reads this copy. It would build the stock config from it, which needs compressed-tensors.
        vars(self._config).pop("quantization_config", None)

    def _create_model(self, *args: Any, **kwargs: Any) -> None:
        super()._create_model(*args, **{**kwargs, "quantization_config": self._options})
