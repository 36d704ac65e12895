"""Reading whatever a user passes as `dataset` as a stream of records. Only as much is read as is used."""

import itertools
import os
import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.hub_datasets import stream_from_hub, undecoded
from hf_quant_plugin.make.data.media import kind_of
from hf_quant_plugin.make.data.media_folder import read_media_folder
from hf_quant_plugin.make.data.tables import rows_of, rows_of_frame
from hf_quant_plugin.make.data.text_files import read_text_file, suffix_of
from hf_quant_plugin.utils.wording import hub_id

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md", ".text")
#: Shuffling draws from this many records at the start of a stream.
_SHUFFLE_WINDOW = 10_000


def describe(dataset: Any) -> tuple[Literal["hub", "file", "memory", "general"], str | None]:
    """The kind of place that the data comes from, and its Hub id or file name."""
    if dataset is None:
        return "general", None
    if not isinstance(dataset, str | os.PathLike):
        return "memory", None
    return ("hub", str(dataset)) if _is_hub_name(dataset) else ("file", Path(dataset).name)


def _is_hub_name(dataset: Any) -> bool:
    is_file_name = str(dataset).lower().removesuffix(".gz").endswith(_SUFFIXES) or kind_of(dataset)
    return isinstance(dataset, str) and not is_file_name and hub_id(dataset.partition(":")[0]) is not None


def records(
    dataset: Any, notes: list[str], seed: int | None = None, modalities: Collection[str] = ("text",)
) -> Iterator[Any]:
    """The data's records in order, or shuffled if there is a `seed`, for a model that reads these `modalities`."""
    if isinstance(dataset, str | os.PathLike):
        path = Path(dataset).expanduser()
        dataset = stream_from_hub(str(dataset)) if _is_hub_name(dataset) else _from_path(path, notes, modalities)
    dataset = rows_of_frame(dataset)
    if isinstance(dataset, Mapping):
        dataset = rows_of(dataset)
    dataset = undecoded(dataset)
    if isinstance(dataset, Tensor) and dataset.dim() == 1:
        dataset = [dataset]
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        raise DataError(f"A dataset is a Hub id, a file, a Dataset or a list of rows, not a {type(dataset).__name__}.")
    if seed is None:
        return iter(dataset)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        dataset = list(itertools.islice(dataset, _SHUFFLE_WINDOW))
    return (dataset[index] for index in random.Random(seed).sample(range(len(dataset)), len(dataset)))


def _from_path(path: Path, notes: list[str], modalities: Collection[str]) -> Any:
    """The records of a local file or folder."""
    if not path.exists():
        raise DataError(f"The data file {path} does not exist. Check the path.")
    suffix = suffix_of(path)
    if path.is_dir() and (rows := read_media_folder(path, modalities, notes)) is not None:
        return rows
    if kind_of(path) and path.is_file():
        return [path.resolve()]
    if path.is_dir() or suffix == ".parquet":
        return _from_arrow(path)
    if suffix not in _SUFFIXES:
        raise DataError(f"The kind of {path} is unknown; its name must end in one of {', '.join(_SUFFIXES)}.")
    return read_text_file(path, suffix, notes)


def folder_of(dataset: Any) -> Path | None:
    """The folder from which the data's relative paths start.

    The result is None for a data set from the Hub, whose paths are not to be trusted.
    """
    if not isinstance(dataset, str | os.PathLike):
        return Path()
    if _is_hub_name(dataset):
        return None
    path = Path(dataset).expanduser()
    return path if path.is_dir() else path.parent


def _from_arrow(path: Path) -> Any:
    """The data set in a Parquet file or in a folder, as `datasets` reads it."""
    import datasets

    try:
        if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(str(path))
        if path.is_dir():
            return datasets.load_dataset(str(path), streaming=True)
        return datasets.IterableDataset.from_parquet(str(path))
    except Exception as error:
        raise DataError(f"{path} cannot be read as a data set ({str(error).strip()[:200]}). Check the file.") from error
