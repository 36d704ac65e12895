"""Reading a folder of images or audio, with the tables and captions that describe them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.columns import KNOWN_COLUMNS
from hf_quant_plugin.make.data.media import kind_of
from hf_quant_plugin.make.data.text_files import read_text_file, suffix_of
from hf_quant_plugin.utils.wording import some

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_ARROW = (".parquet", ".arrow")
#: This many rows decide what a table is about.
_SAMPLE_ROWS = 32


def read_media_folder(folder: Path, modalities: Collection[str], notes: list[str]) -> list[Any] | None:
    """The records of a folder, for a model that reads these `modalities`: "image", "audio" and "text".

    Every image and clip gives a record, with its row of a table or with the caption beside it. A table of text that
    names none of them follows. All other files are counted in `notes`. None means that the folder is a data set for
    `datasets` to read: it has no such media, or Parquet or Arrow files that are larger than they are.
    """
    files = _visible_files(folder)
    media = [path for path in files if kind_of(path) in modalities]
    if not media:
        return None
    if _total_bytes([path for path in files if suffix_of(path) in _ARROW]) > _total_bytes(media):
        _note_passed_over(media, notes)
        return None

    index, used = _MediaIndex(folder, media), set(media)
    listed: list[Any] = []
    texts: list[Any] = []
    for table in _tables(files):
        rows = _rows_of_table(table, notes)
        try:
            sample = list(islice(rows, _SAMPLE_ROWS))
        except DataError:
            if _is_metadata(table):
                raise
            continue
        if (described := index.describe(table, sample, rows)) is not None:
            listed += described
            used.add(table)
        elif "text" in modalities and sample and all(map(_has_text, sample)):
            texts += chain(sample, rows)
            used.add(table)

    captions = {str(path).lower(): path for path in files if suffix_of(path) == ".txt"}
    unlisted = []
    for path in media:
        if path not in index.named:
            beside = captions.get(str(path.with_suffix(".txt")).lower()) or captions.get(f"{path}.txt".lower())
            text = "\n".join(read_text_file(beside, ".txt", notes)) if beside else None
            unlisted.append({"file_name": path, "text": text})
            used.add(beside or path)
    if listed and unlisted:
        notes.append(f"The data folder's tables have no row for {len(unlisted):,} of its {len(media):,} media files.")
    if texts:
        notes.append(f"The data folder also has {len(texts):,} rows of plain text, which follow its images and audio.")
    _note_passed_over([path for path in files if path not in used], notes)
    return [*listed, *unlisted, *texts]


class _MediaIndex:
    """Finds the media files that a table names, by path, by file name, or by file name without its suffix."""

    def __init__(self, folder: Path, media: list[Path]) -> None:
        self._folder, self._media = folder.absolute(), set(media)
        self._by_name = _unique([(path.name.lower(), path) for path in media])
        self._by_stem = _unique([(path.stem.lower(), path) for path in media])
        #: The files that the tables have named so far.
        self.named: set[Path] = set()

    def describe(self, table: Path, sample: list[Any], rest: Iterator[Any]) -> list[Any] | None:
        """The table's rows with paths in place of the names of media. None if its first rows name no media."""
        if len(sample) == 1 and isinstance(sample[0], Mapping) and any(self._find(key, table) for key in sample[0]):
            sample = [{"file_name": name, "text": text} for name, text in sample[0].items()]
        resolved = [self._with_paths(row, table) for row in sample]
        if resolved != sample:
            return [*resolved, *(self._with_paths(row, table) for row in rest)]
        if (column := self._column_of_stems(table, sample)) is not None:
            return [self._with_stem_resolved(row, column) for row in chain(sample, rest)]
        return None

    def _find(self, name: Any, table: Path) -> Path | None:
        if not isinstance(name, str) or kind_of(name) is None:
            return None
        relative = PurePosixPath(name.strip().replace("\\", "/"))
        exact = (path for path in (table.parent / relative, self._folder / relative) if path in self._media)
        found = next(exact, None)
        if found is None and not (table.parent / relative).exists() and "://" not in name:
            return self._by_name.get(relative.name.lower())
        return found

    def _with_paths(self, value: Any, table: Path) -> Any:
        if isinstance(value, Mapping):
            return {key: item if _is_text(key, item) else self._with_paths(item, table) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_paths(item, table) for item in value]
        if (path := self._find(value, table)) is None:
            return value
        self.named.add(path)
        return path

    def _column_of_stems(self, table: Path, sample: list[Any]) -> str | None:
        """The column of a table of transcripts or captions that holds file names without their suffix."""
        if not sample or not all(isinstance(row, Mapping) for row in sample):
            return None
        if not (_is_metadata(table) or _has_text(sample[0])):
            return None
        for column in sample[0]:
            if all(str(row.get(column)).strip().lower() in self._by_stem for row in sample):
                return str(column)
        return None

    def _with_stem_resolved(self, row: Any, column: str) -> Any:
        stem = str(row.get(column)).strip().lower() if isinstance(row, Mapping) else ""
        if stem not in self._by_stem:
            raise DataError(f"A table in the data folder names {stem!r:.80}, but no such file is there. Correct it.")
        self.named.add(self._by_stem[stem])
        return {**row, column: self._by_stem[stem]}


def _unique(pairs: list[tuple[str, Path]]) -> dict[str, Path]:
    """The paths by their keys, without the keys that several paths share."""
    counts = Counter(key for key, _ in pairs)
    return {key: path for key, path in pairs if counts[key] == 1}


def _visible_files(folder: Path) -> list[Path]:
    paths = sorted(folder.absolute().rglob("*"))
    hidden = {path for path in paths if any(part.startswith(".") for part in path.relative_to(folder.absolute()).parts)}
    return [path for path in paths if path not in hidden and path.is_file()]


def _total_bytes(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files if not _is_metadata(path))


def _is_metadata(path: Path) -> bool:
    return path.name.lower().startswith("metadata.")


def _tables(files: list[Path]) -> list[Path]:
    """The tables to consider. Files called `metadata` are the only ones if there are any, as in `datasets`."""
    tables = [path for path in files if suffix_of(path) in _TABLES]
    return [path for path in tables if _is_metadata(path)] or tables


def _rows_of_table(path: Path, notes: list[str]) -> Iterator[Any]:
    if suffix_of(path) != ".parquet":
        yield from read_text_file(path, suffix_of(path), notes)
        return
    import datasets

    try:
        yield from datasets.IterableDataset.from_parquet(str(path))
    except (ValueError, OSError) as error:
        raise DataError(f"{path} cannot be read ({error!s:.200}). Check the file.") from None


def _is_text(column: Any, value: Any) -> bool:
    return isinstance(value, str) and str(column).strip().lower() in KNOWN_COLUMNS


def _has_text(row: Any) -> bool:
    """Whether the row has a column with one of the usual names for text or chats."""
    return isinstance(row, Mapping) and any(str(column).strip().lower() in KNOWN_COLUMNS for column in row)


def _note_passed_over(files: list[Path], notes: list[str]) -> None:
    """Count the unused files by suffix. Notes are published with the model, so they name no file."""
    if not files:
        return
    counts = Counter(suffix_of(path)[:12] or "without a suffix" for path in files)
    kinds = some((f"{count:,} {suffix}" for suffix, count in counts.most_common()), 8)
    notes.append(
        f"{len(files):,} files of the data folder were passed over ({kinds}): they are neither media that can be "
        "decoded for this model, nor tables or captions that describe such media."
    )
