"""`generate`, `chat` and `serve`, against `model.generate`."""

import io
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
import transformers as tf
from support.hub import FIXTURES, NEAREST, byte_tokenizer, save_base
from support.models import tiny

from hf_quant_plugin import load, quantize
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.cli import generators
from hf_quant_plugin.cli.batching import cache_settings
from hf_quant_plugin.kernels.devices.base import Device

LETTERS = byte_tokenizer()("abcdefghijklmnopqrstuvwxyz ").input_ids


def speller(folder, model=None):
    """A packed model that writes only letters and spaces, so that its answers encode to the tokens that it chose."""
    model = model or tiny("byte_llama")
    model.generation_config.suppress_tokens = [token for token in range(257) if token not in LETTERS]
    quantize(model, NEAREST, progress=False)
    return save_base(folder, model)


def answers(folder, messages, count, system=()):
    """Each from the whole history, without a shared cache."""
    model, tokenizer, history = load(folder), byte_tokenizer(), [*system]
    for message in messages:
        history.append({"role": "user", "content": message})
        ids = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt").input_ids
        text = tokenizer.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :], skip_special_tokens=True)
        history.append({"role": "assistant", "content": text})
        yield text


def same_prefix(folder):
    """A template whose prompt for an answer is how it writes that answer later."""
    path = folder / "chat_template.jinja"
    path.write_text(path.read_text().replace("[bot]", "[assistant]"))
    return path.read_text()


@pytest.fixture
def chat(cli, monkeypatch):
    def run(folder, lines, *options):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return cli("chat", folder, *options)

    return run


@pytest.mark.parametrize(("options", "prompt"), [([], "[user]Hello[bot]"), (["--raw"], "Hello")])
def test_generate_answers_as_the_model_does(packed, cli, monkeypatch, options, prompt):
    ids = byte_tokenizer()(prompt, return_tensors="pt").input_ids
    model = load(packed)
    answer = byte_tokenizer().decode(model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :], skip_special_tokens=True)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    result = cli("generate", packed, "-", "--max-new-tokens", 6, "--json", *options).json
    assert result["text"] == answer
    assert result["prompt_tokens"] == ids.shape[1]
    assert result["new_tokens"] == 6
    assert result["kernels"] == [model.model.layers[0].mlp.up_proj.kernel_name]


def test_generate_samples_by_seed_and_reports_on_standard_error(packed, cli):
    command = ["generate", packed, "Hi", "--temperature", 2, "--max-new-tokens", 24, "--backend", "reference"]
    first, again, other = (cli(*command, "--seed", seed) for seed in (1, 1, 2))
    assert first.out == again.out != other.out
    assert "Kernel: reference" in first.err


def test_generate_shows_fused_blocks_and_can_do_without(packed, cli):
    command = ["generate", packed, "Hi", "--max-new-tokens", 2]
    assert ", 2 fused blocks." in cli(*command, "--backend", "int8").err
    assert cli(*command, "--no-fuse", "--json").json["fused_blocks"] == 0


def test_generate_borrows_a_missing_tokenizer(base, packed, cli):
    for file in packed.glob("tokenizer*"):
        file.unlink()
    assert "no tokenizer" in cli("generate", packed, "Hi").error
    assert cli("generate", packed, "Hi", "--max-new-tokens", 1, "--base-model", base).status == 0


def test_generate_prints_before_it_has_finished(cli, tmp_path, monkeypatch):
    model = tiny("byte_llama")
    model.generation_config.sequence_bias = [[LETTERS[-1:], 1e4]]
    calls, seen = [], []
    monkeypatch.setattr(generators, "echo", lambda text: text and seen.append(len(calls)))
    with torch.nn.modules.module.register_module_forward_hook(
        lambda m, *_: calls.append(m) if m.__class__ is type(model) else None
    ):
        assert cli("generate", save_base(tmp_path / "spaces", model), "Hi", "--max-new-tokens", 4).status == 0
    assert seen[:3] == [1, 2, 3]


@pytest.mark.parametrize("command", ["generate PATH Hi", "chat PATH"])
def test_a_model_that_writes_no_text_is_refused_before_its_weights_are_read(cli, tmp_path, command):
    folder = save_base(tmp_path / "bert", tiny("bert"))
    (folder / "model.safetensors").write_bytes(b"damaged")
    assert "does not generate text" in cli(*(folder if word == "PATH" else word for word in command.split())).error


