"""The report of a quantization run. It is stored beside the weights, so it holds no local name, token or text."""

import hashlib
import re
from collections import Counter
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hf_quant_plugin._version import __version__
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import replace_file
from hf_quant_plugin.utils.wording import size_text

REPORT_FILE = "hf_quant_report.json"
RECIPE_FILE = "recipe.yaml"
CONVERSION_FILE = "hf_quant_conversion.json"
#: A folder with one of these was written by this package.
RECORDS = (REPORT_FILE, CONVERSION_FILE)
FOLD_COMMAND = "hf-quant convert ADAPTER --base-model FOLDED --output DIR"
FOLD_ADVICE = (
    "In vLLM and llama.cpp, an adapter of the dense model is wrong on this one until it is rescaled. "
    f"With this model's folder as FOLDED, run: {FOLD_COMMAND}"
)


def method_title(modifier: str) -> str:
    """The name by which messages and cards call the method of a recipe's modifier, such as "GPTQ"."""
    return "rounding to nearest" if modifier == "QuantizationModifier" else modifier.removesuffix("Modifier")


def _versions() -> dict[str, str]:
    versions = {"hf-quant-plugin": __version__}
    for package in ("torch", "transformers"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            versions[package] = "unknown"
    return versions


class _Record(BaseModel):
    """The base of the report's classes. It keeps unknown keys, so that those of other releases are not lost."""

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="strings")


class DataReport(_Record):
    """The part of a report that describes the calibration data, without any of its text."""

    #: Without a data set, the rows are the package's general text, or else text that the model wrote itself.
    source: Literal["hub", "file", "memory", "general", "self-written"]
    #: The Hub id, or the file's name without its folder. A file's name is not stored.
    name: str | None = None
    #: A digest that is stored in place of a file's name, so that `is_named` still recognises the file.
    name_digest: str | None = None
    #: The column, if the user named one.
    text_column: str | None = None
    rows: int
    #: How many of the rows are general text that was added to a data set.
    general_rows: int = 0
    tokens: int
    max_length: int
    shuffle: bool = False
    #: SHA-256 of the batches.
    digest: str

    @property
    def own_rows(self) -> int:
        """The number of rows that came from `source`."""
        return self.rows - self.general_rows

    def is_named(self, name: str) -> bool:
        """Whether the data was read from a file or a Hub id of this name."""
        return name == self.name or self._digest_of(name) == self.name_digest

    def _digest_of(self, name: str) -> str:
        return hashlib.sha256(f"{self.digest} {name!a}".encode()).hexdigest()


class LayerReport(_Record):
    """The part of a report that says how one layer was quantized, and with what error."""

    name: str
    scheme: str
    method: str
    #: Relative L2 change of the layer's output on its calibration inputs, or else of its weight.
    error: float
    measured_on: Literal["output", "weight"]


class Report(_Record):
    """The outcome of quantizing a model. `print` it for a summary."""

    format_version: Literal[1] = 1
    versions: dict[str, str] = Field(default_factory=_versions)
    #: The Hub id of the model that was quantized, if it came from the Hub.
    base_model: str | None = None
    base_revision: str | None = None
    base_subfolder: str | None = None
    base_variant: str | None = None
    #: Whether the base is an adapter, and the Hub id of the model that it was merged into.
    merged_adapter: bool = False
    merged_into: str | None = None
    merged_into_revision: str | None = None
    #: The other Hub repositories that the weights come from. A push is private if any of them is.
    made_from: list[str] = []
    #: Whether the weights were changed after loading, so that the checkpoint they came from is not the base.
    weights_changed: bool = False
    preset: str | None = None
    #: The named mix of types, such as Q4_K_M, whose size the weights were fitted to.
    mix: str | None = None
    modifiers: list[str] = []
    group_size: int | None = None
    #: The dtype that the model was cast to, if it was cast.
    dtype: str | None = None
    seed: int = 0
    data: DataReport | None = None
    #: The name, the scheme, the method and the error of each quantized layer.
    layers: list[LayerReport] = []
    folds: int = 0
    #: Relative L2 change of the float32 model's output through all folds together.
    smoothing_error: float | None = None
    #: Remarks on what the run chose, such as the group size.
    notes: list[str] = []
    #: Each case in which the run took a slower or less accurate path than was asked for.
    fallbacks: list[str] = []
    #: The size of the weights before the run.
    bytes_before: int = 0
    #: The size of the weights after the run.
    bytes_after: int = 0
    seconds: float = 0.0
    #: The fields of `Quality`, if the model was measured.
    quality: dict[str, Any] | None = None
    #: SHA-256 of each auxiliary file that was written with the weights. A file that differs is the user's.
    copied_files: dict[str, str] | None = None
    #: The name, the size and the quality figures of each GGUF file, in a repository of such files.
    gguf_files: list[dict[str, Any]] = []

    def without_local_names(self) -> Self:
        """A copy of the report that names none of the user's files, even if an earlier release wrote their names."""
        report = self.model_copy(deep=True)
        if (data := report.data) is not None and data.source == "file" and data.name is not None:
            start = re.compile(f"^{re.escape(data.name)}(?= )")
            report.notes = [start.sub("The data", note) for note in report.notes]
            data.name_digest = data._digest_of(data.name)
            data.name = None
        if report.quality and isinstance(text := report.quality.get("text"), str):
            report.quality["text"] = re.sub("(?s)^the file .*?(?= that calibration |$)", "a local file", text)
        report.notes = [re.sub("^The source, [^/]*, (?=was already)", "The source ", note) for note in report.notes]
        return report

    def save(self, folder: str | Path) -> None:
        """Write the report into a folder, without the names of local files."""
        replace_file(Path(folder) / REPORT_FILE, self.without_local_names().model_dump_json(indent=1))

    @classmethod
    def load(cls, folder: str | Path) -> "Report":
        """The report that is stored in a folder. A damaged one raises CheckpointError."""
        path = Path(folder) / REPORT_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise CheckpointError(
                f"{path} is damaged or from a later release ({cause}); upgrade or remove it."
            ) from None

    def __str__(self) -> str:
        kinds = Counter((layer.scheme, method_title(layer.method)) for layer in self.layers)
        lines = [
            f"Quantized {count} layer{'' if count == 1 else 's'} to {scheme} with {method}."
            for (scheme, method), count in kinds.items()
        ]
        if len(kinds) > 4:
            grids = Counter(layer.scheme.split()[0] for layer in self.layers)
            counts = ", ".join(f"{count} to {grid}" for grid, count in sorted(grids.items()))
            lines = [f"Quantized {len(self.layers)} layers: {counts}."]
        if self.folds:
            lines.append(f"Folded {self.folds} scales; the float32 output moved by {self.smoothing_error:.0e}.")
            lines.append(FOLD_ADVICE)
        if data := self.data:
            origin = "general text" if data.source == "general" else data.name or data.source
            lines.append(f"Calibrated on {data.tokens:,} tokens in {data.rows} rows ({origin}).")
        if self.layers:
            worst = max(self.layers, key=lambda layer: layer.error)
            mean = sum(layer.error for layer in self.layers) / len(self.layers)
            lines.append(f"Layer error: {mean:.1%} on average, at most {worst.error:.1%} ({worst.name}).")
        lines.append(f"Size: {size_text(self.bytes_before)} to {size_text(self.bytes_after)}.")
        lines[-1] += f" Time: {self.seconds:,.0f} s."
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(lines + [f"Fallback: {fallback}" for fallback in self.fallbacks])
