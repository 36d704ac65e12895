"""The command `hf-quant eval`, and the tables in which commands show a model's quality."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from hf_quant_plugin.cli import arguments
from hf_quant_plugin.cli.arguments import argument, flag, takes_options
from hf_quant_plugin.cli.output import hide_progress_bars, show, show_json, show_table
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.make.options.pushing import TaskOptions
from hf_quant_plugin.utils.wording import size_text

if TYPE_CHECKING:
    from hf_quant_plugin.checkpoint.quality import Quality

_BASE = "Base model"


@takes_options({TaskOptions: "Tasks"})
def evaluate(
    checkpoints: Annotated[
        list[str],
        argument("Folders, Hub ids or GGUF files (FILE.gguf, OWNER/NAME:Q4_K_M). Several are compared in one table."),
    ],
    base_model: Annotated[
        str | None,
        flag("The dense model to compare with. Default: the one that the reports or cards name.", metavar="MODEL"),
    ] = None,
    dataset: Annotated[
        str | None,
        flag("A file or Hub id to measure on. Default: built-in passages.", "--dataset", "-d", metavar="DATA"),
    ] = None,
    text_column: arguments.TextColumn = None,
    num_samples: Annotated[
        int | None, flag("The number of rows. Default: 16, or 128 with one result each.", metavar="N")
    ] = None,
    max_length: Annotated[int | None, flag("Rows are cut to this many tokens. Default: 512.", metavar="N")] = None,
    max_kl: Annotated[float | None, flag("Fail above this KL. Default: 1.", metavar="KL")] = None,
    device: arguments.Device = None,
    revision: arguments.SourceRevision = None,
    trust_remote_code: arguments.TrustCode = False,
    as_json: arguments.Json = False,
    quiet: arguments.Quiet = False,
    **task_options: Any,
) -> None:
    """Measure how closely one or several checkpoints follow their base model, by the measure that suits the task."""
    if twice := next((name for name in checkpoints if checkpoints.count(name) > 1), None):
        raise HfQuantError(f"{twice} is given twice; name each checkpoint once.")

    from hf_quant_plugin.checkpoint.quality import check_limit
    from hf_quant_plugin.make.evaluation.comparison import Comparison
    from hf_quant_plugin.make.evaluation.harness import Harness
    from hf_quant_plugin.make.options import Options

    check_limit(max_kl)
    if quiet:
        hide_progress_bars()
    amount: dict[str, Any] = {"num_samples": num_samples, "max_length": max_length}
    options = Options(dataset, text_column=text_column, **amount, device=device, progress=not quiet)
    harness = Harness(**task_options)
    comparison = Comparison(checkpoints, base_model, revision, {"trust_remote_code": trust_remote_code})
    qualities = dict(zip(checkpoints, comparison.run(options, harness, max_kl), strict=True))
    sizes = dict(zip(checkpoints, (source.weight_bytes for source in comparison.sources), strict=True))
    first = qualities[checkpoints[0]]
    if as_json:
        shown = [
            {"checkpoint": name, "file_bytes": sizes[name], "closeness": quality.closeness}
            | quality.model_dump(exclude={"digest"})
            for name, quality in qualities.items()
        ]
        show_json(shown if shown[1:] else shown[0])
    elif len(qualities) == 1:
        show_quality(first)
    else:
        base = comparison.base_source
        _show_comparison(qualities, sizes, None if base is None else base.weight_bytes)
    if first.base_model and not as_json:
        show(f"{_BASE}: {first.base_model}")
    faults = {name: quality.fault(max_kl) for name, quality in qualities.items()}
    if any(faults.values()):
        raise HfQuantError(" ".join(f"{name} failed its checks: {fault}." for name, fault in faults.items() if fault))


def show_quality(quality: "Quality") -> None:
    """Print one model's figures, and its scores on tasks if it has any."""
    show(quality)
    _show_task_scores({"Quantized": quality})


def _show_comparison(qualities: dict[str, "Quality"], sizes: dict[str, int], base_bytes: int | None) -> None:
    """Print a table with a row for the base model and for each model, in the order in which they were given."""
    rows: dict[str, dict[str, str]] = {}
    for name, quality in qualities.items():
        figures = {title[0].upper() + title[1:]: value for title, value in quality.figures()}
        rows[name] = {"Closeness": quality.closeness or "", "Size": size_text(sizes[name]), **figures}
        rows[name] |= _perplexity(quality.perplexity)
    titles = list(dict.fromkeys(title for row in rows.values() for title in row))
    table = [[name, *(row.get(title, "") for title in titles)] for name, row in rows.items()]
    first = next(iter(qualities.values()))
    if base_bytes is not None:
        base = {"Size": size_text(base_bytes), **_perplexity(first.base_perplexity)}
        table.insert(0, [_BASE, *(base.get(title, "") for title in titles)])
    show_table(["Model", *titles], table, numbers_from=2)
    show(f"Measured on {first.extent}.")
    _show_task_scores(qualities)


def _perplexity(value: float | None) -> dict[str, str]:
    return {} if value is None else {"Perplexity": f"{value:.2f}"}


def _show_task_scores(qualities: dict[str, "Quality"]) -> None:
    """Print a table with each model's score for each metric of each task, below the base model's."""
    rows: dict[str, list[Sequence[str]]] = {}
    for name, quality in qualities.items():
        for score in quality.task_scores:
            base = [] if score.base_value is None else [(_BASE, score.base_text, "")]
            title = f"{score.task}, {score.metric} ({score.questions:,} questions)"
            rows.setdefault(title, [*base]).append((name, score.text, score.recovery_text))
    if rows:
        table = [("" if index else title, *row) for title, group in rows.items() for index, row in enumerate(group)]
        show("")
        show_table(["Task", "Model", "Score ± standard error", "Recovery"], table, numbers_from=2)
