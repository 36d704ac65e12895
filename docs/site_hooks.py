"""MkDocs hooks that add the pages at the repository's root to the site, and fill in the tables of options."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer
from mkdocs.structure.files import File, Files

from hf_quant_plugin.cli import app
from hf_quant_plugin.make.options import options_in, pushing, quantizing

ROOT = Path(__file__).resolve().parents[1]
#: The site's name for each page that lies outside docs/.
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: Any) -> None:
    """Add the root pages to the site's files."""
    for path, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """A page's text with its placeholders filled in, and with links that lead to the site's names for the files."""
    markdown = re.sub(r"<!-- command: (\S+) -->", lambda found: command_reference(found[1]), markdown)
    markdown = re.sub(r"<!-- options: (.+) -->", lambda found: option_reference(found[1].split()), markdown)
    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", lambda found: site_link(found[0], page.file), markdown)


def site_link(link: str, source: File) -> str:
    """The link within the site for a link that is right within the repository."""
    path = (Path(source.abs_src_path).parent / link).resolve().relative_to(ROOT).as_posix()
    return posixpath.relpath(ROOT_PAGES.get(path, path.removeprefix("docs/")), posixpath.dirname(source.src_uri) or ".")


def command_reference(name: str) -> str:
    """A command's description and usage, and a table of options for each panel of its `--help`."""
    command = typer.main.get_command(app).commands[name]
    usage = ["hf-quant", name]
    panels = defaultdict(list)
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            label = (parameter.metavar or parameter.name).upper()
            usage.append(label)
            panels["Argument"].append((name_cell([label]), parameter.help))
        elif not parameter.hidden:
            flags = sorted(parameter.opts, key=len) + parameter.secondary_opts
            flags[-1] = f"{flags[-1]} {parameter.metavar or ''}".strip()
            panels[parameter.rich_help_panel or "Option"].append((name_cell(flags), parameter.help))
    tables = [table(title, rows) for title, rows in panels.items()]
    return "\n\n".join([command.help, f"```text\n{' '.join(usage)} [OPTIONS]\n```", *tables])


def option_reference(group_names: Iterable[str]) -> str:
    """A table of the keyword arguments that these groups of options declare."""
    groups = vars(quantizing) | vars(pushing)
    options = [option for name in group_names for option in options_in(groups[name]).values()]
    return table("Argument", [(name_cell([option.name]), f"{option.help} {option.details}") for option in options])


def name_cell(names: Iterable[str]) -> str:
    """The Markdown for the spellings of an option. The site's style sheet keeps each on one line."""
    return ", ".join(f"`{name}`{{.option}}" for name in names)


def table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    """A Markdown table of names and their descriptions."""
    lines = [f"| {name} | {text.replace('|', '&#124;')} |" for name, text in rows]
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *lines])
