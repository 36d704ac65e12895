"""Recognising quantized tensors in a checkpoint whose config does not say how to read them."""

import re

QUANTIZED_TENSOR = re.compile(r"\.(qweight|qzeros|weight_packed|weight_scale|weight_scale_inv|SCB|weight\.absmax)$")


def undeclared_quantization(tensor: str) -> str:
    return (
        f"its tensor {tensor} shows that the checkpoint is already quantized, but config.json has no "
        "quantization_config. Restore that key, or start from the dense model."
    )
