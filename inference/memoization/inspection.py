"""Conservative inspection of user code. No other module's behaviour depends on bytecode or file names.

A result either selects a slower code path or shows that a check is unnecessary. The scan examines names
and the instruction that consumes each loaded value. It performs no further data-flow analysis.
"""

import builtins
import dis
import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, reduce
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Literal, NamedTuple, cast

import numpy as np

from ..distributions.callbacks import TypeTest
from ..distributions.introspection import get_cell_contents
from ..ir.graph import Graph
from ..ir.node import Node, make_aval
from .summaries import ANY_METHOD, Accumulation, CodeSummary, Write

_MUTATING_METHOD_PATTERN = re.compile(
    r"(append|extend|add|insert|pop|remove|discard|clear|setdefault|sort|reverse|rotate|subtract|fill|set|reset"
    r"|move_to_end|seek|read(lines?|into)?|\w*update|__i[a-z]+(?<!__init)(?<!__iter)__)(left|item)?"
)
_MUTATING_FUNCTION_PATTERN = re.compile(
    r"(__)?(set|del)(attr|item)(__)?|__dict__|globals|vars|exec|eval|shuffle|heap\w+|insort\w*|put\w*|copyto"
    r"|fill_\w+|out|inplace|i(add|sub|mul|truediv|concat|or|and)|methodcaller"
)
_REFLECTION_FUNCTION_PATTERN = re.compile(
    "getattr|__getattribute__|vars|globals|locals|exec|eval|__dict__|attrgetter|methodcaller"
)
_NAMESPACE_FUNCTIONS = frozenset(["globals", "locals", "exec", "eval"])
_COPY_FUNCTIONS = frozenset(["copy", "deepcopy", "dumps", "asdict", "astuple", "format", "format_map"])
_ACCUMULATING_METHODS = frozenset(
    ["append", "appendleft", "extend", "add", "update", "write", "writelines", "flush"]
)
_CONSTRUCTORS = frozenset(
    ["list", "dict", "set", "sorted", "float", "Counter", "defaultdict", "copy", "array", "zeros", "ones"]
)
_OPNAME_ALIASES = {"LOAD_SMALL_INT": "LOAD_CONST", "LOAD_COMMON_CONSTANT": "LOAD_CONST", "CALL_KW": "CALL"}
_VARIABLE_LOADS = (
    "LOAD_GLOBAL",
    "LOAD_NAME",
    "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_GLOBALS",
    "LOAD_FROM_DICT_OR_DEREF",
)
_VARIABLE_STORES = (
    "STORE_GLOBAL",
    "STORE_NAME",
    "STORE_DEREF",
    "DELETE_GLOBAL",
    "DELETE_NAME",
    "DELETE_DEREF",
)
_OPERAND_OPNAMES = ("LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR", "BUILD_TUPLE", "|")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_PUSH_OPNAME_PATTERN = re.compile(r"LOAD_(FAST\w*|CONST|GLOBAL|DEREF|NAME)|PUSH_NULL|JUMP_FORWARD")
_POP_OPNAME_PATTERN = re.compile(r"POP_\w+|STORE_(FAST|DEREF)")
_FAST_OPNAME_PATTERN = re.compile("(?:LOAD|STORE)_FAST")
_CONTAINER_WRITES = {
    "STORE_SUBSCR": ("__setitem__", 1),
    "DELETE_SUBSCR": ("__setitem__", 1),
    "STORE_SLICE": ("__setitem__", 2),
    "STORE_ATTR": ("__setattr__", 0),
    "DELETE_ATTR": ("__setattr__", 0),
}
"""The method that each instruction calls, and the number of stack items above its receiver."""


class _Instruction(NamedTuple):
    """As in `dis`, with combined instructions split and operators as their own `opname`."""

    opname: str
    argval: object
    arg: int
    stack_effect: int
    offset: int
    is_jump_target: bool
    line_number: int


