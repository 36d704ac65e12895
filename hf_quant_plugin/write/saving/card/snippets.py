"""The code on a card: how to run the model, and how to make it again."""

import json
import shlex

import transformers
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from hf_quant_plugin.checkpoint.auxiliary import PROCESSOR, all_files, has_tokenizer, matches
from hf_quant_plugin.checkpoint.report import RECIPE_FILE, DataReport, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tasks import Task
from hf_quant_plugin.loading.history import has_own_code
from hf_quant_plugin.modeling.model_inputs import reads_text
from hf_quant_plugin.utils.files import read_json
from hf_quant_plugin.write.saving.card.markdown import one_line

#: Each row has one of transformers' mappings of model classes, its Auto class and its pipeline tag. The first row
#: whose mapping knows a model's class applies.
_TASKS = (
    ("SPEECH_SEQ_2_SEQ", "AutoModelForSpeechSeq2Seq", "automatic-speech-recognition"),
    ("IMAGE_TEXT_TO_TEXT", "AutoModelForImageTextToText", "image-text-to-text"),
    ("CAUSAL_LM", "AutoModelForCausalLM", "text-generation"),
    ("SEQ_TO_SEQ_CAUSAL_LM", "AutoModelForSeq2SeqLM", "text-generation"),
    ("MASKED_LM", "AutoModelForMaskedLM", "fill-mask"),
    ("SEQUENCE_CLASSIFICATION", "AutoModelForSequenceClassification", "text-classification"),
    ("TOKEN_CLASSIFICATION", "AutoModelForTokenClassification", "token-classification"),
    ("QUESTION_ANSWERING", "AutoModelForQuestionAnswering", "question-answering"),
    ("IMAGE_CLASSIFICATION", "AutoModelForImageClassification", "image-classification"),
    ("CTC", "AutoModelForCTC", "automatic-speech-recognition"),
    ("AUDIO_CLASSIFICATION", "AutoModelForAudioClassification", "audio-classification"),
)
_EXTRACTION = {"input_ids": "feature-extraction", "pixel_values": "image-feature-extraction"}
_SENTENCE = '"Sunlight scatters in the air."'
_TEXTS = f'[{_SENTENCE}, "The shop opens at nine."]'
_SENTENCE_MODELS = {
    "sentence-similarity": (
        "SentenceTransformer",
        f'print(model.similarity(model.encode("Why is the sky blue?"), model.encode({_TEXTS})))',
    ),
    "text-ranking": ("CrossEncoder", f'print(model.rank("Why is the sky blue?", {_TEXTS}))'),
}
#: The example input for the pipeline of each tag, as code.
_PIPELINES = {
    **dict.fromkeys(("text-classification", "token-classification", "feature-extraction"), _SENTENCE),
    **dict.fromkeys(("automatic-speech-recognition", "audio-classification"), '"speech.wav"'),
    **dict.fromkeys(("image-classification", "image-feature-extraction"), '"photo.jpg"'),
    "image-text-to-text": (
        'text=[{"role": "user", "content": [\n    {"type": "image", "image": "photo.jpg"}, '
        '{"type": "text", "text": "Describe this image."}\n]}], max_new_tokens=64'
    ),
}
_WRITE_TEXT = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM")
_CHAT = """\
chat = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)"""
_PLAIN = 'inputs = tokenizer("The sky is blue because", return_tensors="pt", return_token_type_ids=False)'
#: The lines that choose the device. They are filled with the value that leaves the choice to the library.
_DEVICE = '# On a Mac, the best kernels are those for the CPU.\ndevice = "cpu" if torch.mps.is_available() else {}'
_GENERATE = """\
output = model.generate(**inputs.to(model.device), max_new_tokens=64)
print(tokenizer.decode(output[0], skip_special_tokens=True))"""


def task_of(model: PreTrainedModel) -> tuple[str, str | None]:
    """The name of the class to load a model with, and the model's pipeline tag."""
    name = type(model).__name__
    auto_map = getattr(model.config, "auto_map", None) or {}
    for mapping, auto_class, tag in _TASKS:
        known = getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").get(model.config.model_type, ())
        if name in ([known] if isinstance(known, str) else known) or str(auto_map.get(auto_class)).endswith(f".{name}"):
            return auto_class, tag
    return name if hasattr(transformers, name) else "AutoModel", None


def library_of(model: PreTrainedModel, checkpoint: CheckpointSource) -> tuple[str, str | None]:
    """The library that runs the model, and its pipeline tag."""
    task = Task.of(model, checkpoint)
    _, tag = task_of(model)
    if task.steps:
        return "sentence-transformers", "sentence-similarity"
    is_single = task.kind == "scores" and model.config.num_labels == 1 and tag == "text-classification"
    if is_single and model.config.problem_type != "regression":
        return "sentence-transformers", "text-ranking"
    if task.kind == "embeddings" and model.main_input_name in _EXTRACTION:
        return "transformers", _EXTRACTION[model.main_input_name]
    return "transformers", tag


