"""Whatever the manual names exists: links, anchors, paths, commands, options and error messages."""

import ast
import inspect
import re
import subprocess
import sys
from fnmatch import filter as matching
from functools import cache
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

import hf_quant_plugin
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = ("hf_quant_plugin", "benchmarks", "docs", "examples", "integrations", "tests", ".github")
#: Files and options of other programs, which the manual mentions without their command.
FOREIGN_FILES = {"convert_hf_to_gguf.py", "convert_lora_to_gguf.py"}
FOREIGN_FLAGS = {
    *("--allow-requantize", "--imatrix", "--output-tensor-type", "--pure", "--tensor-type"),  # llama-quantize
    *("--token-embedding-type", "--temp", "--top-k", "--ubatch-size"),  # llama.cpp
    *("--cpu", "--mpirun_hostfile"),  # accelerate launch
}
FLAG = re.compile(r"(?<!\S)--?[a-z][\w-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())


@cache
def code_in(page):
    """The page's code spans, and the lines of its code blocks."""
    code = []
    for token in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        if token.type == "fence":
            code += token.content.replace("\\\n", " ").splitlines()
        code += [child.content for child in token.children or () if child.type == "code_inline"]
    return code


@cache
def repository_paths():
    paths = (path for folder in FOLDERS for path in [ROOT / folder, *(ROOT / folder).rglob("*")])
    return [f"/{path.relative_to(ROOT).as_posix()}" for path in [*paths, *ROOT.glob("*.py")]]


@cache
def flags_by_command():
    """The flags of each command. `serve` passes the others on to `transformers serve`."""
    from transformers.cli.serve import Serve

    root = typer.main.get_command(app)
    flags = {
        name: {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
        for name, command in {**root.commands, "": root}.items()
    }
    flags["serve"] |= {"--" + name.replace("_", "-") for name in inspect.signature(Serve).parameters}
    return flags


@cache
def flags_in_scripts():
    """The flags of the benchmarks and the examples, taken together because some scripts share theirs."""
    scripts = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")]
    return {flag for script in scripts for flag in re.findall(r'"(--[\w-]+)"', script.read_text(encoding="utf-8"))}


def missing_paths(code):
    """The words that look like a file or a folder of the repository, or like the end of its path, and are none."""
    folders = {part for path in repository_paths() for part in path.split("/")[1:-1]} - {"transformers", "optimum"}
    for word in re.findall(r"(?<!\S)[\w.*/-]+(?!\S)", code):
        is_ours = word.endswith((".py", ".c", ".h")) or ("/" in word and word.split("/")[0] in folders)
        if is_ours and word not in FOREIGN_FILES and not matching(repository_paths(), f"*/{word.rstrip('/')}"):
            yield word


def missing_commands(code):
    """The commands, targets of make and flags in a piece of code that do not exist."""
    code = code.partition(" #")[0]
    flags = set(FLAG.findall(code))
    if found := re.search(r"(?:^|\| |cli )hf-quant (?P<rest>.*)|hf_quant_plugin\.cli (?P<module>.*)", code):
        rest = found["rest"] or found["module"]
        command = "" if rest.startswith(("-", "COMMAND")) else rest.split()[0]
        yield from set(FLAG.findall(rest)) - flags_by_command()[command] if command in flags_by_command() else [command]
    elif found := re.match(r"make ([a-z-]+)", code):
        if not re.search(f"(?m)^{found[1]}:", (ROOT / "Makefile").read_text()):
            yield found[0]
    elif re.search("python (benchmarks|examples)/", code):
        yield from flags - flags_in_scripts()
    elif code.startswith("--"):
        yield from flags - set().union(*flags_by_command().values()) - flags_in_scripts() - FOREIGN_FLAGS


def missing_arguments(code):
    """The keyword arguments in calls of the public functions that those do not take, and the unknown variables."""
    for name, arguments in re.findall(r"\b(HfQuantConfig|quantize_and_push|quantize|evaluate)\(([^()]*)\)", code):
        known = inspect.signature(getattr(hf_quant_plugin, name)).parameters
        yield from (f"{name}({word}=)" for word in re.findall(r"(\w+)=", arguments) if word not in known)
    for variable in re.findall(r"HF_QUANT_[A-Z_]+", code):
        if variable not in source_text():
            yield variable


@cache
def source_text():
    files = [*ROOT.glob("hf_quant_plugin/**/*.py"), ROOT / "Makefile", ROOT / "tests/conftest.py"]
    return "\n".join(path.read_text(encoding="utf-8") for path in files)


@each_page
@pytest.mark.parametrize("find_missing", [missing_paths, missing_commands, missing_arguments])
def test_what_a_page_names_exists(page, find_missing):
    assert [name for code in code_in(page) for name in find_missing(code)] == []


@pytest.mark.parametrize(
    ("find_missing", "code", "expected"),
    [
        (missing_paths, "pytest tests/hub/loopback.py tests/support/loopback.py", "tests/hub/loopback.py"),
        (missing_paths, "make/oneshot/ make/twoshot/ team/model", "make/twoshot/"),
        (missing_commands, "hf-quant quantise MODEL", "quantise"),
        (missing_commands, "hf-quant inspect MODEL --json --size 4GB", "--size"),
        (missing_commands, "torchrun --nproc-per-node 2 -m hf_quant_plugin.cli quantize M --sise 4GB", "--sise"),
        (missing_commands, "python benchmarks/speed.py --no-such-flag", "--no-such-flag"),
        (missing_commands, "--no-such-flag", "--no-such-flag"),
        (missing_commands, "make nothing", "make nothing"),
        (missing_arguments, 'HfQuantConfig(size="4GB", bytes=4)', "HfQuantConfig(bytes=)"),
        (missing_arguments, "HF_QUANT_NOTHING=1", "HF_QUANT_NOTHING"),
    ],
)
def test_a_wrong_name_is_found(find_missing, code, expected):
    assert list(find_missing(code)) == [expected]


def texts_in(node):
    """The strings in a syntax tree, other than docstrings. An f-string has an ellipsis in place of each value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_each_message_in_troubleshooting_is_in_the_source():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("hf_quant_plugin/**/*.py"))
    texts = "\n".join(text for tree in trees for text in texts_in(tree))
    page = (ROOT / "docs/guides/troubleshooting.md").read_text(encoding="utf-8")
    messages = re.findall(r"(?m)^\| `(.+?)` \|", page)
    assert len(messages) == len(re.findall(r"(?m)^\| (?!Message )", page))
    assert [message for message in messages if message.strip("… ") not in texts] == []


def test_the_page_on_kl_has_the_words_that_the_card_uses():
    page = (ROOT / "docs/concepts/kl.md").read_text(encoding="utf-8")
    bands = re.findall(r"(?m)^\| (?:Under|Up to) ([\d.]+) \| (.+?) \|", page)
    assert bands
    for limit, words in bands:
        below, above = (Quality(kl=float(limit) * factor, text="").closeness for factor in (0.99, 1.01))
        assert below == words.lower() != above


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder of the built site. The build is strict, so it fails on a dead link or anchor, or an unlisted page."""
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
def test_the_site_has_every_command_option_and_public_name(site):
    commands = (site / "reference/command-line.html").read_text(encoding="utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        section = commands.partition(f'<h2 id="{name}">')[2].partition("<h2")[0]
        assert section, name
        assert [
            flag for option in command.params for flag in option.opts if flag[0] == "-" and flag not in section
        ] == []

    api = (site / "reference/api.html").read_text(encoding="utf-8")
    assert [name for name in hf_quant_plugin.__all__ if f'id="hf_quant_plugin.{name}"' not in api] == []
    arguments = inspect.signature(hf_quant_plugin.quantize_and_push).parameters
    assert [name for name in arguments if f">{name}</code>" not in api] == []
