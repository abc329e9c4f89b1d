"""Describes a function's bytecode without its names, docstring and line numbers, which harmless edits change."""

import dis
import hashlib
import re
from collections import defaultdict
from types import CodeType

_LAYOUT_INSTRUCTIONS = re.compile("NOP|RESUME|EXTENDED_ARG|NOT_TAKEN|PUSH_NULL|COPY_FREE_VARS|MAKE_CELL|JUMP_FORWARD")
_DATA_MOVEMENT = re.compile(r"(LOAD|STORE|DELETE)_(FAST|DEREF|GLOBAL|NAME|CLOSURE).*|RETURN_VALUE|POP_TOP|JUMP_.*")


def hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:6]


def _describe_instruction(instruction: dis.Instruction) -> tuple[str, object]:
    name, value = instruction.opname.replace("_BORROW", ""), instruction.argval
    if instruction.opcode in dis.hasconst:
        return name, sorted(map(ascii, value)) if isinstance(value, frozenset) else None if isinstance(
            value, CodeType
        ) else value
    is_positional = instruction.opcode in (*dis.hasname, *dis.hasjrel, *dis.hasfree)
    return name, None if is_positional else instruction.arg


def describe_code(code: CodeType) -> tuple[str, dict[int, list[tuple[str, object]]]]:
    """Return a digest of the function, and each line's operations, which also omit the variables that they use."""
    instructions, operations = [], defaultdict(list)
    for instruction in dis.get_instructions(code):
        if not _LAYOUT_INSTRUCTIONS.fullmatch(instruction.opname):
            instructions.append(_describe_instruction(instruction))
            if instruction.positions and not _DATA_MOVEMENT.fullmatch(instruction.opname):
                operations[instruction.positions.lineno or 0].append(instructions[-1])
    return hash_value(instructions), operations


def sum_operations(operations: list[tuple[str, object]]) -> int:
    return sum(int(hash_value(operation), 16) for operation in operations if operation[0] != "CALL")
