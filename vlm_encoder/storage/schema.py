"""Dataclasses to and from stored JSON objects.

A dataclass's `STORED_KEYS` maps field names to their keys in files, so a field can be renamed and its format kept.
"""

from dataclasses import fields
from typing import Any

type JsonObject = dict[str, Any]


def to_stored(instance: Any) -> JsonObject:
    stored_keys = getattr(instance, "STORED_KEYS", {})
    return {stored_keys.get(field.name, field.name): getattr(instance, field.name) for field in fields(instance)}


def from_stored[Instance](cls: type[Instance], content: JsonObject) -> Instance:
    """Invert `to_stored`. JSON arrays become tuples."""
    field_names = {key: name for name, key in getattr(cls, "STORED_KEYS", {}).items()}
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in content.items()}
    return cls(**{field_names.get(key, key): value for key, value in values.items()})
