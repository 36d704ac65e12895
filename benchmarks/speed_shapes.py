"""The measurements of `speed.py --shapes`, on random 4-bit models with the shapes of Qwen3.5-0.8B and Qwen3-0.6B."""

import tempfile
from pathlib import Path

import speed_runs as runs

#: The model type and the sizes of each shape.
SHAPES = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}
#: Each measured case: its shape, the rank of a LoRA on all its Linears, and its arguments of `generate`.
CASES: dict[str, tuple[str, int, dict]] = {
    "hybrid": ("Qwen3.5-0.8B", 0, {}),
    "greedy": ("Qwen3-0.6B", 0, {}),
    "sampling": ("Qwen3-0.6B", 0, {"do_sample": True, "top_k": 20, "top_p": 0.95, "temperature": 0.7}),
    "lora": ("Qwen3-0.6B", 16, {}),
}
#: The hybrid model as a GGUF file, for llama.cpp.
PEER_FILE = "Qwen3.5-0.8B-Q4_0.gguf"
#: A GGUF file needs a tokenizer, and any will do for timing.
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_checkpoint(target: Path, shape: str, runtime: str | None = None) -> None:
    """Save a random model of one of the SHAPES, with 4 bits for its Linears and for its table, which is its head."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from hf_quant_plugin import quantize

    config = AutoConfig.for_model(**SHAPES[shape], hidden_size=1024, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantize(model, "W4A16", method="rtn", embedding_bits=4, runtime=runtime, progress=False)
    model.save_pretrained(target)


def make_gguf(target: Path) -> None:
    """Write the hybrid model as a GGUF file in Q4_0."""
    from transformers import AutoTokenizer

    from hf_quant_plugin import cli

    with tempfile.TemporaryDirectory(dir=target.parent) as work:
        folder, file = Path(work, "model"), Path(work, "model.gguf")
        make_checkpoint(folder, CASES["hybrid"][0], "llama.cpp")
        AutoTokenizer.from_pretrained(_TOKENIZER).save_pretrained(folder)
        cli.main(["convert", str(folder), "--output", str(file)])
        file.rename(target)


def load(folder: Path, case: str, settings: runs.Settings) -> dict:
    """Load the model of one of the CASES as this process's model, and return its size."""
    _, rank, options = CASES[case]
    return runs.load_transformers(folder, "bfloat16", "auto", settings, rank, options)


def print_table(report: dict) -> None:
    """Print a report on the CASES as a Markdown table."""
    results = report["results"]
    hybrid, greedy = results["hybrid"], results["greedy"]["decode"]
    rows = {
        "hybrid": ("Qwen3.5-0.8B", f"{hybrid['decode'] * hybrid['bytes'] / report['bandwidth']:.0%} of bandwidth"),
        "Q4_0": ("The same in llama.cpp, as Q4_0", ""),
        "greedy": ("Qwen3-0.6B", ""),
        "sampling": (
            "The same with top-k 20 and top-p 0.95",
            f"{results['sampling']['decode'] / greedy:.2f} of greedy",
        ),
        "lora": ("The same with a rank-16 LoRA on all Linears", f"{results['lora']['decode'] / greedy:.2f} of none"),
    }
    print(f"{report['hardware']}, memory read at {report['bandwidth'] / 1e9:.1f} GB/s\n")
    print("| Shape | Prompt, tokens/s | Decode, tokens/s | |\n|---|---|---|---|")
    for case, (title, share) in rows.items():
        if case in results:
            print(f"| {title} | {results[case]['prompt']:.1f} | {results[case]['decode']:.1f} | {share} |")
