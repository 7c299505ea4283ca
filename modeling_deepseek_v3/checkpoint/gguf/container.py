"""The keys and the tensors that a GGUF file lists, whole or split, under GGUF's own names."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from ...errors import CheckpointError, UnsupportedError
from ...formats import PLAIN, Format
from ...formats.gguf import gguf_format, is_decodable
from ..reading import Shard, StoredTensor

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_LENGTH = struct.Struct("<Q")
_REQUIRED: Any = object()
# Each is far above what a model needs. They bound the time that a damaged count can cost.
_MOST_HEADER_BYTES = 2**28
_MOST_ITEMS = 2**22
_MOST_TENSORS = 2**15
_MOST_AXES = 4


class _Unusual(ValueError):
    """We do not read such a header, but another reader may."""


class GgufTensor(NamedTuple):
    stored: StoredTensor  # a packed one has rows of bytes
    format: Format


class Metadata:
    """The keys of one file. A list is decoded only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, _Header(path)

    def __contains__(self, key: str) -> bool:
        return key in self.header.fields

    @property
    def architecture(self) -> str | None:
        """Known even if the header is damaged further on."""
        with suppress(CheckpointError):
            return self.get("general.architecture", str)
        return None

    @property
    def is_unrecognizable(self) -> bool:
        """The file is there, but is cut or damaged before it names an architecture."""
        return self.architecture is None and not isinstance(self.header.damage, OSError | _Unusual | None)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """`kind` is a scalar's type, or `list[int]` or `list[str]`. Without a default, the key must be there."""
        if (field := self.header.fields.get(key)) is None:
            if default is _REQUIRED:
                raise CheckpointError(f"{self.path} lacks the key {key}")
            return default
        try:
            value, found = self._decode(field)
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{self.path}: {key} is damaged: {error}") from None
        if found != kind and (found, kind) != (int, float):
            raise CheckpointError(f"{self.path}: {key} is of type {found.__name__}, but must be {kind.__name__}")
        return value

    def _decode(self, field: ReaderField) -> tuple[Any, Any]:
        kind, *item = field.types
        if kind != GGUFValueType.ARRAY:
            # By way of its shortest decimal, an FP32 such as 1e-6 becomes the number that its config had.
            value = float(str(field.parts[-1][0])) if kind == GGUFValueType.FLOAT32 else field.contents()
            return value, type(value)
        data = field.parts[-1]
        if item == [GGUFValueType.STRING]:
            text = data.tobytes()
            return [text[start:stop].decode() for start, stop in _strings(text)], list[str]
        numbers = data.view(GGUFReader.gguf_scalar_to_np[item[0]])
        return numbers.tolist(), list[int] if numbers.dtype.kind in "iu" else list[float]

    def checked(self) -> "Metadata":
        if isinstance(damage := self.header.damage, FileNotFoundError):
            raise CheckpointError(f"{self.path} is missing")
        if damage:
            raise CheckpointError(f"{self.path} is truncated, damaged or no GGUF file: {damage}")
        return self


