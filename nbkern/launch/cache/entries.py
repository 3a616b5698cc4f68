"""A kernel's bytes on disk: a checksum, then its fields as JSON and its cubin, compressed."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import zlib
from typing import Any

from nbkern.plan.image import KernelImage, ParameterSlot
from nbkern.plan.names import BarrierName, MbarrierName, Names, RegionName, RoleName

_RECORDS = {kind.__name__: kind for kind in (ParameterSlot, Names, RoleName, RegionName, MbarrierName, BarrierName)}


def encode(key: bytes, image: KernelImage) -> bytes:
    fields = {name: value for name, value in _fields(image).items() if name != "cubin"}
    header = json.dumps(fields, default=lambda record: {type(record).__name__: _fields(record)})
    body = zlib.compress(header.encode() + b"\0" + image.cubin)
    return _checksum(key, body) + body


def decode(key: bytes, entry: bytes) -> KernelImage | None:
    """None if it is damaged."""
    checksum, body = entry[:32], entry[32:]
    if checksum != _checksum(key, body):
        return None
    header, _, cubin = zlib.decompress(body).partition(b"\0")
    return KernelImage(cubin=cubin, **{name: _from_json(value) for name, value in json.loads(header).items()})


def _checksum(key: bytes, body: bytes) -> bytes:
    """With the key in it, a whole entry under another's name counts as damaged too."""
    return hashlib.sha256(key + body).digest()


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    if isinstance(value, dict):
        ((kind, fields),) = value.items()
        return _RECORDS[kind](**{name: _from_json(field) for name, field in fields.items()})
    return value
