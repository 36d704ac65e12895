"""The configs that we write, validated by the compressed-tensors of an old vLLM and by the installed one."""

import importlib
import sys
from pathlib import Path

import pytest
from support import models
from support.runs import prepare

from hf_quant_plugin.formats.presets import PRESETS

pytestmark = pytest.mark.slow

#: `make test` installs it there.
OLD_RELEASE = Path(__file__).resolve().parents[3] / "build/compressed-tensors-0.11"
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
MIXED = {"a": {"targets": "re:.*mlp.*proj", "weights": INT4}, "b": {"targets": "re:.*attn.*proj", "weights": {}}}
RECIPES = {
    **{name: name for name in PRESETS},
    "mixed": {"QuantizationModifier": {"config_groups": MIXED}},
    "cache": {"QuantizationModifier": {"scheme": "FP8", "targets": "Linear", "kv_cache_scheme": {"type": "float"}}},
    "order": {"GPTQModifier": {"scheme": "W4A16", "targets": "Linear", "actorder": "static"}},
    "observer": {
        "GPTQModifier": {"config_groups": {"a": {"targets": "Linear", "weights": INT4 | {"observer": "mse"}}}}
    },
    "teq": {"TEQModifier": {"scheme": "W4A16_ASYM", "targets": "Linear"}},
}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    models.tiny("byte_llama", hidden_size=128, num_hidden_layers=1).save_pretrained(folder)
    return {name: prepare(folder, None, recipe, dataset=None).config for name, recipe in RECIPES.items()}


@pytest.fixture(params=["0.11", "installed"])
def reader(request, monkeypatch):
    if request.param == "installed":
        yield pytest.importorskip("compressed_tensors.quantization").QuantizationConfig
        return
    if not OLD_RELEASE.is_dir():
        pytest.skip("compressed-tensors 0.11 is not in build/")

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("compressed_tensors")}

    installed = take_out()
    monkeypatch.syspath_prepend(OLD_RELEASE)
    try:
        yield importlib.import_module("compressed_tensors.quantization").QuantizationConfig
    finally:
        take_out()
        sys.modules.update(installed)


def test_every_preset_and_kind_of_recipe_validates_with_the_same_meaning(configs, reader):
    for name, config in configs.items():
        written = config.to_dict()
        if ("MXFP" in name or name == "NVFP4") and "0.11" in sys.modules[reader.__module__].__file__:
            continue  # they need `scale_dtype`, which is younger than that release
        read = reader.model_validate(written)
        assert written.keys() <= reader.model_fields.keys()
        for group, theirs in zip(config.groups, [*read.config_groups.values()][len(config.guards) :], strict=True):
            for field in ("weights", "input_activations"):
                ours, args = getattr(group.scheme, field), getattr(theirs, field)
                assert (ours is None) == (args is None)
                for key in ("num_bits", "type", "symmetric", "strategy", "group_size", "dynamic") if ours else ():
                    assert getattr(args, key) == getattr(ours, key), (name, field, key)
