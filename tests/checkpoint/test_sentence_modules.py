"""Everything that modules.json names travels with a model, so that its copy gives the same vectors."""

import json
import os

import pytest
import torch
from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Router
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling
from support.hub import read_folder
from support.models import distance
from support.packing import packed_layers
from support.sentence_models import save_bert

from hf_quant_plugin import CheckpointError, FallbackWarning, UnsupportedError, quantize
from hf_quant_plugin.checkpoint.source import CheckpointSource

TEXTS = ["low tide", "a calm sea"]
INT8 = "QuantizationModifier: {scheme: W8A16, targets: [Linear], ignore: ['re:.*decoder']}"


def routed(folder):
    """An embedder with a head for queries and one for documents."""
    heads = Router.for_query_document([modules.Dense(64, 16)], [modules.Dense(64, 16), modules.LayerNorm(16)])
    return SentenceTransformer(modules=[modules.Transformer(str(save_bert(folder))), modules.Pooling(64, "cls"), heads])


def vectors(model):
    return torch.cat([encode(TEXTS, convert_to_tensor=True) for encode in (model.encode_query, model.encode_document)])


def with_module(folder, path, files, kind="sentence_transformers.models.Dense"):
    """A folder with a modules.json that names `path`, and these files."""
    for name, content in {"modules.json": json.dumps([{"path": path, "type": kind}]), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return CheckpointSource.of(folder)


@pytest.mark.parametrize("on_the_hub", [False, True])
@pytest.mark.slow
def test_a_router_with_pickled_weights_travels_as_safetensors(hub, cli, tmp_path, on_the_hub):
    model, source = routed(tmp_path / "plain"), tmp_path / "model"
    model.save(str(source), safe_serialization=False, create_model_card=False)
    assert (source / "2_Router/query_0_Dense/pytorch_model.bin").exists()
    hub.add("team/routed", source)
    assert cli("quantize", "team/routed" if on_the_hub else source, "-o", tmp_path / "out", "-r", INT8).status == 0
    assert not [name for name in read_folder(tmp_path / "out") if name.endswith(".bin")]
    assert distance(vectors(SentenceTransformer(str(tmp_path / "out"))), vectors(model)) < 0.05


@pytest.mark.slow
def test_a_sparse_encoder_keeps_its_activation(cli, tmp_path):
    transformer = modules.Transformer(
        str(save_bert(tmp_path / "plain", "BertForMaskedLM")), transformer_task="fill-mask"
    )
    model = SparseEncoder(modules=[transformer, SpladePooling("max", "log1p_relu")])
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert cli("quantize", tmp_path / "model", "-o", tmp_path / "out", "-r", INT8).status == 0
    assert (
        distance(SparseEncoder(str(tmp_path / "out")).encode(TEXTS).to_dense(), model.encode(TEXTS).to_dense()) < 0.05
    )


@pytest.mark.slow
def test_a_model_in_memory_is_quantized_reloaded_and_pushed(hub, cli, tmp_path):
    model = routed(tmp_path / "plain")
    expected = vectors(model)
    quantize(model, INT8, progress=False)
    model.save(str(tmp_path / "out"), safe_serialization=False, create_model_card=False)
    reloaded = SentenceTransformer(str(tmp_path / "out"))
    assert packed_layers(reloaded)
    assert distance(vectors(reloaded), expected) < 0.05
    assert cli("push", tmp_path / "out", "team/small").status == 0
    assert not [name for name in hub.files("team/small") if name.endswith(".bin")]
    assert torch.equal(vectors(SentenceTransformer("team/small")), vectors(reloaded))


@pytest.mark.slow
def test_transformers_within_a_router_are_quantized_one_by_one(cli, tmp_path):
    plain = str(save_bert(tmp_path / "plain"))
    towers = Router.for_query_document([modules.Transformer(plain)], [modules.Transformer(plain)])
    model = SentenceTransformer(modules=[towers, modules.Pooling(64)])
    expected = vectors(model)
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert "hf_quant_plugin.quantize" in cli("quantize", tmp_path / "model", "-o", tmp_path / "no", "-r", INT8).error
    with pytest.raises(UnsupportedError, match=r"0\.sub_modules\.query\.0\.model"):
        quantize(model, INT8, progress=False)
    quantize(model.get_submodule("0.sub_modules.query.0.model"), INT8, progress=False)
    model.save(str(tmp_path / "out"), create_model_card=False)
    assert 0 < distance(vectors(SentenceTransformer(str(tmp_path / "out"))), expected) < 0.05


def test_a_custom_module_travels_with_its_code(tmp_path):
    files = {"head.py": "from .parts import x", "parts.py": "", "last/words.txt": "", "last/more/table.csv": ""}
    source = with_module(tmp_path, "./last/", files | {"train.py": "", "lasting/data.txt": ""}, "head.Head")
    assert source.auxiliary().keys() == {"modules.json", *files}


@pytest.mark.parametrize("path", ["../secrets", "/etc", "a/../../secrets", "..\\secrets", ".git", "linked", None])
def test_a_path_that_leaves_the_models_files_is_refused(tmp_path, path):
    source = with_module(tmp_path / "model", path, {})
    (tmp_path / "secrets").mkdir()
    (tmp_path / "model/linked").symlink_to(tmp_path / "secrets")
    with pytest.raises(CheckpointError, match=r"modules\.json"):
        source.auxiliary()


def test_a_router_cannot_name_a_folder_outside(tmp_path):
    files = {"1_Router/router_config.json": json.dumps({"types": {"../../secrets": "a.Dense"}})}
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        with_module(tmp_path, "1_Router", files, "sentence_transformers.models.Router").auxiliary()


def test_a_link_in_a_module_is_not_followed(tmp_path):
    source = with_module(tmp_path / "model", "head", {"head/config.json": "{}"})
    torch.save({"secret": torch.ones(1)}, tmp_path / "secret.bin")
    (tmp_path / "model/head/pytorch_model.bin").symlink_to(tmp_path / "secret.bin")
    with pytest.warns(FallbackWarning, match="links that lead out"):
        assert source.auxiliary().keys() == {"modules.json", "head/config.json"}


def test_a_pickle_that_holds_code_is_refused_unrun(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = with_module(tmp_path, "head", {"head/config.json": "{}"})
    torch.save({"linear.weight": MakesAFolder()}, tmp_path / "head/pytorch_model.bin")
    with pytest.raises(CheckpointError, match="never unpickled"):
        source.auxiliary()
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_cannot_be_converted_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"weights\.pt"):
        with_module(tmp_path, "head", {"head/weights.pt": ""}, "head.Head").auxiliary()