@pytest.mark.parametrize(
    ("kind", "template_keeps_prefix"),
    [("byte_llama", False), ("byte_llama", True), ("gemma3", True), ("qwen3_5_text", True)],
)
@pytest.mark.slow
def test_chat_answers_as_if_it_read_the_history_anew(chat, tmp_path, monkeypatch, kind, template_keeps_prefix):
    changes = {"gemma3": {"sliding_window": 8}, "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}}
    model = tiny(kind, **{"vocab_size": 257, "initializer_range": 0.1, **changes.get(kind, {})})
    folder = speller(tmp_path / "model", model)
    if template_keeps_prefix:
        monkeypatch.setattr("support.hub.TEMPLATE", same_prefix(folder))
    expected = list(answers(folder, ["Hi", "Why", "No"], 4, [{"role": "system", "content": "Be"}]))
    reused, original = [], tf.GenerationMixin.generate

    def watched(*args, **kwargs):
        reused.append("cache" in kwargs or "past_key_values" in kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(tf.GenerationMixin, "generate", watched)
    result = chat(folder, ["Hi", "", "Why", "No"], "--system", "Be", "--max-new-tokens", 4)
    assert result.status == 0
    assert result.out.splitlines() == expected
    assert reused == [False, *[template_keeps_prefix and kind != "qwen3_5_text"] * 2]


def test_chat_reads_the_history_anew_when_longrope_changes_its_factors(chat, tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 30}
    model = tiny("byte_llama", initializer_range=0.2)
    pairs = model.config.head_dim // 2
    rope |= {"short_factor": [1.0] * pairs, "long_factor": [8.0] * pairs}
    folder = speller(tmp_path / "model", tiny("byte_llama", initializer_range=0.2, rope_parameters=rope))
    monkeypatch.setattr("support.hub.TEMPLATE", same_prefix(folder))
    messages = ["Hi", "Why", "No"]
    assert chat(folder, messages, "--max-new-tokens", 4).out.splitlines() == list(answers(folder, messages, 4))


def test_chat_goes_on_after_bytes_that_are_not_text(cli, tmp_path, monkeypatch):
    folder = speller(tmp_path / "model")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xc3\nHi\n"), "utf-8"))
    assert cli("chat", folder, "--max-new-tokens", 3).out.splitlines() == list(answers(folder, ["caf\ufffd", "Hi"], 3))


def test_chat_starts_anew_and_ends_on_command(chat, tmp_path):
    folder = speller(tmp_path / "model")
    result = chat(folder, ["Hi", "/clear", "Hi", "/exit", "Hi"], "--max-new-tokens", 4)
    assert result.out.splitlines() == [*answers(folder, ["Hi"], 4)] * 2
    assert "2 fused blocks" in result.err


def test_chat_forgets_the_oldest_turns_and_refuses_what_cannot_fit(chat, tmp_path):
    folder, first, second = speller(tmp_path / "model"), "a" * 60, "b" * 60
    result = chat(folder, [first, "c" * 200, second], "--max-new-tokens", 4)
    assert result.out.splitlines() == [*answers(folder, [first], 4), *answers(folder, [second], 4)]
    assert "has 211 tokens, and there is room for 92" in result.err
    assert "the first 2 messages are forgotten" in result.err


def test_ctrl_c_ends_an_answer_and_not_the_chat(chat, tmp_path, monkeypatch):
    folder, put, presses = speller(tmp_path / "model"), generators.TimedStreamer.put, [KeyboardInterrupt()]

    def interrupted(self, value):
        put(self, value)
        if len(self.times) == 3 and presses:
            raise presses.pop()

    monkeypatch.setattr(generators.TimedStreamer, "put", interrupted)
    cut, whole = chat(folder, ["Hi", "Go on"], "--max-new-tokens", 6).out.splitlines()
    short = list(answers(folder, ["Hi", "Go on"], 2))
    assert cut == short[0]
    assert whole.startswith(short[1])
    assert len(whole) == 6


def test_chat_needs_a_template(chat, packed):
    (packed / "chat_template.jinja").unlink()
    assert "hf-quant generate" in chat(packed, ["Hi"]).error


@contextmanager
def served(folder, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "hf_quant_plugin.cli", "serve", folder, "--port", str(port), *options]
    environment = {**os.environ, "NO_PROXY": "localhost", "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as server:
        try:
            for _ in range(3000):
                if server.poll() is not None or "running on" in log.read_text():
                    break
                time.sleep(0.1)
            assert f"running on http://localhost:{port}" in log.read_text()
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key="unused", http_client=http) as client:
                yield client
        finally:
            server.send_signal(signal.SIGTERM)


@pytest.mark.slow
def test_the_openai_client_gets_the_packed_models_answer(tmp_path):
    folder = speller(tmp_path / "model")
    (expected,) = answers(folder, ["Hi"], 8)
    request = {"model": str(folder), "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    with served(folder, tmp_path / "log", "--backend", "reference", "--default-seed", "1") as client:
        whole = client.chat.completions.create(**request).choices[0].message.content
        chunks = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**request, stream=True)]
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(**request | {"model": "team/other"})
        image = {"type": "image_url", "image_url": {"url": str(folder / "config.json")}}
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(**request | {"messages": [{"role": "user", "content": [image]}]})
    assert "opens no file" in refused.value.response.text
    pieces = list(filter(None, chunks))
    assert whole == expected
    assert "".join(pieces) == expected
    assert len(pieces) > 1
    assert "Kernel: reference" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_gguf_file_is_served_to_several_users_at_once(base, cli, tmp_path):
    path = tmp_path / "tiny.gguf"
    tf.GenerationConfig(do_sample=True, temperature=0.8, top_k=0, eos_token_id=0).save_pretrained(base)
    assert cli("quantize", base, "-r", "W8A16", "-o", path, "--no-reload-check").status == 0
    model, tokenizer = load(path, backend="reference"), byte_tokenizer()
    assert model.generation_config.do_sample

    def ask(prompt):
        return client.completions.create(model=str(path), prompt=prompt, max_tokens=4, temperature=0).choices[0].text

    def expected(prompt):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=4, do_sample=False)
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    prompts = ["Hi", "A longer prompt", "Why"]
    with (
        served(path, tmp_path / "log", "--continuous-batching", "--backend", "reference") as client,
        ThreadPoolExecutor(3) as pool,
    ):
        assert list(pool.map(ask, prompts)) == list(map(expected, prompts))
    assert "The cache holds 16,384 tokens" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("free", "longest", "tokens"), [(10**12, None, 16_384), (10**12, 50_000, 50_176), (10**7, None, None)]
)
def test_the_cache_for_batching_fits_the_free_memory(packed, monkeypatch, free, longest, tokens):
    monkeypatch.setattr(Device, "free_memory", lambda _: free)
    given = defaultdict(lambda: None, dtype="auto", max_model_len=longest)
    found = 256 * cache_settings(CheckpointSource.of(packed), given)["cb_num_blocks"]
    cache = load(packed)(torch.zeros(1, 1, dtype=torch.long), use_cache=True).past_key_values
    assert 0 < found * sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) < free / 2
    assert found == tokens if tokens else found < 16_384


@pytest.mark.slow
def test_serve_refuses_before_it_loads(cli, packed):
    with socket.create_server(("localhost", 0)) as taken:
        port = taken.getsockname()[1]
        assert "choose another with --port" in cli("serve", packed, "--port", port).error
    assert "leave it out" in cli("serve", packed, "--port", port, "--quantization", "bnb-4bit").error
    assert "transformers serve --help" in cli("serve", packed, "--port", port, "--prot", 1).error
    serve = ["serve", packed, "--port", port]
    assert "needs --continuous-batching" in cli(*serve, "--cb-num-blocks", 4).error
    assert "given 2 times" in cli(*serve, "--default-seed", 1, "--default-seed", 2).error
    assert "no effect" in cli(*serve, "--model-timeout", 5).error
    assert (
        "Lower --max-model-len"
        in cli(*serve, "--device", "cpu", "--continuous-batching", "--cb-num-blocks", 10**9).error
    )
    assert "convert --packed" in cli("serve", FIXTURES / "teq_asym_g128_lm_head", "--port", port).error
