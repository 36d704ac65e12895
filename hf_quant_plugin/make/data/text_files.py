"""Reading the records of a plain text, JSON or CSV file, as they are used.

`datasets` and pandas do not serve here: they parse in blocks, need one type per column, and bound no row's length.
"""

import csv
import gzip
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, Any

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.columns import KNOWN_COLUMNS
from hf_quant_plugin.make.data.tables import rows_of
from hf_quant_plugin.utils.encoding import decoded

#: The most characters in a row, and in a line of a .json file, which may hold every row.
MAX_ROW, MAX_JSON_LINE = 32 << 20, 256 << 20
_SAMPLE_BYTES = 16 << 20
_TITLE_LINES = 8
_NO_DELIMITER = "\x1f"
_Lines = Iterator[tuple[int, str]]


def suffix_of(path: Path) -> str:
    """The suffix that tells a file's kind: in lower case, and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_file(path: Path, suffix: str, notes: list[str]) -> Iterator[Any]:
    """The lines, JSON values or table rows of a file of the kind that `suffix` names."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    is_table = suffix in (".csv", ".tsv")
    try:
        with opener(path, "rb") as file:
            match = decoded(_sample(file))
        if match is None:
            raise UnicodeError
        encoding = match.encoding.replace("utf_8", "utf_8_sig")  # This codec drops a byte-order mark.
        if encoding == "cp1252":
            _note("A data file is not UTF-8, and was read as Windows-1252.", notes)
        with opener(path, "rt", encoding=encoding, newline="" if is_table else None) as file:
            lines = _lines(file, path, MAX_JSON_LINE if suffix == ".json" else MAX_ROW)
            if is_table:
                yield from _table(lines, path, suffix, notes)
            elif "json" in suffix:
                yield from _json(lines, path, suffix)
            else:
                yield from (line.removesuffix("\n") for _, line in lines)
    except (OSError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read ({reason}). Check the file.") from None
    except MemoryError:
        raise DataError(f"{path} is one document, which does not fit in memory. Put one row on each line.") from None
    except UnicodeError:
        raise DataError(f"{path} is not text in a known encoding; save it as UTF-8.") from None


def _sample(file: IO[bytes]) -> bytes:
    """The start of a file, cut between two characters so that it can be decoded.

    The cut comes before neither a UTF-8 continuation byte nor a UTF-16 low surrogate.
    """
    head = file.read(_SAMPLE_BYTES)
    ends = range(len(head) - 4, 0, -4) if len(head) == _SAMPLE_BYTES else ()
    return head[
        : next((end for end in ends if not re.match(rb"(?s)[\x80-\xbf]|.?[\xdc-\xdf]", head[end : end + 2])), None)
    ]


def _lines(file: IO[str], path: Path, limit: int) -> _Lines:
    """The lines of a file with their numbers. A line of more than `limit` characters raises DataError."""
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise DataError(f"Line {number} of {path} is longer than {limit:,} characters. Put one row on each line.")
        yield number, line


def _json(lines: _Lines, path: Path, suffix: str) -> Iterator[Any]:
    """The records of a JSON file, which has one value on each line or else is one document that is read whole."""
    filled = ((number, line) for number, line in lines if line.strip())
    top = list(islice(filled, 2))
    if suffix == ".json" and len(top) == 1:
        yield from _document(iter(top), path)
        return
    for number, line in (rest := chain(top, filled)):
        try:
            yield json.loads(line)
        except (ValueError, RecursionError) as error:
            if number != top[0][0] and suffix != ".json":
                raise DataError(f"Line {number} of {path} is not JSON ({error}). Correct or remove it.") from None
            yield from _document(chain([(number, line)], rest), path)
            return


def _document(lines: _Lines, path: Path) -> Any:
    """The rows of a JSON document: an array, an object, or a series of values that span lines."""
    numbered, values, position = list(lines), [], 0
    text, decoder = "".join(line for _, line in numbered).strip(), json.JSONDecoder()
    try:
        while position < len(text):
            value, end = decoder.raw_decode(text, position)
            values.append(value)
            position = json.decoder.WHITESPACE.match(text, end).end()  # type: ignore[attr-defined]
    except (ValueError, RecursionError) as error:
        number, reason = numbered[getattr(error, "lineno", 1) - 1][0], getattr(error, "msg", error)
        column = getattr(error, "colno", 1)
        raise DataError(f"{path} is not JSON (line {number}, column {column}: {reason}). Correct it.") from None
    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, dict):
        return rows_of(whole)
    return whole if isinstance(whole, list) else [whole]


def _note(note: str, notes: list[str]) -> None:
    """Add a note once. Notes are published with the model, so they name no file."""
    if note not in notes:
        notes.append(note)


