"""AMD's assembly as a list of instructions, with its branches and loops."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, cached_property

# An instruction's kind is that of the first pattern that matches.
_KINDS = {
    "matrix": r"v_(mfma|wmma)",
    "wait": r"s_(wait|nop|delay)|v_nop",
    "lds": r"ds_",
    "memory": r"(buffer|global|flat|scratch)_",
    "vector": r"v_",
    "scalar": r"s_",
}
_LINE = re.compile(
    r"^(?:(\.\w+):|\s+((?:s|v|ds|buffer|global|flat|scratch)_\w+) ?([^;\n]*))", re.MULTILINE
)
_REGISTERS = re.compile(r"\b([vsa])(?:(\d+)\b|\[(\d+):(\d+)\])|\bvcc")


@dataclass(frozen=True)
class Instruction:
    mnemonic: str
    operands: str

    @property
    def kind(self) -> str:
        return _kind(self.mnemonic)

    @property
    def loads_to_lds(self) -> bool:
        return self.kind == "memory" and self.operands.endswith(" lds")

    @property
    def reads_lds(self) -> bool:
        return self.mnemonic.startswith(("ds_read", "ds_load"))

    @property
    def writes_lds(self) -> bool:
        return self.mnemonic.startswith(("ds_write", "ds_store"))

    def __str__(self) -> str:
        return f"{self.mnemonic} {self.operands}".strip()


class Assembly:
    def __init__(self, text: str) -> None:
        self.instructions: list[Instruction] = []
        # RDNA, which alone has waves of 32, has a counter of its own for stores.
        self.counts_stores_apart = bool(re.search(r"\.wavefront_size: +32", text))
        self._labels: dict[str, int] = {}
        for label, mnemonic, operands in _LINE.findall(text):
            if label:
                self._labels[label] = len(self.instructions)
            else:
                self.instructions.append(Instruction(mnemonic, operands.strip()))

    @cached_property
    def jumps(self) -> dict[int, int]:
        """From each branch's number to that of the instruction which it may go to."""
        return {
            number: self._labels[instruction.operands]
            for number, instruction in enumerate(self.instructions)
            if instruction.mnemonic.startswith(("s_branch", "s_cbranch"))
        }

    @property
    def loops(self) -> list[list[Instruction]]:
        """What lies between each label and a branch back to it."""
        back = ((start, end) for end, start in self.jumps.items() if start <= end)
        return [self.instructions[start : end + 1] for start, end in back]


def registers(operands: str) -> set[str]:
    found = set()
    for file, single, first, last in _REGISTERS.findall(operands):
        if file:
            found |= {f"{file}{n}" for n in range(int(single or first), int(single or last) + 1)}
        else:
            found.add("vcc")
    return found


@cache
def _kind(mnemonic: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.match(pattern, mnemonic))
