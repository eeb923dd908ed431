"""NamedTuples that are passed to compiled code by pointer, like a C struct.

numba flattens a tuple into one argument for each scalar, and seven or more for each array. A network then has
hundreds, which are slow to copy at each call and to compile. A struct is one pointer to 64-bit words:

    a number, or the address of another struct    one word
    a record                                      its address, so that it can change in place
    an array                                      its address, its shape and its strides
    any other tuple                               its items, in sequence
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, typeof_impl, unbox

from rl_plugins_envs.numba_internals import AttributeTemplate, infer_getattr, populate_array

_WORD = ir.IntType(64)


def struct[Class: type](cls: Class) -> Class:
    """Convert a NamedTuple to a struct. Compiled code can read its fields, but not unpack or create it."""
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls.__name__, (_Struct, cls), namespace)  # type: ignore[return-value]


class _Struct:
    @functools.cached_property
    def _address(self) -> int:
        return vars(self).setdefault("_memory", _pack_words(self)).ctypes.data

    def __getstate__(self) -> None:
        """Omit the cached addresses, which would point to the arrays of the original."""


class StructType(types.Type):
    def __init__(self, cls: Any, field_types: tuple) -> None:
        self.instance_class, self.types = cls, field_types
        self.fields = dict(zip(cls._fields, field_types, strict=True))
        super().__init__(f"{cls.__module__}.{cls.__qualname__}{field_types}")


class MappingStruct:
    """A struct whose field names are known only at run time. It keeps the arrays among `fields` alive."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._values = tuple(fields.values())
        self._memory = _pack_words(self._values)
        self._address = self.address = self._memory.ctypes.data
        self._numba_type_ = MappingStructType({name: numba.typeof(value) for name, value in fields.items()})


class MappingStructType(StructType):
    def __init__(self, fields: dict[str, Any]) -> None:
        self.instance_class, self.fields = MappingStruct, fields
        types.Type.__init__(self, f"Struct({', '.join(f'{name}: {cls}' for name, cls in fields.items())})")


def _pack_words(fields: Any) -> np.ndarray:
    return np.frombuffer(b"".join(word for field in fields for word in _iterate_words(field)), np.int64)


def _iterate_words(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        yield np.array([value.ctypes.data, *value.shape, *value.strides], np.int64).tobytes()
    elif isinstance(value, np.void):
        yield np.int64(np.frombuffer(value, np.uint8).ctypes.data).tobytes()
    elif isinstance(value, _Struct):
        yield np.int64(value._address).tobytes()
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_words(item)
    elif value is not None:
        yield np.asarray(value).tobytes().ljust(8, b"\0")


def _count_words(numba_type: Any) -> int:
    """Return the size of a value of `numba_type`, in 64-bit words."""
    if isinstance(numba_type, types.BaseTuple):
        return sum(map(_count_words, numba_type))
    return 1 + 2 * numba_type.ndim if isinstance(numba_type, types.Array) else int(numba_type != types.none)


def _emit_load(context: Any, builder: Any, words: Any, start: int, numba_type: Any) -> Any:
    """Emit the code that loads a value of `numba_type` from `words`, beginning at index `start`."""

    def load_word(i: int, as_type: Any = _WORD) -> Any:
        value = builder.load(builder.bitcast(builder.gep(words, [_WORD(start + i)]), as_type.as_pointer()))
        # Without this, a loop would reload the word after each store, which prevents vectorisation.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(numba_type, types.BaseTuple):
        starts = np.cumsum([start, *map(_count_words, numba_type)]).tolist()
        items = [_emit_load(context, builder, words, *each) for each in zip(starts, numba_type, strict=False)]
        return context.make_tuple(builder, numba_type, items)
    if isinstance(numba_type, types.Array):
        array, sizes = (
            context.make_array(numba_type)(context, builder),
            [*map(load_word, range(1, _count_words(numba_type)))],
        )
        data, itemsize = (
            load_word(0, array.data.type),
            context.get_abi_sizeof(context.get_data_type(numba_type.dtype)),
        )
        return populate_array(
            array, data, sizes[: numba_type.ndim], sizes[numba_type.ndim :], itemsize, None
        )._getvalue()
    if isinstance(numba_type, types.Record):
        return load_word(0, context.get_value_type(numba_type))
    if numba_type == types.none:
        return context.get_dummy_value()
    return context.data_model_manager[numba_type].from_data(
        builder, load_word(0, context.get_data_type(numba_type))
    )


@typeof_impl.register(_Struct)
def _infer_struct_type(value: Any, context: Any) -> StructType:
    return StructType(type(value), tuple(map(numba.typeof, value)))


@register_model(MappingStructType)
@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: StructType) -> None:
        super().__init__(manager, numba_type, _WORD.as_pointer())


@unbox(StructType)
def _unbox_struct(numba_type: StructType, value: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(value, "_address")
    words = c.builder.bitcast(c.pyapi.long_as_voidptr(address), _WORD.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(words, is_error=c.pyapi.c_api_error())


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, numba_type: StructType, name: str) -> Any:
        return numba_type.fields.get(name)


@lower_getattr_generic(StructType)
def read_field(context: Any, builder: Any, numba_type: StructType, words: Any, name: str) -> Any:
    preceding_types = [*numba_type.fields.values()][: [*numba_type.fields].index(name)]
    return _emit_load(
        context, builder, words, sum(map(_count_words, preceding_types)), numba_type.fields[name]
    )
