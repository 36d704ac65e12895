"""Finding the rows in a mapping or a data frame, however it is laid out."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.columns import KNOWN_COLUMNS, as_chat
from hf_quant_plugin.utils.wording import some

#: Of several lists, one is taken for the rows only if it has this share of all their text.
_CLEAR_MAJORITY = 0.8


def rows_of_frame(dataset: Any) -> Any:
    """The rows of a pandas, polars or Arrow table. Any other data set is returned unchanged.

    A loop over such a table would give its columns.
    """
    for method in ("to_pylist", "to_dicts"):
        if hasattr(dataset, method):
            return getattr(dataset, method)()
    return dataset.to_dict("records") if hasattr(dataset, "itertuples") else dataset


def rows_of(data: Mapping[str, Any]) -> Any:
    """The rows in a mapping, such as a JSON object.

    The mapping may hold splits, columns, rows by their index, or a list of rows beside metadata, or may be one row.
    """
    values = list(data.values())
    if values and all(isinstance(value, Tensor) for value in values):
        return [data]
    lists = {k: v for k, v in data.items() if isinstance(v, Iterable) and not isinstance(v, str | Mapping)}
    if splits := [key for key in data if str(key).startswith(("train", "calib")) and _is_split(data[key])]:
        return rows_of(split) if isinstance(split := data[splits[0]], Mapping) else split
    if values and all(isinstance(value, Mapping) for value in values):
        return _rows_of_nested(data)
    if {"columns", "data"} <= lists.keys():  # pandas writes this with orient="split".
        return [dict(zip(map(str, data["columns"]), row, strict=False)) for row in data["data"]]
    if values and all(str(key).isdecimal() for key in data):  # This is a pandas Series, or rows by their ids.
        return values
    columns = {key: value for key, value in lists.items() if isinstance(value, list)}
    known = {key for key in data if str(key).strip().lower() in KNOWN_COLUMNS}
    if known - columns.keys() or any(as_chat(data[key]) or _is_ids(data[key]) for key in known):
        return [data]
    if known or (len(columns) > 1 and not any(isinstance(item, Mapping) for c in columns.values() for item in c[:1])):
        length = len(columns[min(known)] if known else next(iter(columns.values())))
        if known or all(len(column) == length for column in columns.values()):
            same = {key: column for key, column in columns.items() if len(column) == length}
            return [dict(zip(same, row, strict=True)) for row in zip(*same.values(), strict=True)]
    return _main_list(lists) if lists else [data]


def _is_split(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(isinstance(column, list | Mapping) for column in value.values())
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_ids(value: Any) -> bool:
    return bool(value) and isinstance(value[0], int)


def _rows_of_nested(data: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """The rows in a mapping of mappings.

    pandas writes `{column: {index: value}}` by default, and `{index: {column: value}}` on request.
    """

    def names_known(keys: Iterable[Any]) -> bool:
        return any(str(key).strip().lower() in KNOWN_COLUMNS for key in keys)

    index = dict.fromkeys(key for inner in data.values() for key in inner)
    if names_known(index) or not (names_known(data) or all(str(key).isdecimal() for key in index)):
        return list(data.values())
    return [{name: column.get(key) for name, column in data.items()} for key in index]


def _main_list(lists: dict[str, Any]) -> Any:
    """The one of several lists that holds the rows, which is the one with most of the text."""
    if len(lists) == 1 or not all(isinstance(value, list) for value in lists.values()):
        return next(iter(lists.values()))
    sizes = {key: len(str(value)) for key, value in lists.items()}
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] < _CLEAR_MAJORITY * sum(sizes.values()):
        raise DataError(f"The data holds several lists ({some(map(repr, lists))}). Keep one, or call it 'train'.")
    return lists[largest]