def part_names(name: str) -> list[str]:
    """Those of all parts of a split file, from the name of any."""
    match = _PART.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def read_parts(
    name: str, fetch: Callable[[str], Path], accept: Callable[[Metadata], None]
) -> tuple[list[Path], Metadata, dict[str, GgufTensor]]:
    """Only the first part has the model's keys. `accept` may refuse them before another part is fetched."""
    names = part_names(name)
    accept(first := Metadata(fetch(names[0])).checked())
    paths, tensors = [], dict[str, GgufTensor]()
    for number, part_name in enumerate(names):
        part = Metadata(fetch(part_name)).checked() if number else first
        place, count = part.get("split.no", int, 0), part.get("split.count", int, 0) or 1
        if (place, count) != (number, len(names)):
            ending = f"-{place + 1:05}-of-{count:05}.gguf"
            raise CheckpointError(f"{part.path} is part {place + 1} of {count}, so its name must end in {ending}")
        for tensor_name, tensor in _tensors(part):
            if tensors.setdefault(tensor_name, tensor) is not tensor:
                raise CheckpointError(f"{part.path} repeats {tensor_name}")
        paths.append(part.path)
    if (promised := first.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise CheckpointError(f"{first.path} counts {promised} tensors, but its parts hold {len(tensors)}")
    return paths, first, tensors


def _tensors(part: Metadata) -> Iterator[tuple[str, GgufTensor]]:
    shard, header = Shard(part.path), part.header
    for field in header.listed_tensors:
        *_, axes, (type_id,), (start,) = field.parts
        where, shape = f"{part.path}: {field.name}", tuple(axes[: _MOST_AXES + 1][::-1].tolist())
        type = _type_of(int(type_id), where)
        columns, size = GGML_QUANT_SIZES[type]
        if not (0 < len(shape) <= _MOST_AXES and all(shape)) or shape[-1] % columns:
            raise CheckpointError(f"{where} has shape {list(shape)}, which {type.name} cannot hold")
        offset, nbytes = int(header.data_offset) + int(start), math.prod(shape) // columns * size
        if offset + nbytes > len(header.data):
            raise CheckpointError(
                f"{part.path} is truncated: {field.name} ends at byte {offset + nbytes:,} of {len(header.data):,}"
            )
        if offset % int(header.alignment):
            raise CheckpointError(f"{where} starts at byte {offset:,}, which is no multiple of {header.alignment}")
        if dtype := _FLOATS.get(type.name):
            yield field.name, GgufTensor(StoredTensor(shard, offset, nbytes, shape, dtype), PLAIN)
        else:
            stored = StoredTensor(shard, offset, nbytes, (*shape[:-1], shape[-1] // columns * size), "uint8")
            yield field.name, GgufTensor(stored, gguf_format(type.name))


def _type_of(type_id: int, where: str) -> GGMLQuantizationType:
    try:
        type = GGMLQuantizationType(type_id)
    except ValueError:
        raise UnsupportedError(f"{where} has the unknown type {type_id}, perhaps one of ik_llama.cpp's own") from None
    if type.name not in _FLOATS and not is_decodable(type.name):
        raise UnsupportedError(f"{where} has the type {type.name}, which the gguf package cannot decode")
    return type


class _Header(GGUFReader):
    """The library's reader, which would trust every count, and make two arrays for each token and each merge."""

    def __init__(self, path: Path) -> None:
        self.fields: Any = {}
        self.damage: Exception | None = None
        try:
            super().__init__(path)
        except (OSError, ValueError, KeyError, struct.error) as error:
            self.damage = error

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise _Unusual("it is big-endian")
        if offset + np.dtype(dtype).itemsize * int(count) > min(len(self.data), _MOST_HEADER_BYTES):
            raise ValueError(f"its header breaks off at byte {offset:,}")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        start, count = orig_offs + 12, int(self._get(orig_offs + 4, np.uint64)[0])
        if count > _MOST_ITEMS or item == GGUFValueType.ARRAY:
            raise _Unusual(f"it claims a list of {count:,} of {item.name}")
        if item == GGUFValueType.STRING:
            size, rest = 0, self.data[start:_MOST_HEADER_BYTES].data
            for _ in range(count):
                size = min(size + _LENGTH.size + _LENGTH.unpack_from(rest, size)[0], _MOST_HEADER_BYTES)
        else:
            size = count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        return start + size - orig_offs, [self._get(start, np.uint8, size)], [0], [GGUFValueType.ARRAY, item]

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        if count > _MOST_TENSORS:
            raise ValueError(f"it claims {count:,} tensors")
        end, fields = super()._build_tensor_info(offs, count)
        return int(end), fields

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """The library's errors would name neither the tensor nor the cause."""
        self.listed_tensors = fields


def _strings(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each lies. Its length comes before it."""
    stop = 0
    while stop < len(data):
        start = stop + _LENGTH.size
        stop = start + _LENGTH.unpack_from(data, stop)[0]
        yield start, stop
