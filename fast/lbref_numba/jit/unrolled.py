"""Routines that are unrolled as they are compiled: the Python runs once, and its arithmetic becomes code.

    @routine
    def scale(target: Floats, source: Floats, count: Int, *, factors: tuple[float, ...]) -> None:
        for i in span(count):                     # a loop in the machine code
            value = (source + i * LANES).load()
            for j, factor in enumerate(factors):  # no loop: each value gets a register of its own
                (target + (i * len(factors) + j) * LANES).store(factor * value)

    call = program([[scale(y, x, 100, factors=(1.0, 2.0))]])

Keywords are constants, and each combination of them is compiled apart. This serves the innermost loops, which
must keep dozens of vectors in registers for any tile size. Ordinary loops are in ``loop.py``, and
the operations of ``vectors.py`` serve both.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from lbref.backend import Call, NativeCall
from lbref.ops import Array

from .frames import in_words
from .loop import loop
from .machine_code import linked, target_machine
from .memory import Floats, Table
from .system import call_c
from .values import WORD, Int, Vector, code, emitting, on_stack

__all__ = ["Floats", "Int", "Step", "Sum", "Table", "Vector", "program", "routine", "span", "when"]

T = TypeVar("T", Vector, Int)


class Sum(Generic[T]):
    """A vector or a scalar that lasts from one iteration of a ``span`` to the next."""

    def __init__(self, start: T) -> None:
        self.kind: Any = type(start)
        self.slot, self.dtype = on_stack(start.value.type), start.dtype
        self.total = start

    def add(self, term: Any) -> None:
        self.total += term

    @property
    def total(self) -> T:
        return self.kind(code().load(self.slot), self.dtype)

    @total.setter
    def total(self, value: T) -> None:
        code().store(value.value, self.slot)


def span(count: Int | int) -> Iterator[Int]:
    """``range(count)``, as a loop in the machine code. Its body runs once in Python."""
    builder, before = code(), code().block
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = Int(builder.phi(WORD))
    index.value.add_incoming(WORD(0), before)
    builder.cbranch((index < count).value, body, after)
    builder.position_at_end(body)
    yield index
    index.value.add_incoming(builder.add(index.value, WORD(1), flags=["nsw"]), builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def when(condition: Int) -> Iterator[None]:
    """``for _ in when(condition)`` is an ``if`` in the machine code."""
    with code().if_then(condition.value):
        yield


class Step(NamedTuple):
    """One call of a routine: its address, and arguments that are integers, arrays or None."""

    address: int
    arguments: Sequence[Any]


def routine(function: Callable[..., None]) -> Callable[..., Step]:
    @functools.cache
    def address(**constants: Any) -> int:
        return linked(function, constants, lambda name: _compile(function, constants, name))

    return lambda *arguments, **constants: Step(address(**constants), arguments)


def _compile(function: Callable[..., None], constants: dict[str, Any], name: str) -> bytes:
    """The object code of ``void name(int64 *arguments)``."""
    module = ir.Module(name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD.as_pointer()]), name)
    parameters = inspect.signature(function).parameters.values()
    with emitting(ir.IRBuilder(entry.append_basic_block())):
        words, arguments = Table(entry.args[0]), list[Any]()
        for i, parameter in enumerate(p for p in parameters if p.kind != p.KEYWORD_ONLY):
            if parameter.kind == parameter.VAR_POSITIONAL:  # one table of all further arguments
                arguments.append(words + i)
            else:
                arguments.append(
                    words[i] if parameter.annotation is Int else parameter.annotation.at(words[i].value)
                )
        function(*arguments, **constants)
        code().ret_void()

    machine = target_machine()
    module.triple = machine.triple
    parsed = llvm.parse_assembly(str(module))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # the code is as it should be already, once each Sum is in a register
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(parsed)


def program(shares: Sequence[Sequence[Step]]) -> Call:
    """The call that runs the shares in parallel, and the steps of each in order."""
    steps = [step for share in shares for step in share]
    width = 1 + max(len(step.arguments) for step in steps)
    words, positions, arrays = [0] * (len(steps) * width), [], {}
    for start, (address, arguments) in zip(itertools.count(0, width), steps):
        words[start] = address
        for position, argument in enumerate(arguments, start + 1):
            if isinstance(argument, np.ndarray):
                if id(argument) not in arrays:  # steps share most of theirs, and NumPy is slow to tell this
                    arrays[id(argument)] = argument.ctypes.data, _owner(argument)
                words[position] = arrays[id(argument)][0]
                positions.append(position)
            elif argument:
                words[position] = argument
    table = np.array(words, np.int64).reshape(len(steps), width)
    owners = {id(owner): owner for _, owner in arrays.values()}
    bounds = np.cumsum([0, *[len(share) for share in shares if share]])
    call = _run.bind(len(bounds) - 1, bounds, table, table.ctypes.data)
    return NativeCall(call, pointers=in_words(table, np.array(positions)), owners=owners)


def _owner(array: Array) -> Any:
    return array if array.base is None else array.base


@loop
def _run(start: int, stop: int, bounds: Array, table: Array, address: int) -> None:
    for i in range(bounds[start], bounds[stop]):
        call_c(table[i, 0], (address + i * table.strides[0] + table.itemsize,))
