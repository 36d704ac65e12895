"""Recipes, and the ways to run and compare that the tests of big models share."""

import json

import torch
from big.small_models import token_rows
from safetensors.torch import load_file

from hf_quant_plugin.calibration.options import Options
from hf_quant_plugin.loading import folder_run


def recipe(modifier="QuantizationModifier", scheme="W4A16", **more):
    return {
        "stage": {
            "default_modifiers": {modifier: {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": scheme, **more}}
        }
    }


NEAREST = recipe(scheme="W8A16")


def prepare(source, output, recipe="W4A16", overwrite=False, max_shard_size="5GB", **options):
    options = Options(**{"dataset": token_rows(), "progress": False, **options})
    return folder_run.prepare(source, output, recipe, options, overwrite=overwrite, max_shard_size=max_shard_size)


def run(source, output, *args, verify=False, finish=None, **kwargs):
    return folder_run.run(prepare(source, output, *args, **kwargs), verify=verify, finish=finish)


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_checkpoint(folder, expected):
    found, wanted = tensors_in(folder), tensors_in(expected)
    assert wanted and found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name
    for name in ("config.json", "generation_config.json"):
        texts = [path.read_text() if path.exists() else "null" for path in (folder / name, expected / name)]
        assert json.loads(texts[0]) == json.loads(texts[1]), name
