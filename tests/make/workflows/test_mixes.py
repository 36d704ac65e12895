"""llama.cpp's named mixes as recipes, and several sizes or mixes in one command."""

import json

import pytest
from support import exports, models
from support.hub import save_base

from hf_quant_plugin import quantize_and_push
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.calibration.passes.sensitivity import SensitivityPass

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.slow

QUICK = ("--method", "rtn", "--num-samples", 1, "--max-length", 32, "--quiet")
REPO = "team/tiny-GGUF"


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def file_type(path):
    return gguf.LlamaFileType(exports.read(path)[0]["general.file_type"]).name.removeprefix("MOSTLY_")


def gguf_names(hub):
    return sorted(name for name in hub.files(REPO) if name.endswith(".gguf"))


def test_mixes_have_their_names_and_sizes_and_measure_once(cli, out, tmp_path, monkeypatch):
    passes, measure = [], SensitivityPass._row_sensitivities
    monkeypatch.setattr(SensitivityPass, "_row_sensitivities", lambda self: passes.append(self) or measure(self))
    model = models.tiny("byte_llama", num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    base = save_base(tmp_path / "wide", model)
    results = cli("quantize", base, "-r", "q3_k_m, Q8_0", "-o", out / "m.gguf", "--json", *QUICK).json
    small, large = out / "m-Q3_K_M.gguf", out / "m-Q8_0.gguf"
    assert sorted(out.iterdir()) == [small, large]
    assert [result["output"] for result in results] == [str(small), str(large)]
    assert [file_type(small), file_type(large)] == ["Q3_K_M", "Q8_0"]
    assert set(exports.read(large)[1].values()) == {"Q8_0", "F32"}
    assert set(exports.read(small)[1].values()) & {"Q2_K", "Q3_K", "IQ4_XS"}
    assert len(passes) == 1
    assert cli("quantize", base, "-r", "Q3_K_M", "-o", tmp_path / "alone.gguf", *QUICK).status == 0
    assert (tmp_path / "alone.gguf").read_bytes() == small.read_bytes()


def test_one_push_lists_every_file_and_a_later_push_adds_to_it(cli, hub, base, out):
    result = cli("quantize", base, "-r", "IQ4_XS,Q8_0", "--push", REPO, "--json", *QUICK).json
    assert gguf_names(hub) == ["tiny-IQ4_XS.gguf", "tiny-Q8_0.gguf"]
    assert len({each["url"] for each in result}) == 1
    files = hub.files(REPO)
    card = files["README.md"].decode()
    assert all(f"| {each['quality']['kl']:.3g} |" in card for each in result)
    assert "**Take tiny-IQ4_XS.gguf**, the smallest" in card
    assert f"ollama run hf.co/{REPO}:IQ4_XS\n" in card
    assert "(size_against_kl.png)" in card
    assert files["size_against_kl.png"].startswith(b"\x89PNG")
    assert "(recipes/tiny-IQ4_XS.yaml)" in card
    assert b"iq4_nl" in files["recipes/tiny-IQ4_XS.yaml"]

    assert cli("quantize", base, "-r", "Q5_K_M", "-o", out / "mine.gguf", "--push", REPO, *QUICK).status == 0
    later = hub.files(REPO)
    listed = [entry["name"] for entry in json.loads(later["hf_quant_report.json"])["gguf_files"] if entry["kl"]]
    assert listed == ["tiny-IQ4_XS.gguf", "mine-Q5_K_M.gguf", "tiny-Q8_0.gguf"]
    assert later["mine-Q5_K_M.gguf"] == (out / "mine.gguf").read_bytes()
    assert later["size_against_kl.png"] != files["size_against_kl.png"]


def test_the_card_names_an_earlier_file_whose_folds_spoil_adapters(cli, hub, base, out):
    folding = ("--fold", "--num-samples", 1, "--max-length", 32)
    assert cli("quantize", base, "-o", out / "folded.gguf", "--push", REPO, *folding).status == 0
    assert cli("quantize", base, "-r", "W8A16", "-o", out / "plain.gguf", "--push", REPO).status == 0
    assert "wrong on these files until it is rescaled: folded.gguf.\n" in hub.files(REPO)["README.md"].decode()


def test_the_card_of_a_mix_makes_it_again_by_its_name(cli, hub, base):
    assert cli("quantize", base, "-r", "Q4_K_M", "--push", REPO, "--num-samples", 1, "--max-length", 32).status == 0
    assert "--recipe Q4_K_M" in hub.files(REPO)["README.md"].decode()


def test_several_sizes_go_on_after_a_failure_without_repeating_finished_ones(cli, base, out, monkeypatch):
    runs, run = [], runner.run

    def fail_the_second(*arguments):
        runs.append(arguments[3].size)
        if len(runs) == 2:
            raise OSError("The disk has gone")
        return run(*arguments)

    monkeypatch.setattr(runner, "run", fail_the_second)
    command = ("quantize", base, "--size", "60kB,80kB", "-o", out / "m", *QUICK)
    assert "has gone" in cli(*command).error
    assert cli(*command).status == 0
    assert runs == [60_000, 80_000, 80_000]
    assert sorted(path.name for path in out.iterdir()) == ["m-60kB", "m-80kB"]
    sizes = [(out / name / "model.safetensors").stat().st_size for name in ("m-60kB", "m-80kB")]
    assert sizes[0] <= 60_000 < sizes[1] <= 80_000


def test_one_file_over_the_limit_keeps_all_from_the_hub(cli, hub, base):
    kls = [r["quality"]["kl"] for r in cli("quantize", base, "-r", "Q4_K_M,Q8_0", "--push", "a", "--json", *QUICK).json]
    result = cli("quantize", base, "-r", "Q4_K_M,Q8_0", "--push", REPO, "--max-kl", sum(kls) / 2, *QUICK)
    assert "so none was pushed" in result.error
    assert not gguf_names(hub)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-r", "Q4_K_M", "--size", "1MB"], "stands for a size"),
        (["-r", "Q4_K_M", "--runtime", "vllm"], "is for llama.cpp"),
        (["-r", "Q4_K_M", "--ignore", "mlp"], "the size of llama.cpp's Q4_K_M"),
        (["-r", "Q4_K_M,Q4_K_X"], "'Q4_K_X' is not a preset"),
        (["-r", "Q4_K_M,q4_k_m"], "the same model twice"),
        (["-r", "Q4_K_M,Q6_K", "--size", "1MB,2MB"], "either several recipes or several sizes"),
        (["--size", "1,500MB"], "is not a size"),
        (["--size", "80kB,1kB"], "cannot fit"),
        (["--size", "60kB,80kB", "--push", REPO], "Add --runtime llama.cpp"),
    ],
)
def test_a_bad_list_or_mix_is_refused_before_any_work(cli, hub, base, out, options, words):
    assert words in cli("quantize", base, "-o", out / "m", *QUICK, *options).error
    assert not list(out.iterdir())
    assert not hub.repos


def test_a_model_in_memory_takes_no_list():
    with pytest.raises(UnsupportedError, match="only once"):
        quantize_and_push(models.tiny("byte_llama"), REPO, "Q4_K_M,Q6_K")
