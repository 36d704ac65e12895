"""The check that a model can write its own calibration text."""

from transformers import PreTrainedModel

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.modeling.embeddings import language_model


def check_can_generate(model: PreTrainedModel) -> None:
    """Raise DataError, with the remedy, unless the model can generate text from token ids."""
    model = language_model(model)
    if not (hasattr(model, "can_generate") and model.can_generate() and model.main_input_name == "input_ids"):
        kind = "text" if getattr(model, "main_input_name", "input_ids") == "input_ids" else "images or audio"
        raise DataError(
            f"{type(model).__name__} cannot write its own calibration text. Pass a dataset of {kind}, "
            "or use a recipe that needs none, such as QuantizationModifier."
        )