def usage(name: str, model: PreTrainedModel, checkpoint: CheckpointSource) -> str:
    """The Python code on the card that loads the model of this `name` and runs it on an example."""
    files = all_files(checkpoint.folder)
    arguments = json.dumps(name)
    if has_own_code(model):
        arguments += ", trust_remote_code=True"
    tag = str(library_of(model, checkpoint)[1])
    has_processor = any(matches(file, PROCESSOR) for file in files)
    if tag in _SENTENCE_MODELS and has_tokenizer(files):
        cls, call = _SENTENCE_MODELS[tag]
        start = _start("sentence_transformers", cls, "None")
        return f"{start}\nmodel = {cls}({arguments}, device=device)\n{call}"
    if tag in _PIPELINES and (has_tokenizer(files) if _PIPELINES[tag] == _SENTENCE else has_processor):
        start = _start("transformers", "pipeline", "None")
        return f'{start}\npipe = pipeline("{tag}", {arguments}, device=device)\nprint(pipe({_PIPELINES[tag]}))'
    auto_class, _ = task_of(model)
    writes_text = has_tokenizer(files) and auto_class in _WRITE_TEXT
    imported = f"{auto_class}, AutoTokenizer" if writes_text else auto_class
    lines = [_start("transformers", imported, '"auto"')]
    lines.append(f"model = {auto_class}.from_pretrained({arguments}, device_map=device)")
    if writes_text:
        lines += [f"tokenizer = AutoTokenizer.from_pretrained({arguments})"]
        settings = read_json(checkpoint.folder / "tokenizer_config.json") if "tokenizer_config.json" in files else {}
        lines += [_CHAT if "chat_template.jinja" in files or settings.get("chat_template") else _PLAIN, _GENERATE]
    return "\n".join(lines)


def _start(library: str, names: str, any_device: str) -> str:
    """The first lines of a snippet, which import these names from a library and set the variable `device`."""
    return f"import hf_quant_plugin\nimport torch\nfrom {library} import {names}\n\n{_DEVICE.format(any_device)}"


def reproduce(report: Report, model: PreTrainedModel, file_name: str | None = None) -> tuple[str, str]:
    """The shell commands that make the model again, and the notes to print below them.

    A runtime's file, named `file_name`, is repacked by a second command, because `quantize` would adapt the recipe to
    an output with that suffix.
    """
    words = ["hf-quant", "quantize", report.base_model or "BASE_MODEL", "--output", "quantized"]
    words += ["--recipe", report.preset or RECIPE_FILE]
    notes = [] if report.preset else [f"{RECIPE_FILE} is among this model's files."]
    if not report.base_model:
        kind = "adapter" if report.merged_adapter else "dense model"
        notes.append(f"BASE_MODEL stands for the {kind}, which is not on the Hub.")
    if report.merged_adapter:
        words += ["--base-model", report.merged_into or "UNTUNED_MODEL"]
        if not report.merged_into:
            notes.append(
                "UNTUNED_MODEL stands for the model that the adapter was merged into, which is not on the Hub."
            )
        elif report.merged_into_revision:
            notes.append(f"{report.merged_into} was at the commit {report.merged_into_revision}.")
    if inner := report.base_subfolder or report.base_variant:
        notes.append(f"The weights were those in or named {inner}; download them, and name their folder instead.")
    if report.base_revision:
        words += ["--model-revision", report.base_revision]
    if report.preset and report.group_size is not None:
        words += [f"--group-size={report.group_size}"]
    if report.dtype:
        words += ["--dtype", report.dtype]
    if report.data is not None:
        data_words, data_notes = _data_options(report.data, model, report.preset is not None)
        words += data_words
        notes += data_notes
    words += ["--seed", str(report.seed)]
    if has_own_code(model):
        words.append("--trust-remote-code")
    notes.append(f"Made with {', '.join(f'{package} {version}' for package, version in report.versions.items())}.")
    commands = [words]
    if file_name is not None:
        commands.append(["hf-quant", "convert", "quantized", f"--output={file_name}"])
    return "\n".join(shlex.join(map(one_line, command)) for command in commands), " ".join(notes)


def _data_options(data: DataReport, model: PreTrainedModel, is_preset: bool) -> tuple[list[str], list[str]]:
    """The command's options for the calibration data, and the notes on them.

    A reader does not have the author's own data. For a model that reads text, the command runs without it.
    """
    amount = ["--num-samples", str(data.rows), "--max-length", str(data.max_length)]
    shuffle = ["--shuffle"] if data.shuffle else []
    if data.source in ("general", "self-written"):
        return [*shuffle, *amount], []
    dataset = ["--dataset", str(data.name) if data.source == "hub" else "DATA"]
    if data.text_column is not None:
        dataset.append(f"--text-column={data.text_column}")
    dataset += shuffle
    # By default a preset adds general text, and a recipe file does not.
    if is_preset != bool(data.general_rows):
        dataset.append("--general-text" if data.general_rows else "--no-general-text")
    if data.source == "hub":
        return [*dataset, *amount], []
    if not reads_text(model):
        return [*dataset, *amount], ["DATA stands for the calibration data, which is not published here."]
    note = (
        "The calibration data is not published here. Without it the model calibrates on general text, which gives the "
        f"same schemes but other values. With the data, add {shlex.join(dataset)} for the same values."
    )
    return amount, [note]
