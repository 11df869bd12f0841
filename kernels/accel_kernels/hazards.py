"""Finds register races around Hopper's asynchronous matrix products, in the machine code.

A `wgmma` (`HGMMA` in SASS) may take its left operand from registers, and reads them at some time between its issue and
the wait that covers it. A write to them in between changes the product or not, depending on timing. Neither the
interpreter nor the PTX shows this, since ptxas assigns the registers.

Products are waited for in groups: one marked `gsb0` closes a group, and `WARPGROUP.DEPBAR.LE gsb0, N` waits until at
most the N newest groups are in flight.
"""

import re
from typing import NamedTuple

_LABEL = re.compile(r"([.$\w]+):")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_REGISTER = re.compile(r"R(\d+)(?:\.reuse)?")
_PREDICATE = re.compile(r"!?U?P[\dT]")

_PRODUCTS = ("HGMMA", "QGMMA", "IGMMA")
_OPERAND_REGISTERS = 4  # a thread's share of the left operand, whatever its type
_JUMPS = ("BRA", "BRX", "CALL")
_PATH_ENDS = ("BRA", "BRX", "RET", "EXIT")
_READS_FIRST_OPERAND = ("BAR", "BRX", "CALL", "RET", "WARPSYNC", "NANOSLEEP")
_PREDICATE_THEN_RESULT = ("SHFL", "LOP3", "ATOM", "ATOMG")


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str  # "LDS"
    modifiers: tuple[str, ...]  # ("U8",)
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{'.'.join([self.opcode, *self.modifiers])} {', '.join(self.operands)} at {self.address:#x}"


class Hazard(NamedTuple):
    product: Instruction
    write: Instruction

    def __str__(self) -> str:
        return f"{self.write} overwrites an operand of {self.product}"


def has_register_operands(ptx: str) -> bool:
    """Whether a product takes its left operand from registers, without which there can be no hazard."""
    return re.search(r"wgmma\.mma_async\S*\s*\{[^}]*\},\s*\{", ptx) is not None


def has_partial_waits(ptx: str) -> bool:
    """Whether a wait leaves products in flight. Every hazard known so far follows such a wait."""
    return re.search(r"wgmma\.wait_group\S*\s+[1-9]", ptx) is not None


def find(sass: str) -> list[Hazard]:
    """Each product whose register operand can be overwritten in flight, given the output of `nvdisasm -c`."""
    code, labels = _parse(sass)
    hazards = []
    for index, product in enumerate(code):
        if _operand_registers(product) and (write := _early_write(code, labels, index)):
            hazards.append(Hazard(product, write))
    return hazards


def _parse(sass: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the index of the one that follows each label."""
    code: list[Instruction] = []
    labels = {}
    for line in sass.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif instruction := _INSTRUCTION.match(line):
            address, guard, name, rest = instruction.groups()
            opcode, *modifiers = name.split(".")
            operands = [operand.strip() for operand in rest.split(",")]
            code.append(Instruction(int(address, 16), bool(guard), opcode, tuple(modifiers), tuple(operands)))
    return code, labels


def _early_write(code: list[Instruction], labels: dict[str, int], start: int) -> Instruction | None:
    """Follows every path from the product at `start` to the wait that covers it, looking for a write to its operand."""
    registers = _operand_registers(code[start])
    # With more groups than this closed, every wait covers the product. Counting no further makes the search finite.
    enough = 1 + max(filter(None, map(_groups_left, code)), default=0)

    # A state is an instruction's index, and the groups closed before it, starting with the product's own.
    pending = [(start + 1, int(_closes_group(code[start])))]
    seen = set()
    while pending:
        index, closed = state = pending.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        instruction = code[index]
        if registers & _written_registers(instruction):
            return instruction
        left = _groups_left(instruction)
        if left is not None and closed > left:
            continue
        closed = min(closed + _closes_group(instruction), enough)
        pending += [(successor, closed) for successor in _successors(instruction, index, labels)]
    return None


def _successors(instruction: Instruction, index: int, labels: dict[str, int]) -> list[int]:
    targets = []
    if instruction.opcode in _JUMPS:
        names = re.findall(r"[.$\w]+", " ".join(instruction.operands))
        targets = [labels[name] for name in names if name in labels]
    # A branch can also have its condition as an operand: `BRA P1, target` or `BRA.DIV UR4, target`.
    conditional = instruction.predicated or (instruction.opcode == "BRA" and len(instruction.operands) > 1)
    if conditional or instruction.opcode not in _PATH_ENDS:
        targets.append(index + 1)
    return targets


def _closes_group(instruction: Instruction) -> bool:
    return instruction.opcode in _PRODUCTS and "gsb0" in instruction.operands and not instruction.predicated


def _groups_left(instruction: Instruction) -> int | None:
    """How many groups a wait leaves in flight; None for anything that is not sure to wait."""
    if instruction.opcode == "WARPGROUP" and "DEPBAR" in instruction.modifiers and not instruction.predicated:
        return int(instruction.operands[1], 16)
    return None


def _operand_registers(instruction: Instruction) -> set[int]:
    """Those of a product's left operand; none if that is in shared memory, or for another instruction."""
    return _registers(instruction.operands[1], _OPERAND_REGISTERS) if instruction.opcode in _PRODUCTS else set()


def _written_registers(instruction: Instruction) -> set[int]:
    # A product's own result is no hazard to earlier products, since they run in order.
    if instruction.opcode in _PRODUCTS or instruction.opcode in _READS_FIRST_OPERAND:
        return set()
    result = instruction.operands[0]
    if instruction.opcode in _PREDICATE_THEN_RESULT and _PREDICATE.fullmatch(result):
        result = instruction.operands[1]
    return _registers(result, _result_width(instruction))


def _result_width(instruction: Instruction) -> int:
    """In registers."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode == "LDSM":
        return int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    if "128" in modifiers or opcode in ("HMMA", "IMMA"):
        return 4
    if "64" in modifiers or "WIDE" in modifiers or (opcode == "CS2R" and "32" not in modifiers):
        return 2
    return 1


def _registers(operand: str, count: int) -> set[int]:
    first = _REGISTER.fullmatch(operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
