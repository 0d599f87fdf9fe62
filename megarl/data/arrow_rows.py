"""Rows of Parquet files and of the `datasets` library's tables, as Python's own types."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from megarl.config.input_size_limits import MAX_COLUMNS, TOO_MANY_COLUMNS
from megarl.data.cell_decoding import NullPaddedStruct
from megarl.data.row_location import RowLocation, Rows
from megarl.errors import PastLimit, UsageError, first_line

BATCH_ROWS = 1024
# By default a row group is read whole, and kept until the file is closed.
_STREAMING = {"pre_buffer": False, "buffer_size": 1 << 20}


def parquet_rows(path: Path, name: str) -> Rows:
    try:
        with pyarrow.parquet.ParquetFile(path, arrow_extensions_enabled=True, **_STREAMING) as file:
            _check_columns(file.schema_arrow.names, name)
            yield from arrow_rows(file.iter_batches(BATCH_ROWS, use_threads=False), name)
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"{name} is not a whole Parquet file: {first_line(error)}") from None


def arrow_rows(batches: Iterable[Any], name: str) -> Rows:
    count = 0
    for batch in batches:
        encoded = [field for field in batch.schema if _holds_json(field.type) or _is_chat_with_calls(field.type)]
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
            yield RowLocation(name, "row", count), row


def _check_columns(names: list[str], name: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise PastLimit(f"{name} {TOO_MANY_COLUMNS}")
    if twice := [column for column, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{name} has two columns named {twice[0]}. Rename one.")


def _holds_json(kind: Any) -> bool:
    """Arrow's JSON type is how `datasets` stores values of mixed types. It comes out as text."""
    return isinstance(kind, pyarrow.JsonType) or any(_holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _is_chat_with_calls(kind: Any) -> bool:
    message = getattr(kind, "value_type", None)
    return isinstance(message, pyarrow.StructType) and {"role", "tool_calls"} <= set(message.names)


def _decoded(value: Any, kind: Any, in_calls: bool = False) -> Any:
    """The value with its JSON read, and with the structs in a chat's tool calls as `NullPaddedStruct`."""
    if _is_chat_with_calls(kind) and value:
        return [
            message and {f.name: _decoded(message[f.name], f.type, f.name == "tool_calls") for f in kind.value_type}
            for message in value
        ]
    if value is None or not (_holds_json(kind) or (in_calls and kind.num_fields)):
        return value
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        fields = {field.name: _decoded(value[field.name], field.type, in_calls) for field in kind}
        return NullPaddedStruct(fields) if in_calls else fields
    if pyarrow.types.is_map(kind):
        return {key: _decoded(item, kind.item_type, in_calls) for key, item in value.items()}
    return [_decoded(item, kind.value_type, in_calls) for item in value]
