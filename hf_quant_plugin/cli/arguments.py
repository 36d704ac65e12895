"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option


def _option(panel: str | None, help: str, *names: str, **more: Any) -> Any:
    # Left alone, a flag is shown as if it took a value of type bool.
    more.setdefault("metavar", " ")
    return Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


def calibration(help: str, *names: str, **more: Any) -> Any:
    return _option("Calibration", help, *names, **more)


def choosing(help: str, *names: str, **more: Any) -> Any:
    return _option("Without a recipe file", help, *names, **more)


def checking(help: str, *names: str, **more: Any) -> Any:
    return _option("Checks", help, *names, **more)


def pushing(help: str, *names: str, **more: Any) -> Any:
    return _option("Push", help, *names, **more)


def general(help: str, *names: str, **more: Any) -> Any:
    return _option(None, help, *names, **more)


def argument(help: str, **more: Any) -> Any:
    return Argument(help=help, show_default=False, **more)


Checkpoint = Annotated[str, argument("A folder or a Hub id.")]
Output = Annotated[Path, general("The folder to write.", "--output", "-o", metavar="DIR")]
Overwrite = Annotated[bool, general("Replace an earlier result in the output. Your own files stay.", "--overwrite")]
Json = Annotated[bool, general("Print the result as JSON.", "--json")]
Quiet = Annotated[bool, general("Show no progress.", "--quiet", "-q")]
Device = Annotated[str | None, general("Where to compute, such as cpu or cuda:0.", metavar="DEVICE")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    general("float32, bfloat16 or float16. Default: auto.", "--dtype", metavar="DTYPE"),
]
TrustCode = Annotated[bool, general("Run the Python code that comes with the model.", "--trust-remote-code")]
SourceRevision = Annotated[str | None, general("The branch, tag or commit to read.", metavar="REVISION")]
BaseModel = Annotated[str | None, general("The dense model that the checkpoint was made from.", metavar="MODEL")]

TextColumn = Annotated[str | None, general("The column of the data to read. Default: it is found.", metavar="NAME")]
EvalDataset = Annotated[str | None, checking("A file or Hub id of text to measure quality on.", metavar="DATA")]
MaxKl = Annotated[
    float | None, checking("Fail above this KL from the base model. Default: 1. No limit: inf.", metavar="KL")
]

Private = Annotated[
    bool | None,
    pushing(
        "Who may see the repository. Default: private if the model comes from a private one.", "--private/--public"
    ),
]
Branch = Annotated[str | None, pushing("The branch to commit to. It is created if need be.", metavar="BRANCH")]
CreatePr = Annotated[bool, pushing("Open a pull request.", "--create-pr")]
CommitMessage = Annotated[str | None, pushing("The commit's subject.", metavar="TEXT")]
