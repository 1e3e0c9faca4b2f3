"""A pickle interpreter that builds only scalars, containers and tensors. It imports and calls no global.

`pickle.Unpickler` is not used: even with a restricted `find_class`, a few bytes can make it allocate gigabytes for a
memo index, or hash a nested tuple in exponential time. Here the cost is linear in the length of the pickle.
"""

import io
import math
import mmap
import pickletools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

MAX_KEY_LENGTH = 512
MAX_DIMENSIONS = 64
MAX_EXPANDED_ELEMENTS = 2**24  # With a stride of 0, a tensor has more elements than its storage.

_DTYPE_BY_NAME = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_DTYPE_BY_STORAGE_TYPE = {
    f"{name}Storage": dtype
    for dtype, names in {
        torch.float64: ["Double"],
        torch.float32: ["Float"],
        torch.float16: ["Half"],
        torch.bfloat16: ["BFloat16"],
        torch.complex128: ["ComplexDouble"],
        torch.complex64: ["ComplexFloat"],
        torch.int64: ["Long"],
        torch.int32: ["Int", "QInt32"],
        torch.int16: ["Short"],
        torch.int8: ["Char", "QInt8"],
        torch.uint8: ["Byte", "Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"],
        torch.bool: ["Bool"],
    }.items()
    for name in names
}
_CONSTANT_BY_OPCODE = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "MARK": pickletools.markobject}
# Protocol 0 stores the repr of a persistent ID.
_TEXT_PERSISTENT_ID = re.compile(r"\('storage', <class '[\w.]*\.(\w+)'>, '(\w+)', '[^']*', (\d+)(?:, None)?\)")


@dataclass(frozen=True)
class Storage:
    """The bytes of one tensor storage, and the type of its elements."""

    buffer: np.ndarray  # uint8
    dtype: torch.dtype


@dataclass(frozen=True)
class _Global:
    name: str


class RestrictedUnpickler:
    """Read the pickles of `torch.save`. An object of any other type becomes a dict of its items, if it has any.

    Args:
        max_storage_bytes: The limit on the total size of the storages that the pickles declare.

    Attributes:
        storages: The declared storages by key. They hold zeros until the caller fills them.
    """

    def __init__(self, max_storage_bytes: int) -> None:
        self.storages: dict[str, Storage] = {}
        self._remaining_bytes = max_storage_bytes

    def load(self, stream: io.BytesIO | mmap.mmap) -> Any:
        """Read one pickle.

        Args:
            stream: The source, at the start of the pickle. Unlike a file, these types allocate no more than they
                hold when they are asked to read more.

        Returns:
            The pickled value.

        Raises:
            EOFError: The storages exceed `max_storage_bytes`.
            ValueError, LookupError, TypeError: The pickle is malformed.
        """
        stack: list[Any] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, position in pickletools.genops(cast(io.BytesIO, stream)):
            operands = _pop_operands(stack, opcode)
            match opcode.name, operands:
                case "PROTO" | "FRAME" | "POP" | "POP_MARK", _:
                    pass
                case "PUT" | "BINPUT" | "LONG_BINPUT", _ if _is_valid_key(argument):
                    memo[argument] = stack[-1]
                case "GET" | "BINGET" | "LONG_BINGET", _:
                    stack.append(memo[argument])
                case "MEMOIZE", [value]:
                    memo[len(memo)] = value
                    stack.append(value)
                case "APPEND" | "APPENDS", [list(target), *items]:
                    target.extend(items)
                    stack.append(target)
                case "APPEND" | "APPENDS" | "BUILD" | "ADDITEMS" | "STOP", [value, *_]:
                    stack.append(value)
                case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
                    stack.append(tuple(operands))
                case "EMPTY_LIST" | "LIST", _:
                    stack.append(operands)
                case "SETITEM" | "SETITEMS", [dict(target), *items]:
                    stack.append(_set_items(target, zip(items[::2], items[1::2], strict=True)))
                case "DICT", _:
                    stack.append(_set_items({}, zip(operands[::2], operands[1::2], strict=True)))
                case "EMPTY_DICT" | "EMPTY_SET" | "FROZENSET" | "NEWOBJ" | "NEWOBJ_EX" | "INST" | "OBJ", _:
                    stack.append({})
                case "GLOBAL", _:
                    stack.append(_Global(str(argument).rpartition(" ")[2]))
                case "STACK_GLOBAL", [str(), str(name)]:
                    stack.append(_Global(name))
                case "REDUCE", [_Global("_rebuild_from_type_v2" | "_rebuild_from_type"), [function, _, arguments, _]]:
                    stack.append(_build_object(function, arguments))
                case "REDUCE", [function, arguments]:
                    stack.append(_build_object(function, arguments))
                case "BINPERSID", [persistent_id]:
                    stack.append(self._resolve_persistent_id(persistent_id))
                case "PERSID", _ if fields := _TEXT_PERSISTENT_ID.fullmatch(str(argument)):
                    stack.append(self._allocate_storage(fields[1], fields[2], int(fields[3])))
                case _ if len(opcode.stack_after) == 1 and not opcode.stack_before:  # A literal.
                    stack.append(_CONSTANT_BY_OPCODE.get(opcode.name, argument))
                case _:
                    raise ValueError(f"invalid {opcode.name} opcode at offset {position}")
        return stack[-1]

    def _resolve_persistent_id(self, persistent_id: Any) -> Any:
        match persistent_id:
            case ["storage", _Global(type_name), str(key), _, int(count), [_, int(start), int(length)]]:
                storage = self._allocate_storage(type_name, key, count)  # Before torch 1.0, a storage could be a view.
                item_size = storage.dtype.itemsize
                return Storage(storage.buffer[start * item_size : (start + length) * item_size], storage.dtype)
            case ["storage", _Global(type_name), str(key), _, int(count), *_]:
                return self._allocate_storage(type_name, key, count)
            case ["module", *_]:  # The class of a pickled module, in the legacy format.
                return {}
        raise ValueError("invalid persistent ID")

    def _allocate_storage(self, type_name: str, key: str, element_count: int) -> Storage:
        dtype = _DTYPE_BY_STORAGE_TYPE[type_name]
        if not _is_valid_key(key):
            raise ValueError(f"a storage key has {len(key)} characters, limit {MAX_KEY_LENGTH}")
        if key not in self.storages:
            byte_count = element_count * dtype.itemsize
            if byte_count > self._remaining_bytes:
                raise EOFError(f"storage {key!r} needs {byte_count} bytes, and at most {self._remaining_bytes} remain")
            self.storages[key] = Storage(np.zeros(byte_count, np.uint8), dtype)
            self._remaining_bytes -= byte_count
        return Storage(self.storages[key].buffer, dtype)


