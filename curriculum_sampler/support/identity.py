"""Digests of batches and of functions, which decide whether finished work may be used again.

Both are pickled into a hash and never unpickled. When in doubt a digest differs, which only costs time.
"""

import pickle
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator
from typing import Any

import xxhash

_PROTOCOL = 5
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class _DataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):  # its own pickle holds a memory address
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return _stand_in(str(value.dtype), tuple(value.shape), data)
        return NotImplemented


class _CodePickler(_DataPickler):
    """Follows the user's own functions into their code and the values they use. A library's count by name."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._entered: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        # Each process iterates over a set of strings in its own way.
        return sorted(map(code_digest, value)) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return _stand_in(value.__name__, str(vars(value).get("__version__")))
        if isinstance(value, types.CodeType):
            return _stand_in(value.co_code, value.co_consts, value.co_names)
        if isinstance(value, type | types.FunctionType):
            return NotImplemented if value is tuple else self._definition(value)
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return _stand_in(value.__func__, getattr(value, "__self__", None))
        if isinstance(value, property):
            return _stand_in(value.fget)
        tensor = super().reducer_override(value)
        if tensor is not NotImplemented:
            return tensor
        try:
            reduced = value.__reduce_ex__(_PROTOCOL)
        except Exception:  # a lock or an open file says nothing about scores
            reduced = type(value).__name__
        if isinstance(reduced, str):
            return _stand_in(reduced, getattr(value, "__wrapped__", None))
        return reduced

    def _definition(self, value: Any) -> Any:
        name = value.__module__, value.__qualname__
        if id(value) in self._entered:
            return _stand_in(name)
        self._entered.add(id(value))
        if isinstance(value, type):
            module = sys.modules.get(value.__module__)
            file = getattr(module, "__file__", None) or ""
            if file.startswith(_LIBRARY_FOLDERS) or value.__module__ in sys.builtin_module_names:
                return _stand_in(name)
            members = {key: member for key, member in vars(value).items() if key != "__slotnames__"}
            return _stand_in(name, value.__bases__, members)
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        captured = (closure, value.__defaults__, value.__kwdefaults__)
        if value.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
            return _stand_in(name, captured)
        used = [value.__globals__[key] for key in _names_in(value.__code__) if key in value.__globals__]
        return _stand_in(value.__code__, captured, used)


def _stand_in(*parts: Any) -> Any:
    """Give what a reducer returns to have these parts pickled in place of a value."""
    return tuple, (parts,)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _digest(pickler: Any, value: object) -> str:
    hasher = xxhash.xxh3_128()
    into_hasher = types.SimpleNamespace(write=hasher.update)
    try:
        pickler(into_hasher, _PROTOCOL).dump(value)
    except Exception:  # what cannot be read matches nothing
        return uuid.uuid4().hex
    return hasher.hexdigest()


def data_digest(batch: object) -> str:
    return _digest(_DataPickler, batch)


def code_digest(functions: object) -> str:
    return _digest(_CodePickler, functions)
