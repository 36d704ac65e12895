"""Whatever a user passes as `dataset`, as a stream of records. Only as much is read as is used."""

import csv
import gzip
import itertools
import json
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal

from torch import Tensor

from hf_quant_plugin.data.columns import KNOWN_COLUMNS
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.utils.encoding import GUESSED_ENCODING, sniff_encoding
from hf_quant_plugin.utils.text import hub_id

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md", ".text")
#: Shuffling draws from this many records at the start of a stream.
_SHUFFLE_WINDOW = 10_000
_TITLE_LINES = 8


def describe(dataset: Any) -> tuple[Literal["hub", "file", "memory", "self-written"], str | None]:
    """Where the data is from, in words that may be published."""
    if dataset is None:
        return "self-written", None
    if not isinstance(dataset, str | os.PathLike):
        return "memory", None
    return ("hub", str(dataset)) if _is_hub_name(dataset) else ("file", Path(dataset).name)


def _is_hub_name(dataset: Any) -> bool:
    is_file_name = str(dataset).lower().removesuffix(".gz").endswith(_SUFFIXES)
    return isinstance(dataset, str) and not is_file_name and hub_id(dataset.partition(":")[0]) is not None


def records(dataset: Any, notes: list[str], seed: int | None = None) -> Iterator[Any]:
    """In order, or shuffled if there is a `seed`."""
    if isinstance(dataset, str | os.PathLike):
        dataset = _from_hub(str(dataset)) if _is_hub_name(dataset) else _from_path(Path(dataset).expanduser(), notes)
    if isinstance(dataset, Mapping):
        dataset = _from_mapping(dataset)
    if isinstance(dataset, Tensor) and dataset.dim() == 1:
        dataset = [dataset]
    if not isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__"):
        raise DataError(f"A dataset is a Hub id, a file, a Dataset or a list of rows, not a {type(dataset).__name__}.")
    if seed is None:
        return iter(dataset)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        dataset = list(itertools.islice(dataset, _SHUFFLE_WINDOW))
    return (dataset[index] for index in random.Random(seed).sample(range(len(dataset)), len(dataset)))


def _from_mapping(data: Mapping[str, Any]) -> Any:
    """Splits of a data set, columns of equal length, or one batch of tensors."""
    if data and all(isinstance(value, Tensor) for value in data.values()):
        return [data]
    if splits := [name for name in data if str(name).startswith(("train", "calib"))]:
        return data[splits[0]]
    columns = {key: value for key, value in data.items() if isinstance(value, list)}
    if columns and len(set(map(len, columns.values()))) == 1 and not KNOWN_COLUMNS.isdisjoint(columns):
        first = next(iter(columns.values()))
        is_one_chat = bool(first) and isinstance(first[0], Mapping) and len(columns) == 1
        return (
            [data]
            if is_one_chat
            else [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        )
    lists = [value for value in data.values() if isinstance(value, Iterable) and not isinstance(value, str | Mapping)]
    return lists[0] if lists and KNOWN_COLUMNS.isdisjoint(data) else [data]


def _from_hub(name: str) -> Any:
    """`org/name`, `org/name:config` or `org/name:config:split`."""
    import datasets

    repo, config, split = [*name.split(":", 2), "", ""][:3]
    try:
        return datasets.load_dataset(repo, config or None, split=split or None, streaming=True)
    except Exception as error:  # The library and the Hub client raise many kinds.
        raise DataError(
            f"{name!r} is not a file, and cannot be loaded from the Hub ({str(error).strip()[:300]}). "
            "Check the path, or the id, which may be 'org/name:config:split'."
        ) from error


def _from_path(path: Path, notes: list[str]) -> Any:
    if not path.exists():
        raise DataError(f"The data file {path} does not exist. Check the path.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() or suffix == ".parquet":
        return _from_arrow(path)
    if suffix not in _SUFFIXES:
        raise DataError(f"The kind of {path} is unknown; its name must end in one of {', '.join(_SUFFIXES)}.")
    return _from_text(path, suffix, notes)


def _from_arrow(path: Path) -> Any:
    import datasets

    try:
        if any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
            return datasets.load_from_disk(str(path))
        if path.is_dir():
            return datasets.load_dataset(str(path), streaming=True)
        return datasets.IterableDataset.from_parquet(str(path))
    except Exception as error:
        raise DataError(f"{path} cannot be read as a data set ({str(error).strip()[:200]}). Check the file.") from error


def _from_text(path: Path, suffix: str, notes: list[str]) -> Iterator[Any]:
    # These are read here because `datasets` takes them for UTF-8 with commas, and needs one type per column.
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            encoding = sniff_encoding(file.read(1 << 24))
        if encoding == GUESSED_ENCODING:
            notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
        with opener(path, "rt", encoding=encoding, newline="" if suffix in (".csv", ".tsv") else None) as file:
            if suffix in (".csv", ".tsv"):
                yield from _table(file, path, suffix)
            elif "json" in suffix:
                yield from _json(file, path)
            else:
                yield from (line.removesuffix("\n") for line in file)
    except (OSError, EOFError, csv.Error) as error:
        raise DataError(
            f"{path} cannot be read ({getattr(error, 'strerror', None) or error}). Check the file."
        ) from None
    except UnicodeError:
        raise DataError(f"{path} is not text in a known encoding; save it as UTF-8.") from None


def _json(file: IO[str], path: Path) -> Iterator[Any]:
    """One value per line, or values that span lines, or one array."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    for count, (number, line) in enumerate(lines):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            if count:
                raise DataError(f"Line {number} of {path} is not JSON ({error}). Correct or remove it.") from None
            break
        if not count and path.suffix.lower() == ".json" and not isinstance(value, str):
            break
        yield value
    else:
        return
    file.seek(0)
    text, decoder, values, position = file.read().strip(), json.JSONDecoder(), [], 0
    try:
        while position < len(text):
            value, end = decoder.raw_decode(text, position)
            values.append(value)
            position = json.decoder.WHITESPACE.match(text, end).end()  # type: ignore[attr-defined]
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON ({error}). Correct it.") from None
    whole = values[0] if len(values) == 1 else values
    yield from _from_mapping(whole) if isinstance(whole, dict) else whole if isinstance(whole, list) else [whole]


def _is_header(line: str) -> bool:
    cells = [cell.strip(' "\r\n').lower() for cell in re.split("[,;\t|]", line)]
    return not KNOWN_COLUMNS.isdisjoint(cells) and all(len(cell.split()) <= 3 for cell in cells)


def _table(file: IO[str], path: Path, suffix: str) -> Iterator[dict[str, str]]:
    top = list(itertools.islice(itertools.dropwhile(lambda line: not line.strip(), file), _TITLE_LINES))
    # Titles and comments may stand above the header, which a known column name gives away.
    start = next((index for index, line in enumerate(top) if _is_header(line)), 0)
    header, lines = "".join(top[start : start + 1]), itertools.chain(top[start + 1 :], file)
    delimiter = max("\t,;|" if suffix == ".tsv" else ",;\t|", key=header.count)
    if header.lower().startswith("sep=") and len(header.strip("\r\n")) == 5:  # Excel's hint
        delimiter, header = header[4], next(lines, "")
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 30))
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=True)
    names = [name.strip() for name in next(reader, [])]
    for row in reader:
        if len(names) == 1:  # commas in the text need no quotes then
            row = [(", " if delimiter == "," else delimiter).join(row)]
        if any(row[len(names) :]):
            raise DataError(
                f"Line {start + reader.line_num} of {path} has more fields than the header. Quote the text."
            )
        yield dict(zip(names, row, strict=False))