def _pop_operands(stack: list[Any], opcode: pickletools.OpcodeInfo) -> list[Any]:
    start = len(stack) - len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        mark_index = next(
            (index for index in reversed(range(len(stack))) if stack[index] is pickletools.markobject), -1
        )
        del stack[mark_index]
        start = mark_index - opcode.stack_before.index(pickletools.markobject)
    if start < 0:
        raise ValueError(f"stack underflow in {opcode.name}")
    operands = stack[start:]
    del stack[start:]
    return operands


def _is_valid_key(key: Any) -> bool:
    """Accept only keys that hash and compare in constant time, and whose hashes cannot all collide."""
    return len(key) <= MAX_KEY_LENGTH if isinstance(key, str) else isinstance(key, int) and key.bit_length() <= 64


def _set_items(target: dict[Any, Any], items: Iterable[Any]) -> dict[Any, Any]:
    target.update((key, value) for key, value in items if _is_valid_key(key))
    return target


def _build_object(function: Any, arguments: Any) -> Any:
    """Build the tensor or dict that `function(*arguments)` would return, or else an empty dict."""
    match function, arguments:
        case (_Global("_rebuild_tensor"), [Storage() as storage, offset, shape, strides]) | (
            _Global("_rebuild_tensor_v2"),
            [Storage() as storage, offset, shape, strides, _, _],
        ):
            return _build_tensor(storage, offset, shape, strides)
        case _Global("_rebuild_tensor_v3"), [Storage(buffer), offset, shape, strides, _, _, _Global(dtype_name)]:
            return _build_tensor(Storage(buffer, _DTYPE_BY_NAME[dtype_name]), offset, shape, strides)
        case _Global("_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter"), [Tensor() as tensor, *_]:
            return tensor
        case _Global("_reconstructor"), [_, _, dict(content)]:  # A dict subclass, at protocols 0 and 1.
            return content
        case _Global("OrderedDict"), [list(items)]:  # Python 2 passes the items as an argument.
            content = _set_items({}, items)
            items.clear()  # Reuse of a memoized list would take quadratic time.
            return content
    return {}


def _build_tensor(storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    if not len(shape) == len(strides) <= MAX_DIMENSIONS:
        raise ValueError(f"a tensor has {len(shape)} sizes and {len(strides)} strides")
    if not all(type(value) is int and 0 <= value < 2**63 for value in (offset, *shape, *strides)):
        raise ValueError("a tensor's offset, sizes and strides must be non-negative 64-bit integers")
    capacity = len(storage.buffer) // storage.dtype.itemsize
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (all(shape) and last_index >= capacity) or math.prod(shape) > max(capacity, MAX_EXPANDED_ELEMENTS):
        raise ValueError(f"a tensor with {shape=}, {strides=} and {offset=} exceeds its storage of {capacity} elements")
    untyped_storage = torch.from_numpy(storage.buffer).untyped_storage()
    return torch.empty(0, dtype=storage.dtype, device="cpu").set_(untyped_storage, offset, shape, strides)