@contextmanager
def _long_fields() -> Iterator[None]:
    """Let `csv` read fields of MAX_ROW characters. Its limit belongs to the whole process, so it is put back."""
    previous = csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _cells(line: str, delimiter: str) -> list[str]:
    """The fields of one line, stripped and in lower case."""
    with _long_fields():
        return [
            cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]


def _delimiter_of(line: str, suffix: str) -> str:
    return max("\t,;|" if suffix == ".tsv" else ",;\t|", key=line.count)


def _starts_with_id(cells: list[str]) -> bool:
    """Whether the first cell is a number, as in a row of data. pandas numbers nameless columns 0, 1, 2 and so on."""
    return bool(cells) and cells[0].isdecimal() and cells != [str(place) for place in range(len(cells))]


def _could_be_header(cells: list[str]) -> bool:
    """Whether a table's first line has a usual name for text, or else no sentence."""
    are_names = all(len(cell.split()) <= 6 and len(cell) <= 80 for cell in cells)
    return not _starts_with_id(cells) and (are_names or not KNOWN_COLUMNS.isdisjoint(cells))


def _title_lines(top: list[str], suffix: str) -> int:
    """How many of a table's first lines are titles and comments above its header.

    A line of short names, one of them a usual name for text, is the header only if no line above it could be a row.
    """
    for place, line in enumerate(top):
        delimiter = _delimiter_of(line, suffix)
        cells = _cells(line, delimiter)
        if KNOWN_COLUMNS.isdisjoint(cells) or _starts_with_id(cells) or any(len(cell.split()) > 3 for cell in cells):
            continue
        above = [other for other in top[:place] if not other.startswith("#")]
        filled = [sum(map(bool, _cells(other, delimiter))) for other in above]
        is_wider = all(count < sum(map(bool, cells)) for count in filled)
        has_title = bool(above) and _is_title(above[0], delimiter)
        # Only a blank line tells several lines of a title from rows that are as wide as the header.
        if is_wider or (has_title and (len(above) == 1 or filled[-1] == 0)):
            return place
    return 0


def _is_title(line: str, delimiter: str) -> bool:
    """Whether a line reads like a title, and not like the names of columns."""
    return any(len(cell.split()) > 1 for cell in _cells(line, delimiter))


def _has_columns(top: list[tuple[int, str]], delimiter: str) -> bool:
    """Whether lines without a header have equally many fields, as sentences with commas do not."""
    with _long_fields():
        return len({len(row) for row in csv.reader((line for _, line in top), delimiter=delimiter) if row}) == 1


def _distinct(names: list[str]) -> list[str]:
    """The column names, with its column's number added to each name that occurs again, so that none hides another."""
    return [name if name not in names[:place] else f"{name}.{place + 1}" for place, name in enumerate(names)]


def _table(lines: _Lines, path: Path, suffix: str, notes: list[str]) -> Iterator[dict[str, str]]:
    """The rows of a CSV or TSV file as dicts, after finding its delimiter and its header."""
    top = list(islice(dropwhile(lambda item: not item[1].strip(), lines), _TITLE_LINES))
    hint = re.fullmatch(r"(?i)sep=([^\r\n])[\r\n]*", top[0][1]) if top else None  # Excel writes this line.
    if hint:
        top = top[1:]
    if titles := _title_lines([line for _, line in top], suffix):
        _note(f"A table's first {titles} lines were taken for a title above its header, and skipped.", notes)
        top = top[titles:]
    delimiter = hint[1] if hint else _delimiter_of(top[0][1] if top else "", suffix)
    has_header = bool(top) and _could_be_header(_cells(top[0][1], delimiter))
    if not (delimiter in top[0][1] if has_header else _has_columns(top, delimiter)):
        delimiter = _NO_DELIMITER  # In a single column, commas need no quotes.
    rows = _csv_rows(chain(top, lines), path, delimiter)
    first = next(rows, (0, []))
    names = _distinct([name.strip() if has_header else str(place) for place, name in enumerate(first[1], 1)])
    if not has_header and top:
        _note("A table has no header row, so its columns are numbered from 1.", notes)
    for number, row in rows if has_header else chain([first], rows):
        if any(row[len(names) :]):
            raise DataError(f"Line {number} of {path} has more fields than the header. Quote the text.")
        yield dict(zip(names, row, strict=False))


def _csv_rows(lines: _Lines, path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows of a table as lists of fields, each with the number of its first line."""
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    for number, line in lines:
        try:
            with _long_fields():
                # The reader takes the empty line only if a quote is still open. In one line, stray quotes do no harm.
                row = next(reader := csv.reader([line, ""], **dialect))
                if reader.line_num > 1:
                    row = next(csv.reader(chain([line], (more for _, more in lines)), strict=True, **dialect))
        except csv.Error as error:
            raise DataError(
                f"Line {number} of {path} opens a quote that is not closed ({error}). "
                'Close it, and write a quote inside quoted text as "".'
            ) from None
        yield number, row