@lru_cache(maxsize=256)
def _disassemble_code(code: CodeType) -> list[_Instruction]:
    instructions: list[_Instruction] = []
    is_jump_target = False
    for raw in dis.get_instructions(code):
        is_jump_target |= raw.is_jump_target
        if raw.opname in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            continue
        opname = raw.argrepr if raw.opname == "BINARY_OP" else _OPNAME_ALIASES.get(raw.opname, raw.opname)
        argval, arg, line_number = raw.argval, raw.arg or 0, raw.line_number or 0
        if raw.opname == "LOAD_COMMON_CONSTANT":  # Its argument is an index into a table of the interpreter.
            argval = {"True": True, "False": False}.get(raw.argrepr)
        parts = [(opname, argval, dis.stack_effect(raw.opcode, raw.arg, jump=opname == "FOR_ITER"))]
        fast_opnames = _FAST_OPNAME_PATTERN.findall(opname) if "_FAST" in opname else ()
        if fast_opnames:
            names = raw.argval if len(fast_opnames) > 1 else [raw.argval]
            pairs = zip(fast_opnames, names, strict=True)
            parts = [(part, name, 1 if part == "LOAD_FAST" else -1) for part, name in pairs]
        for opname, argval, effect in parts:
            instruction = _Instruction(opname, argval, arg, effect, raw.offset, is_jump_target, line_number)
            instructions.append(instruction)
            is_jump_target = False
    return instructions


def _find_consumer(instructions: Sequence[_Instruction], producer: int) -> tuple[int, int]:
    """Return the instruction that uses the result of `producer`, and the count of stack items above it."""
    first = instructions[producer]
    depth = first.arg & 1 if first.opname in ("LOAD_GLOBAL", "LOAD_ATTR") else 0
    resume_offset: object = None
    for index in range(producer + 1, len(instructions)):
        opname, argval, arg, effect, offset, *_ = instructions[index]
        if resume_offset not in (None, offset):
            continue
        resume_offset = argval if opname in ("JUMP_FORWARD", "FOR_ITER") else None
        if opname in ("COPY", "SWAP"):
            is_consumer = arg > depth
        elif depth == 0:
            is_empty_container = opname.startswith("BUILD") and not arg
            is_consumer = not (is_empty_container or _PUSH_OPNAME_PATTERN.fullmatch(opname))
        else:
            is_consumer = depth + effect < (0 if _POP_OPNAME_PATTERN.fullmatch(opname) else 1)
        if is_consumer:
            return index, depth
        depth += effect
    return producer, -1


def _select_arguments(instructions: Sequence[_Instruction], *opnames: str) -> dict[int, str]:
    """Return, by index, the argument of each instruction that has one of `opnames`."""
    return {index: str(item.argval) for index, item in enumerate(instructions) if item.opname in opnames}


def _is_in_place(instruction: _Instruction) -> bool:
    return instruction.opname.endswith("=")


def _find_item_load(instructions: Sequence[_Instruction], load: int) -> int:
    """Return the instruction that reads an item of the loaded value, or `load` if there is none."""
    index, depth = _find_consumer(instructions, load)
    opname, name = instructions[index][:2]
    if opname == "LOAD_ATTR" and name in ("get", "setdefault"):
        return _find_consumer(instructions, index)[0]
    if depth == 1 and opname in ("[]", "COPY"):  # `x[key] += 1` copies both operands before the subscript.
        return index + 2 * (opname == "COPY")
    return load


def _get_dotted_name(instructions: Sequence[_Instruction], index: int) -> list[object]:
    """Return the parts of the dotted name that the instruction at `index` loads or stores."""
    owner = _read_operand(instructions, index) if instructions[index].opname.endswith("ATTR") else None
    if owner == ():
        return [object()]  # An unknown owner equals no other.
    return [instruction.argval for instruction in (*(owner or ()), instructions[index])]


