"""optimum-cli and lm-evaluation-harness."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support.hub import byte_tokenizer

from hf_quant_plugin import load
from hf_quant_plugin.nn.linear import PackedLinear

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


def test_optimum_cli_passes_arguments_help_and_status_on(packed, cli, capsys, monkeypatch):
    optimum_cli = pytest.importorskip("optimum.commands.optimum_cli")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["optimum-cli", "hf-quant", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            optimum_cli.main()
        return caught.value.code, capsys.readouterr().out

    expected = cli("inspect", packed, "--json").out
    assert run("inspect", packed, "--json") == (0, expected)
    for arguments in (["--help"], ["quantize", "-h"], []):
        status, out = run(*arguments)
        assert status == 0
        assert "optimum-cli hf-quant" in out
        assert "uantize" in out
    assert (run("inspect", "./nothing")[0], run("inspect", "--bad")[0]) == (1, 2)


def test_a_wheel_holds_the_integrations_and_the_cards_files(tmp_path):
    for name in ("hf_quant_plugin", "integrations"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    no_compiler = os.environ | {"CC": "false"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=no_compiler, check=True, capture_output=True)
    names = set(zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))).namelist())
    assert {name for name in names if name.startswith("optimum")} == {"optimum/commands/register/register_hf_quant.py"}
    assert {
        "hf_quant_lm_eval/model.py",
        "hf_quant_plugin/write/saving/card/card.md.jinja",
        "hf_quant_plugin/write/saving/card/details.md.jinja",
        "hf_quant_plugin/make/evaluation/passages.txt",
    } < names
    assert not any(name.startswith("integrations") for name in names)


@torch.no_grad()
def test_lm_eval_scores_a_packed_model_on_a_local_task(packed, tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    import hf_quant_lm_eval

    questions = [{"question": text, "choices": ["yes", "no"], "answer": 0} for text in ("Is ice cold?", "Is it?")]
    (tmp_path / "tasks").mkdir()
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    (tmp_path / "tasks/local.yaml").write_text(json.dumps(task | {"doc_to_target": "answer"}))
    kernels, prepare = set(), PackedLinear.prepare
    monkeypatch.setattr(PackedLinear, "prepare", lambda self: kernels.add((k := prepare(self)).name) or k)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip, which is slow
    # The harness would otherwise read its thousands of task files.
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "tasks/manager.py"))
    arguments = ["--model", "hf-quant", "--model_args", f"pretrained={packed},kernel=reference", "--device", "cpu"]
    arguments += ["--tasks", "local", "--include_path", tmp_path / "tasks", "--log_samples", "-o", tmp_path / "scores"]
    monkeypatch.setattr(sys, "argv", ["hf-quant-lm-eval", *map(str, arguments)])
    hf_quant_lm_eval.main()
    assert kernels == {"reference"}

    sample = json.loads(next((tmp_path / "scores").rglob("samples*.jsonl")).read_text().splitlines()[0])
    ids = byte_tokenizer()("Is ice cold? yes", return_tensors="pt").input_ids
    scores = load(packed, backend="reference")(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    assert float(sample["filtered_resps"][0][0]) == pytest.approx(scores[-4:].sum().item(), abs=1e-3)
