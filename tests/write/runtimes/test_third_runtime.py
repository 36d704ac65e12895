"""A new runtime needs only its classes and a row in the table. The two here are toys: a server and a file reader."""

import json
import subprocess
import sys

import pytest
from support import models
from support.packing import packed_layers

import hf_quant_plugin as hq
from hf_quant_plugin.write.runtimes import table
from hf_quant_plugin.write.runtimes.base import PresetRules, Runtime, Server, Verdict, integers
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, FileFormat, check_file, drafted


class ToyVerdict(Verdict):
    def lines(self):
        return ["ToyServe cannot load it:" if self.problems else "ToyServe loads it.", *self.problems]


class ToyRules(PresetRules):
    def is_always_dense(self, name):
        return name.endswith("down_proj")


class ToyServer(Server):
    """Serves weights of 3 or 6 bits, and loads down projections only dense."""

    name = "toy"
    title = "ToyServe"
    how_checked = "It was only imagined."
    preset_rules = ToyRules()

    def candidate_grids(self, role, columns):
        return [integers(3, 32), integers(6, 32)]

    def verdict(self, model, config):
        widths = {group.scheme.weights.num_bits for group in config.groups} - {3, 6}
        return ToyVerdict([f"It has no kernel for {bits} bits." for bits in widths])

    def command(self, name, trust_remote_code):
        return ["toy-serve", name]


class ToyFile(ExportedFile):
    def commands(self, repo_id, file_name, others=()):
        return {"ToyRead": f"toy-read {repo_id}/{file_name}"}


class ToyFormat(FileFormat):
    """A file that lists the scheme of each packed layer."""

    name = "toyfile"
    title = "TOY"
    suffix = ".toy"
    runtime = "toy-reader"
    adapter_advice = "Adapters are not read."
    how_checked = "It was only imagined."

    def require(self):
        pass

    def size_estimator(self, model, tokenizer, source):
        return len

    def check_source(self, source):
        pass

    def write(self, source, output, overwrite=False, progress=False):
        path = check_file(output, overwrite)
        schemes = {name: str(layer.scheme) for name, layer in packed_layers(hq.load(source.folder)).items()}
        with drafted(path, overwrite) as draft:
            draft.write_text(json.dumps(schemes))
        return ToyFile(self, path, path.stat().st_size, {"TEXT": len(schemes)}, [])


class ToyReader(Runtime):
    name = ToyFormat.runtime
    title = "ToyRead"
    file_format = ToyFormat()
    preset_group_size = 16

    def candidate_grids(self, role, columns):
        return [integers(4, 16)]


@pytest.fixture
def toys(monkeypatch):
    for runtime in (ToyServer, ToyReader):
        monkeypatch.setitem(table.RUNTIMES, runtime.name, f"{__name__}:{runtime.__name__}")


def test_a_size_target_keeps_to_a_new_servers_rules_and_the_card_has_its_section(toys, tmp_path):
    model = models.tiny("llama", models.NARROW)
    hq.quantize(model, runtime="toy", bits=14, method="rtn", dataset=models.token_rows(), progress=False)
    layers = packed_layers(model)
    assert {layer.scheme.weights.num_bits for layer in layers.values()} <= {3, 6}
    assert "model.layers.0.mlp.up_proj" in layers
    assert "model.layers.0.mlp.down_proj" not in layers
    model.save_pretrained(tmp_path / "small")
    shown, _, section = (tmp_path / "small/README.md").read_text().partition("### ToyServe")
    assert "ToyServe loads it." in section
    assert "toy-serve small" in shown


def test_a_recipe_that_a_new_server_cannot_load_is_refused(toys):
    with pytest.raises(hq.RecipeError, match=r"ToyServe could not load the result\. It has no kernel for 4 bits"):
        hq.quantize(models.tiny("llama", models.NARROW), "W4A16", runtime="toy")


def test_a_dry_run_gives_a_new_servers_verdict(toys, base, cli):
    plan = cli("quantize", base, "--dry-run", "--json").json
    assert plan["toy"]["problems"] == ["It has no kernel for 4 bits."]


def test_an_outputs_suffix_selects_a_new_file_format(toys, hub, base, cli, tmp_path):
    result = cli("quantize", base, "--method", "rtn", "-o", tmp_path / "model.toy", "--push", "team/toy", "--json").json
    assert result["toyfile"]["types"] == {"TEXT": 14}
    files = hub.files("team/toy")
    assert set(json.loads(files["model.toy"]).values()) == {"int4 group 16"}
    assert "toy-read team/toy/model.toy" in files["README.md"].decode()
    assert "model.safetensors" not in files


def test_the_help_lists_a_new_runtime(toys):
    assert "vllm or llama.cpp or toy" in table.runtime_help()


def test_the_table_is_read_without_importing_torch():
    code = f"import sys, {table.__name__} as table; table.runtime_help(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
