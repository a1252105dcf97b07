"""Python values to the core's JSON, and its JSON to the classes of `results`."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

from . import _native
from ._errors import InvalidRequestError


def encode(name: str, value: object) -> str:
    try:
        text = json.dumps(value, default=_to_json_value, allow_nan=False, ensure_ascii=False)
        if name in ("messages", "prompt", "suffix"):
            # An unpaired surrogate becomes U+FFFD, as on the HTTP routes.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        _native.check_json(f"[{text}]")  # At the nesting depth that it has among the arguments.
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"`{name}` cannot be written as JSON: {error}", "invalid_argument", 400) from None
    return text


def encode_arguments(arguments: Mapping[str, object]) -> str:
    # The keyword `from` is spelled `from_`.
    fields = (f"{json.dumps(name.removesuffix('_'))}:{encode(name, value)}" for name, value in arguments.items())
    return "{" + ",".join(fields) + "}"


def _to_json_value(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # The arrays and numbers of numpy and torch.
        return value.tolist()
    raise TypeError(f"it contains a value of type {type(value).__name__}")


def convert(kind: Any, value: Any) -> Any:
    """Converts parsed JSON to its declared type."""
    return _get_reader(kind)(value)


@functools.cache
def _get_reader(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _create_class_reader(kind)
    if get_origin(kind) is list and (item := _get_reader(get_args(kind)[0])) is not _identity:
        return lambda values: [item(value) for value in values]
    if NoneType in get_args(kind) and (read_inner := _get_reader(get_args(kind)[0])) is not _identity:
        return lambda value: None if value is None else read_inner(value)
    return Path if kind is Path else _identity


def _identity(value: Any) -> Any:
    return value


def _create_class_reader(kind: type) -> Callable[[Any], Any]:
    """It runs for every token, on a core that the kernels need, so it skips the slow frozen `__init__`."""
    hints = get_type_hints(kind)
    nested = [(name, read) for name, hint in hints.items() if (read := _get_reader(hint)) is not _identity]

    def read_class(value: dict[str, Any]) -> Any:
        instance: Any = object.__new__(kind)
        fields = vars(instance)
        fields.update(value)
        for name, read in nested:
            if part := value.get(name):
                fields[name] = read(part)
        return instance

    return read_class
