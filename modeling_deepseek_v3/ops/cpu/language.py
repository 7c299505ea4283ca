"""Values and control flow for writing kernels as Python that emits LLVM.

Numba's own loops cannot keep a tile of sums in vector registers. So a kernel's function runs once, while Numba compiles
it: Python's `for` and `if` unroll and specialize, and `loop`, `when` and `cases` become control flow of the machine.
Addresses are integers that count bytes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = _alike(other, self) if swapped else _alike(self, other)
        return Value(getattr(builder.get(), on_floats if _is_float(left.type) else on_integers)(left, right))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = _alike(self, other)
        compare = builder.get().fcmp_ordered if _is_float(left.type) else builder.get().icmp_signed
        return Value(compare(symbol, left, right))

    return apply


class Value:
    """A number or a vector in a register. Python numbers and scalars broadcast."""

    def __init__(self, value: ir.Value) -> None:
        self._value = value

    @property
    def llvm(self) -> ir.Value:
        return self._value

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("The value is not known while compiling: use `when` or `where`")

    def __len__(self) -> int:
        return self.llvm.type.count

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        """Convert each lane with one of LLVM's casts."""
        value = self.llvm
        target = ir.VectorType(element, len(self)) if isinstance(value.type, ir.VectorType) else element
        return Value(getattr(builder.get(), instruction)(value, target))

    def view(self, element: ir.Type, lanes: int | None = None) -> "Value":
        """The same bits as another type."""
        if lanes is None:
            return self.cast("bitcast", element)
        return Value(builder.get().bitcast(self.llvm, ir.VectorType(element, lanes)))

    def lane(self, index: int) -> "Value":
        return Value(builder.get().extract_element(self.llvm, I32(index)))


Integer = Value | int


class Real(Value):
    """Marks a kernel's parameter as a float. All others are 64-bit integers."""


class Variable(Value):
    """A value that changes from one turn of a `loop` to the next."""

    def __init__(self, initial: Value | int) -> None:
        first = _llvm(initial)
        self._slot = cgutils.alloca_once(builder.get(), first.type)
        builder.get().store(first, self._slot)

    @property
    def llvm(self) -> ir.Value:
        return builder.get().load(self._slot)

    def set(self, value: Value) -> None:
        builder.get().store(value.llvm, self._slot)


def loop(start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
    with cgutils.for_range_slice(builder.get(), _llvm(start), _llvm(stop), _llvm(step)) as (index, _):
        yield Value(index)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder.get().if_then(condition.llvm):
        yield


def cases(value: Value, options: Iterable[int]) -> Iterator[int]:
    """Emit the body once for each option, which it then knows as a constant."""
    for option in options:
        with when(value.equals(int(option))):
            yield option


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    return Value(builder.get().select(condition.llvm, *_alike(if_true, if_false)))


def minimum(value: Value, bound: Any) -> Value:
    """A NaN in `value` stays."""
    return where(value > bound, bound, value)


def maximum(value: Value, bound: Any) -> Value:
    """A NaN in `value` stays."""
    return where(value < bound, bound, value)


def ceil_div(value: Any, divisor: Any) -> Any:
    return (value + divisor - 1) // divisor


def round_up(value: Any, multiple: Any) -> Any:
    return ceil_div(value, multiple) * multiple


def constant(element: ir.Type, lanes: Sequence[float]) -> Value:
    return Value(ir.Constant(ir.VectorType(element, len(lanes)), list(lanes)))


def broadcast(scalar: Value, lanes: int) -> Value:
    value = scalar.llvm
    single = Value(builder.get().insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, I32(0)))
    return shuffle(single, single, [0] * lanes)


def shuffle(first: Value, second: Value, lanes: Iterable[int]) -> Value:
    """The given lanes of the two vectors laid end to end."""
    return Value(builder.get().shuffle_vector(first.llvm, second.llvm, _mask(tuple(lanes))))


@cache
def _mask(lanes: tuple[int, ...]) -> ir.Value:
    """Building and printing these would be a third of a decoder's compile time."""
    return constant(I32, lanes).llvm


def local(size: int) -> Value:
    """The address of so many bytes on the stack."""
    slot = cgutils.alloca_once(builder.get(), ir.ArrayType(I8, size))
    slot.align = 64
    return Value(builder.get().ptrtoint(slot, I64))


def align_stack() -> None:
    """LLVM aligns it only for a variable that asks. Otherwise each spilled vector would straddle two cache lines."""
    builder.get().asm(ir.FunctionType(ir.VoidType(), [I64]), "", "r", [local(1).llvm], side_effect=True)


def pointer(address: Value, pointee: ir.Type) -> Value:
    return Value(builder.get().inttoptr(address.llvm, pointee.as_pointer()))


def read(address: Value, kind: ir.Type = I64) -> Value:
    # A mapped tensor may be aligned to as little as its element.
    return Value(builder.get().load(pointer(address, kind).llvm, align=1))


def write(address: Value, value: Value) -> None:
    stored = value.llvm
    builder.get().store(stored, pointer(address, stored.type).llvm, align=1)


def item(table: Value, index: Integer) -> Value:
    """An entry of an array of 64-bit integers."""
    return read(table + index * 8)


def call(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call one of LLVM's intrinsics."""
    values = [argument.llvm for argument in arguments]
    kind = ir.FunctionType(result, [value.type for value in values])
    return Value(builder.get().call(cgutils.get_or_insert_function(builder.get().module, kind, name), values))


def invoke(function: Value, *arguments: Value) -> None:
    """Call the C function at an address."""
    values = [argument.llvm for argument in arguments]
    builder.get().call(pointer(function, ir.FunctionType(ir.VoidType(), [value.type for value in values])).llvm, values)


def _llvm(value: Integer) -> ir.Value:
    return value.llvm if isinstance(value, Value) else I64(value)


def _is_float(kind: ir.Type) -> bool:
    return not isinstance(getattr(kind, "element", kind), ir.IntType)


def _alike(left: Any, right: Any) -> tuple[ir.Value, ir.Value]:
    kinds = [value.llvm.type for value in (left, right) if isinstance(value, Value)]
    kind = next((kind for kind in kinds if isinstance(kind, ir.VectorType)), kinds[0])

    def widen(value: Any) -> ir.Value:
        if not isinstance(value, Value):
            return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)
        return value.llvm if value.llvm.type == kind else broadcast(value, kind.count).llvm

    return widen(left), widen(right)
