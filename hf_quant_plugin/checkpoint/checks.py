"""The checks that a checkpoint's tensors pass before any kernel sees them. Every error names the tensor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.formats.grids import FP8, TensorSpec
from hf_quant_plugin.formats.packing import packed_width
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, is_packed_int, tensor_specs, tile_counts

REMEDY = "The checkpoint is damaged or its config is wrong; download or write it again."
#: In a list of allowed forms, this dtype stands for any of `FLOATS`.
ANY_FLOAT = torch.float64


def fault(name: str, problem: str) -> CheckpointError:
    """The error for a stored tensor with a problem, such as "is missing". It ends with the remedy."""
    return CheckpointError(f"The tensor {name} {problem}. {REMEDY}")


def describe(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    """A tensor's dtype and shape as text for an error, such as `int32 [8, 4]`."""
    return f"{'float' if dtype == ANY_FLOAT else str(dtype).removeprefix('torch.')} {list(shape)}"


def check_headers(module: str, found: Mapping[str, Stored], allowed: Mapping[str, list[TensorSpec]], why: str) -> None:
    """Check that a layer has exactly the tensors in `allowed`, each with one of its allowed shapes and dtypes.

    `why` describes the layer in errors. If `module` is empty, the keys are the tensors' full names.
    """
    prefix = f"{module}." if module else ""
    if missing := allowed.keys() - found.keys():
        raise fault(prefix + min(missing), f"is missing, and {why} needs it")
    if unexpected := found.keys() - allowed.keys():
        raise fault(prefix + min(unexpected), f"is unexpected: {why} has no use for it")
    for leaf, forms in allowed.items():
        shape, dtype = found[leaf].shape, found[leaf].dtype
        if (shape, dtype) not in forms and not (dtype in FLOATS and (shape, ANY_FLOAT) in forms):
            raise fault(
                prefix + leaf, f"has dtype and shape {describe(shape, dtype)}, but {why} needs {describe(*forms[0])}"
            )


def with_scalars(forms: list[TensorSpec]) -> list[TensorSpec]:
    """The allowed forms, plus a scalar for each of shape `[1]`, since some writers store one value that way."""
    return forms + [((), dtype) for shape, dtype in forms if shape == (1,)]


def layer_forms(scheme: Scheme, rows: int, columns: int) -> dict[str, list[TensorSpec]]:
    """The shapes and dtypes that writers of compressed-tensors have given a layer's tensors, today's first."""
    args = scheme.weights
    forms = {leaf: [spec] for leaf, spec in tensor_specs(scheme, rows, columns, ANY_FLOAT).items()}
    if is_packed_int(scheme):
        forms["weight_packed"].append(((rows, packed_width(columns, args.num_bits, False)), torch.int32))
        forms["weight_shape"].append(((2,), torch.int32))
        if not args.symmetric and args.strategy in ("group", "channel"):
            tiles = tile_counts(args, rows, columns)
            forms["weight_zero_point"] += [((packed_width(rows, args.num_bits, False), tiles[1]), torch.int32)]
            forms["weight_zero_point"] += [(tiles, torch.int8)]
    if "weight_g_idx" in forms:
        forms["weight_g_idx"].append(((columns,), torch.int64))
    for leaf in ("weight_global_scale", "input_global_scale"):
        if leaf in forms:
            forms[leaf].append(((1,), ANY_FLOAT))
    return {leaf: with_scalars(options) for leaf, options in forms.items()}


def check_layer_headers(module: str, scheme: Scheme, found: Mapping[str, Stored], rows: int, columns: int) -> None:
    """Check the names, shapes and dtypes of a compressed-tensors layer against its scheme."""
    args = scheme.weights
    fields = f"num_bits {args.num_bits}, symmetric {args.symmetric}, strategy {args.strategy}"
    if args.group_size is not None:
        fields += f", group_size {args.group_size}"
    if scheme.input_activations is not None:
        fields += f", input_activations {scheme.input_activations}"
    why = f"a [{rows}, {columns}] layer in format {scheme.format} ({fields})"
    if columns % (multiple := args.grid.column_multiple):
        count = "an odd number of columns" if multiple == 2 else f"columns that are no multiple of {multiple}"
        raise fault(f"{module}.weight_packed", f"cannot hold {count}, as in {why}")
    check_headers(module, found, layer_forms(scheme, rows, columns), why)


def check_finite(name: str, tensor: Tensor, positive: bool = False) -> None:
    """Check that a tensor holds no NaN or infinity, and with `positive`, only values above zero."""
    if tensor.dtype == FP8:
        # The only FP8 values that are not finite are two NaNs, whose bytes are the largest int8 and the largest uint8.
        finite = tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255
    else:
        finite = tensor.isfinite().all()
    if not finite:
        raise fault(name, "holds NaN or infinity, and must be finite")
    if positive and not (tensor > 0).all():
        raise fault(name, "divides the values, so it must be positive")


def check_range(name: str, tensor: Tensor, low: float, high: float, what: str) -> None:
    """Check that a tensor of integers lies within `[low, high]`. The error calls that the range of `what`."""
    smallest, largest = (int(value) for value in tensor.aminmax())
    if smallest < low or largest > high:
        raise fault(name, f"spans {smallest} to {largest}, out of the range {low:.0f} to {high:.0f} of {what}")


def check_activation_values(module: str, args: QuantArgs, tensors: Mapping[str, Tensor], prefix: str) -> None:
    """Check the stored scales and zero point of an activation, whose tensors' names start with `prefix`."""
    for leaf in (f"{prefix}_scale", f"{prefix}_global_scale"):
        if leaf in tensors:
            check_finite(f"{module}.{leaf}", tensors[leaf], positive=True)
    if (leaf := f"{prefix}_zero_point") in tensors:
        check_range(f"{module}.{leaf}", tensors[leaf], *args.grid.code_range, f"num_bits {args.num_bits}")


def check_layer_values(module: str, scheme: Scheme, tensors: Mapping[str, Tensor], rows: int, columns: int) -> None:
    """Check the values of a compressed-tensors layer whose tensors have passed `check_layer_headers`."""
    args = scheme.weights
    for leaf, tensor in tensors.items():
        name = f"{module}.{leaf}"
        if leaf == "weight_shape":
            if tensor.tolist() != [rows, columns]:
                raise fault(name, f"says {tensor.tolist()}, but the model's layer is [{rows}, {columns}]")
        elif leaf == "weight_g_idx":
            check_range(name, tensor, 0, tile_counts(args, rows, columns)[1] - 1, "the groups")
        elif leaf == "weight_scale" and args.grid.has_exponent_scales:
            check_range(name, tensor, 0, 254, "finite exponents")
        elif leaf == CHANNEL_SCALE or (leaf.startswith("weight") and tensor.is_floating_point()):
            check_finite(name, tensor, positive=leaf == "weight_global_scale")
        elif leaf.startswith("weight") and tensor.dtype == torch.int8 and args.num_bits < 8:
            check_range(name, tensor, *args.grid.code_range, f"num_bits {args.num_bits}")
    if scheme.input_activations is not None:
        check_activation_values(module, scheme.input_activations, tensors, "input")
