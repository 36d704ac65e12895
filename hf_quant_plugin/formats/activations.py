"""Quantizing a layer's inputs, or its keys and values, at run time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import QuantArgs


def fake_quantize_activations(
    x: Tensor, args: QuantArgs, tensors: Mapping[str, Tensor], prefix: str = "input"
) -> Tensor:
    """Quantize and dequantize `[..., K]` activations, in float32.

    `tensors` holds what the checkpoint stores: `<prefix>_scale`, `<prefix>_zero_point`, `<prefix>_global_scale`.
    """
    x = x.float()
    if not args.dynamic:
        zero_point = None if args.symmetric else tensors[f"{prefix}_zero_point"].float()
        return args.grid.fake_quantize(x, tensors[f"{prefix}_scale"].float(), zero_point)
    if x.numel() == 0:
        return x
    columns = x.shape[-1]
    width = args.group_size or columns
    groups = (torch.nn.functional.pad(x, (0, -columns % width)) if columns % width else x).unflatten(-1, (-1, width))
    if args.strategy == "tensor":
        low, high = groups.min(), groups.max()
    else:
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = args.grid.cover(low, high, global_scale=tensors.get(f"{prefix}_global_scale"))
    return args.grid.fake_quantize(groups, scales.scale, scales.zero_point).flatten(-2)[..., :columns]
