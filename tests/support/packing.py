"""Tiny models, and a way to pack them that does not go through recipes or calibration."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hf_quant_plugin.formats import grids, storage
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.targets import Matcher
from hf_quant_plugin.loading.adopt import adopt
from hf_quant_plugin.nn.experts import split_experts
from hf_quant_plugin.nn.linear import PackedLinear, is_conv1d, is_packable

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def int_scheme(bits=4, group_size=16, **more):
    return Scheme(weights=QuantArgs(num_bits=bits, group_size=group_size, **more))


def quantize_weight(weight, scheme):
    """Min-max rounding of an `[N, K]` matrix: the stored tensors."""
    args, (rows, columns) = scheme.weights, weight.shape
    height, width = args.tile(rows, columns)
    tiled = torch.nn.functional.pad(weight.detach().float(), (0, -columns % width, 0, -rows % height))
    tiled = tiled.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    shared = grids.global_scale_for(tiled.abs().max()) if args.grid.has_global_scale else None
    scales = args.grid.cover(tiled.amin((1, 3)), tiled.amax((1, 3)), weight.dtype, shared)
    result = storage.QuantizedWeight.of(args, weight.detach().float(), scales)
    zero_point = None if scales.zero_point is None else result.spread(scales.zero_point)
    result.codes = args.grid.to_codes(result.codes, result.spread(scales.scale), zero_point)
    tensors = storage.encode(scheme, result, weight.dtype)
    given = {"input_scale": 0.05, "input_zero_point": 3, "input_global_scale": 400.0}
    for leaf, (shape, dtype) in storage.tensor_specs(scheme, rows, columns, weight.dtype).items():
        if leaf == storage.CHANNEL_SCALE:
            tensors[leaf] = torch.linspace(0.5, 1.5, columns)
        elif leaf not in tensors:
            tensors[leaf] = torch.full(shape, given[leaf], dtype=dtype)
    return tensors


def pack(model, scheme=None, ignore=("lm_head",), targets=("Linear",), backend="reference", **options):
    """Pack every Linear that `ignore` does not match. `scheme` may be a function of the name.

    `targets` only reach the config: a tuple for one group, or a list of tuples.
    """
    split_experts(model)
    ignored, done = Matcher(ignore), {}
    for name, module in list(model.named_modules()):
        if is_packable(module) and ignored.best([name]) is None:
            chosen = scheme(name) if callable(scheme) else scheme or int_scheme()
            weight = module.weight
            if id(weight) not in done:
                done[id(weight)] = weight, quantize_weight(weight.T if is_conv1d(module) else weight, chosen)
            model.set_submodule(name, PackedLinear.replacing(module, chosen, done[id(weight)][1]))
    groups = [(entries, scheme) for entries in ([targets] if isinstance(targets, tuple) else targets)]
    adopt(model, groups, backend=backend, ignore=ignore, **options)
    return model


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, PackedLinear)}


def edited(source, folder, tensors=None, config=None):
    """A copy of a checkpoint. The two functions change its tensors and its config.json in place."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if tensors and (path := folder / "quantized_weight.pt").exists():
        tensors(state := torch.load(path))
        torch.save(state, path)
    elif tensors:
        tensors(state := {key: value.clone() for key, value in load_file(source / "model.safetensors").items()})
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    if config:
        config(content := json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(content))
    return folder
