"""Rows of Parquet files and of the `datasets` library's tables, as Python's own types."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from megarl.config.limits import MAX_COLUMNS, TOO_MANY_COLUMNS
from megarl.data.place import Place, Rows
from megarl.errors import PastLimit, UsageError, first_line

BATCH_ROWS = 1024


def parquet_rows(path: Path, name: str) -> Rows:
    try:
        with pyarrow.parquet.ParquetFile(path, arrow_extensions_enabled=True) as file:
            _check_columns(file.schema_arrow.names, name)
            yield from arrow_rows(file.iter_batches(BATCH_ROWS), name)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{name} is not a whole Parquet file: {first_line(error)}") from None


def arrow_rows(batches: Iterable[Any], name: str) -> Rows:
    count = 0
    for batch in batches:
        encoded = [field for field in batch.schema if _holds_json(field.type)]
        try:
            rows = batch.to_pylist(maps_as_pydicts="strict")
            for field in encoded:
                for row in rows:
                    row[field.name] = _decoded(row[field.name], field.type)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise UsageError(
                f"{name}, rows {count + 1} to {count + len(batch)}: a value cannot be read ({first_line(error):.200}). "
                "Correct it, or remove its column."
            ) from None
        for row in rows:
            count += 1
            yield Place(name, "row", count), row


def _check_columns(names: list[str], name: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise PastLimit(f"{name} {TOO_MANY_COLUMNS}")
    if twice := [column for column, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{name} has two columns named {twice[0]}. Rename one.")


def _holds_json(kind: Any) -> bool:
    """Arrow's JSON type is how `datasets` stores values of mixed types. It comes out as text."""
    return isinstance(kind, pyarrow.JsonType) or any(_holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _decoded(value: Any, kind: Any) -> Any:
    if value is None or not _holds_json(kind):
        return value
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if pyarrow.types.is_map(kind):
        return {key: _decoded(item, kind.item_type) for key, item in value.items()}
    return [_decoded(item, kind.value_type) for item in value]