def _is_only_passed(instructions: Sequence[_Instruction], producer: int, function_name: str) -> bool:
    """Whether `producer`'s value, formatted or not, is only passed to a `function_name(...)` statement."""
    index, _ = _find_consumer(instructions, producer)
    while instructions[index].opname in ("FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "BUILD_STRING"):
        index, _ = _find_consumer(instructions, index)
    if instructions[index].opname != "CALL" or instructions[index + 1].opname != "POP_TOP":
        return False
    callees = [load for load in range(producer) if instructions[load][:2] == ("LOAD_GLOBAL", function_name)]
    return index in [_find_consumer(instructions, load)[0] for load in callees if instructions[load].arg & 1]


def _find_accumulations(instructions: Sequence[_Instruction]) -> dict[int, bool]:
    """Map each load or store that only appends to, adds to or prints a name to whether it is subscripted."""
    loads = _select_arguments(instructions, "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    has_subscript: dict[int, bool] = {}
    for load in loads:
        item = _find_item_load(instructions, load)
        index, depth = _find_consumer(instructions, item)
        opname, name = instructions[index][:2]
        if (
            (opname, depth) == ("+=", 1)
            or (opname == "LOAD_ATTR" and name in _ACCUMULATING_METHODS)
            or _is_only_passed(instructions, item, "print")
            or _is_only_passed(instructions, item, "next")
        ):
            has_subscript[load] = item != load
        elif (opname, depth) == ("+", 1):  # As in `x = x + 1` and `x[key] = x.get(key, 0) + 1`.
            store, _ = _find_consumer(instructions, index)
            later_loads = [later for later in loads if later > index]
            containers = [later for later in later_loads if _find_consumer(instructions, later) == (store, 1)]
            is_item = instructions[store].opname == "STORE_SUBSCR"
            target = containers[0] if is_item and containers else store
            is_stored = is_item or instructions[store].opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
            if is_stored and _get_dotted_name(instructions, target) == _get_dotted_name(instructions, load):
                has_subscript[load] = has_subscript[target] = is_item or item != load
    return has_subscript


def _find_writes(instructions: Sequence[_Instruction]) -> Iterator[Write]:
    """Yield each write, with the variable that holds its receiver if that is loaded directly."""
    receivers: dict[tuple[int, int], str] = {}
    for load, (opname, name, *_) in enumerate(instructions):
        if opname == "LOAD_FAST" or opname in _VARIABLE_LOADS:
            if instructions[load + 1].is_jump_target or instructions[load + 1].opname == "JUMP_FORWARD":
                continue  # One branch of a conditional expression.
            index, depth = _find_consumer(instructions, load)
            receivers[index, depth] = str(name)
            if (instructions[index].opname, depth) == ("COPY", 1) and instructions[index + 2].opname == "[]":
                operator_index, _ = _find_consumer(instructions, index + 2)
                receivers[operator_index, 1] = receivers[operator_index + 3, 1] = str(name)
    for index, instruction in enumerate(instructions):
        if _is_in_place(instruction):
            methods, depth = ["__iadd__", "__ior__"], 1
        elif instruction.opname in _CONTAINER_WRITES:
            method, depth = _CONTAINER_WRITES[instruction.opname]
            methods = [method]
        elif instruction.opname == "LOAD_ATTR" and _MUTATING_METHOD_PATTERN.fullmatch(
            str(instruction.argval)
        ):
            methods, depth = [str(instruction.argval)], 0
        else:
            continue
        yield from (Write(receivers.get((index, depth)), method) for method in methods)


def _find_aliasing_locals(code: CodeType) -> set[str]:
    """Return the local variables that may hold an object which `code` has not just created."""
    instructions = _disassemble_code(code)
    parameter_count = code.co_argcount + code.co_kwonlyargcount
    aliasing_names = set(code.co_varnames[code.co_name in ("__init__", "__post_init__") : parameter_count])
    constructor_calls = set()
    for load, (opname, name, *_) in enumerate(instructions):
        if opname in ("LOAD_GLOBAL", "LOAD_ATTR") and name in _CONSTRUCTORS:
            index, depth = _find_consumer(instructions, load)
            if instructions[index].opname == "CALL" and depth > instructions[index].arg:
                constructor_calls.add(index)
    for index, (previous, store) in enumerate(pairwise(instructions)):
        if store.opname in ("STORE_FAST", "STORE_DEREF"):
            is_new = previous.opname.startswith(("BUILD", "LIST_EXTEND", "LOAD_CONST", *"-+*/"))
            if store.is_jump_target or not (is_new or index in constructor_calls):
                aliasing_names.add(str(store.argval))
    return aliasing_names


def _summarize_names(names: Sequence[str]) -> CodeSummary:
    """Return the summary of code that uses functions, methods or keywords with these `names`."""
    return CodeSummary(
        writes=frozenset(
            Write(None, ANY_METHOD) for name in names if _MUTATING_FUNCTION_PATTERN.fullmatch(name)
        ),
        may_reflect=any(map(_REFLECTION_FUNCTION_PATTERN.fullmatch, names)),
        may_read_any_variable=not _NAMESPACE_FUNCTIONS.isdisjoint(names),
        may_copy=not _COPY_FUNCTIONS.isdisjoint(names),
        may_format="str" in names or "repr" in names,
        may_test_identity="id" in names,
    )


def _summarize_instructions(code: CodeType) -> CodeSummary:
    instructions = _disassemble_code(code)
    accumulations = _find_accumulations(instructions)
    variables = _select_arguments(instructions, *_VARIABLE_LOADS)
    attributes = _select_arguments(instructions, *_ATTRIBUTE_LOADS)
    stores = _select_arguments(instructions, *_VARIABLE_STORES)
    imports = _select_arguments(instructions, "IMPORT_NAME")
    formats = _select_arguments(instructions, "FORMAT_SIMPLE", "FORMAT_WITH_SPEC")
    identity_tests = _select_arguments(instructions, "IS_OP")
    augmented_stores = {
        index for index in stores if index in accumulations or _is_in_place(instructions[index - 1])
    }
    pattern_attributes = [
        str(name)
        for index in _select_arguments(instructions, "MATCH_CLASS")
        for name in _get_tuple_items(instructions[index - 1].argval)
    ]

    def select_read_names(names: dict[int, str]) -> frozenset[str]:
        return frozenset(name for index, name in names.items() if index not in accumulations)

    def select_accumulations(names: dict[int, str]) -> frozenset[Accumulation]:
        indices = names.keys() & accumulations
        return frozenset(Accumulation(names[index], accumulations[index]) for index in indices)

    return CodeSummary(
        read_variables=select_read_names(variables),
        read_attributes=select_read_names(attributes).union(pattern_attributes),
        accumulated_variables=select_accumulations(variables),
        accumulated_attributes=select_accumulations(attributes),
        assigned_variables=frozenset(name for index, name in stores.items() if index not in augmented_stores),
        augmented_variables=frozenset(stores[index] for index in augmented_stores),
        imports=frozenset("." * instructions[index - 2].arg + name for index, name in imports.items()),
        writes=frozenset(_find_writes(instructions)),
        may_format=not all(_is_only_passed(instructions, index, "print") for index in formats),
        may_test_identity=any(instructions[index - 1].opname != "LOAD_CONST" for index in identity_tests),
    )


def _get_tuple_items(constant: object) -> tuple[object, ...]:
    return constant if type(constant) is tuple else ()


@lru_cache(maxsize=4096)
def _summarize_code(code: CodeType) -> CodeSummary:
    tuple_items = [item for constant in code.co_consts for item in _get_tuple_items(constant)]
    keywords = [name for name in ("out", "inplace") if name in tuple_items]
    inner_summary = reduce(
        CodeSummary.merge_with, map(_summarize_code, _get_inner_codes(code)), CodeSummary()
    )
    summary = (
        _summarize_instructions(code)
        .merge_with(inner_summary)
        .merge_with(_summarize_names([*code.co_names, *keywords]))
    )
    local_names = {*code.co_varnames, *code.co_cellvars}
    aliasing_names = (
        inner_summary.assigned_variables | _find_aliasing_locals(code) if summary.writes else set()
    )
    writes = [
        write._replace(variable=None) if write.variable in local_names else write
        for write in summary.writes
        if write.variable in aliasing_names or write.variable not in local_names
    ]
    return replace(
        summary,
        writes=frozenset(writes),
        assigned_variables=summary.assigned_variables.difference(code.co_cellvars),
        augmented_variables=summary.augmented_variables.difference(code.co_cellvars),
    )


def _get_inner_codes(code: CodeType) -> list[CodeType]:
    return [inner for inner in code.co_consts if type(inner) is CodeType and inner.co_name != "__annotate__"]


def summarize_function(function: FunctionType) -> CodeSummary:
    """Return the possible reads, writes and type tests of a user's `function` and its nested functions."""
    if function.__code__.co_qualname.startswith("__create_fn__."):
        # A method that `dataclass` generated. It only handles the fields, but may call their factories.
        return CodeSummary(read_variables=frozenset(function.__code__.co_freevars))
    unresolved_tests = _find_tests(function.__code__)
    label_tests = frozenset(test.location for test in unresolved_tests if _may_distinguish_labels(test))
    summary = replace(_summarize_code(function.__code__), label_tests=label_tests)
    tests = [_evaluate_test(test, function) for test in unresolved_tests if test.kind != "label"]
    return reduce(CodeSummary.merge_with, [CodeSummary(type_test=test) for test in tests if test], summary)


def summarize_library_function(function: object) -> CodeSummary:
    """Return the possible effects of a library's `function` on its arguments, regardless of its alias."""
    name = str(getattr(function, "__name__", type(function).__name__))
    summary = replace(_summarize_names([name]), read_attributes=frozenset([name]))
    if _MUTATING_METHOD_PATTERN.fullmatch(name):
        summary = summary.merge_with(CodeSummary(writes=frozenset([Write(None, name)])))
    if _TYPE_TEST_GLOBALS.get(name) in ("type", "label"):
        summary = replace(summary, label_tests=frozenset([f"the function {name}()"]))
    dispatch_types = [*getattr(function, "registry", ())] if hasattr(function, "dispatch") else []
    if any(_may_distinguish_tracers("isinstance", [cls]) for cls in dispatch_types):
        summary = replace(summary, type_test=TypeTest(True, f"the singledispatch function {name}()"))
    return summary


# Type tests.

type _TestKind = Literal["is", "isinstance", "type", "hasattr", "except", "label"]

_UNKNOWN_VALUE = object()
_TYPE_PREDICATES = ("isscalar", "is_scalar", "is_number", "is_integer", "is_float", "is_bool", "is_list_like")
_TYPE_PREDICATES += ("is_", "is_not")
"""The type predicates of NumPy, pandas and `operator`."""
_TYPE_TEST_ATTRIBUTES: dict[str, _TestKind] = dict.fromkeys(["__class__", *_TYPE_PREDICATES], "type")
_TYPE_TEST_ATTRIBUTES["suppress"] = "except"
_TYPE_TEST_GLOBALS: dict[str, _TestKind] = dict.fromkeys(["type", "exec", "eval"], "type")
_TYPE_TEST_GLOBALS.update(
    _TYPE_TEST_ATTRIBUTES,
    isinstance="isinstance",
    hasattr="hasattr",
    getattr="hasattr",
    callable="label",
    id="label",
)
_NUMERIC_ERRORS = (ZeroDivisionError, OverflowError, AttributeError, TypeError)
"""A Python number and a tracer differ in which operations raise these exceptions."""

type _Operand = tuple[_Instruction, ...]
"""Instructions that load constants and dotted names, and join them by `,` or `|`. Empty if unknown."""


class _UnresolvedTest(NamedTuple):
    kind: _TestKind
    operands: tuple[_Operand, ...]
    """The test has no effect if any one operand cannot distinguish a tracer from a number."""
    location: str


def _read_operand(instructions: Sequence[_Instruction], consumer: int) -> _Operand:
    """Return the last operand of the instruction at index `consumer`."""
    missing_count = 1
    for index in range(consumer - 1, -1, -1):
        opname = instructions[index].opname
        is_supported = opname in _OPERAND_OPNAMES
        if instructions[index + 1].is_jump_target or not is_supported:
            break
        missing_count -= instructions[index].stack_effect
        if missing_count == 0:
            return tuple(instructions[index:consumer])
    return ()


def _classify_test(
    instructions: Sequence[_Instruction], index: int
) -> tuple[_TestKind, list[_Operand]] | None:
    """Return the kind and the operands of the type test that starts at `index`, or None."""
    opname, name = instructions[index][:2]
    if opname == "IS_OP":
        right = _read_operand(instructions, index)
        return "is", [right, _read_operand(instructions, index - len(right))]
    if opname in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
        return "label", []
    if opname == "MATCH_CLASS":
        return "isinstance", [_read_operand(instructions, index - 1)]
    if opname in ("PUSH_EXC_INFO", "CHECK_EXC_MATCH"):
        next_instruction = instructions[index + 1]
        if opname == "PUSH_EXC_INFO":
            return ("except", []) if next_instruction.opname == "POP_TOP" else None
        bare_except_offsets = [other.offset for other in instructions if other.opname == "POP_TOP"]
        return "except", [] if next_instruction.argval in bare_except_offsets else [
            _read_operand(instructions, index)
        ]
    kinds = _TYPE_TEST_ATTRIBUTES if opname == "LOAD_ATTR" else _TYPE_TEST_GLOBALS
    if opname not in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR") or name not in kinds:
        return None
    kind, (call, _) = kinds[str(name)], _find_consumer(instructions, index)
    if name == "__class__":
        owner = _read_operand(instructions, index)
        return kind, [owner if _is_self(owner) else _read_compared_operand(instructions, index)]
    if instructions[call].opname != "CALL" or name in (*_TYPE_PREDICATES, "exec", "eval"):
        return kind, []
    last, argument_count = _read_operand(instructions, call), instructions[call].arg
    if name == "getattr":
        return (kind, [_read_operand(instructions, call - len(last))]) if argument_count == 3 else None
    if name == "type" and _is_only_raised(instructions, call):
        return None
    if name == "type":
        return kind, [last if _is_self(last) else _read_compared_operand(instructions, call)]
    return kind, [last] if name != "suppress" or argument_count == 1 else []


def _read_compared_operand(instructions: Sequence[_Instruction], producer: int) -> _Operand:
    index, depth = _find_consumer(instructions, producer)
    is_compared = depth == 1 and instructions[index].opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
    return _read_operand(instructions, index) if is_compared else ()


def _is_only_raised(instructions: Sequence[_Instruction], index: int) -> bool:
    """Whether the result of the instruction at `index` is used only in the message of an exception."""
    while True:
        consumer, _ = _find_consumer(instructions, index)
        if consumer == index:
            return False
        if not re.match("LOAD_ATTR|FORMAT|CONVERT_VALUE|BUILD_STRING|CALL$", instructions[consumer].opname):
            return instructions[consumer].opname == "RAISE_VARARGS"
        index = consumer


def _is_self(operand: _Operand) -> bool:
    return [instruction[:2] for instruction in operand] == [("LOAD_FAST", "self")]


@lru_cache(maxsize=4096)
def _find_tests(code: CodeType) -> list[_UnresolvedTest]:
    instructions, tests = _disassemble_code(code), []
    for index, instruction in enumerate(instructions):
        classification = _classify_test(instructions, index)
        if code.co_name == "__exit__" and instruction.opname == "RETURN_VALUE":
            may_suppress = instructions[index - 1][:2] not in [("LOAD_CONST", None), ("LOAD_CONST", False)]
            classification = ("except", []) if may_suppress else None
        if not classification:
            continue
        kind, operands = classification
        if not any(map(_is_self, operands)):
            line_number = instruction.line_number or instructions[index + 1].line_number
            source = linecache.getline(code.co_filename, line_number).strip()
            location = f"{code.co_filename}, line {line_number}" + (f": {source}" if source else "")
            tests.append(_UnresolvedTest(kind, tuple(filter(None, operands)), location))
    return tests + [test for inner in _get_inner_codes(code) for test in _find_tests(inner)]


def _resolve_operand(operand: _Operand, function: FunctionType) -> list[object] | None:
    """Return the objects that `operand` names in the current scope of `function`, or None if unknown."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    values: list[object] = []
    for opname, name, *_ in operand:
        if opname == "LOAD_CONST":
            values.append(name)
        elif opname == "LOAD_ATTR":
            owner = values.pop()
            is_static = isinstance(owner, (type, ModuleType))
            values.append(getattr(owner, str(name), _UNKNOWN_VALUE) if is_static else _UNKNOWN_VALUE)
        elif opname == "LOAD_GLOBAL":
            values.append(function.__globals__.get(str(name), vars(builtins).get(str(name), _UNKNOWN_VALUE)))
        elif opname == "LOAD_DEREF" and name in cells:
            values += get_cell_contents(cells[str(name)]) or [_UNKNOWN_VALUE]
        elif opname.startswith("LOAD"):
            return None
    return None if any(value is _UNKNOWN_VALUE for value in values) else values


def _may_distinguish_tracers(kind: _TestKind, values: Sequence[object]) -> bool:
    """Whether a test against `values` may give different results for a Python number and for a tracer."""
    if kind == "is":
        return any(isinstance(value, (int, float, np.generic)) for value in values)
    examples = (True, 1, 1.0, np.zeros(1), Node(cast(Graph, None), make_aval((), np.dtype(float)), ()))
    classes = cast(tuple[type, ...], tuple(values))  # A value that is not a class raises a `TypeError` below.
    try:
        if kind == "except":
            return any(issubclass(error_type, classes) for error_type in _NUMERIC_ERRORS)
        if kind == "hasattr":
            return len({hasattr(type(example), str(values[0])) for example in examples}) > 1
        test_results = {isinstance(example, classes) for example in examples}
        return True in test_results if kind == "type" else len(test_results) > 1
    except TypeError:
        return True


def _may_distinguish_labels(test: _UnresolvedTest) -> bool:
    """Whether `test` bypasses a vectorized label's methods. `is None` is safe, as no label can be None."""
    is_none_test = any(operand[-1][:2] == ("LOAD_CONST", None) for operand in test.operands)
    return test.kind in ("type", "label") or (test.kind == "is" and not is_none_test)


def _evaluate_test(test: _UnresolvedTest, function: FunctionType) -> TypeTest | None:
    candidates = [_resolve_operand(operand, function) for operand in test.operands]
    resolved_operands = [values for values in candidates if values is not None]
    if any(not _may_distinguish_tracers(test.kind, values) for values in resolved_operands):
        return None
    if test.kind != "isinstance" or not resolved_operands:
        return TypeTest(True, test.location)
    # An array's scalar is an instance of both the Python and the NumPy class.
    classes = cast(tuple[type, ...], tuple(resolved_operands[0]))
    pairs = [(True, np.zeros((), bool)), (1, np.int64(1)), (1.0, np.float64(1))]
    needs_python_values = any(
        isinstance(scalar, classes) and not isinstance(number, classes) for number, scalar in pairs
    )
    return TypeTest(needs_python_values, test.location)


# Installed code.


@cache
def _get_installation_directories() -> list[Path]:
    directories = {sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()}
    return [Path(directory) for directory in directories - set(site.PREFIXES)]


@lru_cache(maxsize=1024)
def is_installed(module_name: str) -> bool:
    """Whether a module is known to belong to Python or to a package that is installed in its environment."""
    module = sys.modules.get(module_name) or sys.modules.get(module_name.partition(".")[0])
    file = getattr(module, "__file__", None)
    if not file or module_name == "__main__":
        return False
    return any(Path(file).is_relative_to(directory) for directory in _get_installation_directories())
