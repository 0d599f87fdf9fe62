"""Pickle a message for a worker. One under --python can read only the standard library's types and megarl's records."""

import datetime
import io
import pickle
from typing import Any

import cloudpickle

from megarl.process_settings import ProcessSettings


def dumps(message: Any, process: ProcessSettings) -> bytes:
    if not process.python:
        return cloudpickle.dumps(message)
    file = io.BytesIO()
    _PortablePickler(file).dump(message)
    return file.getvalue()


class _PortablePickler(pickle.Pickler):
    """Replaces the times of pandas and pytz, which the rows of a Parquet file or a DataFrame may hold."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, datetime.datetime):
            if value != value:  # pandas' NaT
                return type(None), ()
            return datetime.datetime.fromisoformat, (datetime.datetime.isoformat(value),)
        if isinstance(value, datetime.timedelta):
            return datetime.timedelta, (value.days, value.seconds, value.microseconds)
        return NotImplemented
