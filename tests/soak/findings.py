"""What a soak checks, and what it found."""

from collections import defaultdict
from enum import StrEnum

SHOWN = 3


class Check(StrEnum):
    WHOLE = "an answer equals the unbroken one"
    STRUCTURED = "a request that fails gets a structured error, unless its own worker was struck"
    SAVED = "few requests fail"
    INNOCENT = "no request is quarantined, since none is poison"
    SPARED = "no healthy engine is killed"
    REPLACED = "every broken engine is replaced"
    OBEYED = "reloads, drains and restarts are carried out"
    REVIVED = "each process that is killed, frozen or upgraded is replaced"
    REMEMBERED = "a new control has the same drains, and no counter goes back"
    UNPROVOKED = "no process of Lifeline's fails by itself"
    QUIET = "Lifeline logs no internal error, and stops in good order"
    GAUGES = "gauges return to zero"
    MEMORY = "memory stays flat"
    TASKS = "tasks stay flat"
    DESCRIPTORS = "descriptors stay flat"
    CHILDREN = "child processes stay flat"


class Findings:
    """A soak goes on after a finding, since the later ones often explain the first."""

    def __init__(self):
        self.by_check = defaultdict(list)

    def expect(self, check, holds, detail):
        if not holds:
            self.add(check, detail)

    def add(self, check, detail):
        self.by_check[check].append(detail)

    def __str__(self):
        return "\n".join(
            f"FAILED {len(details)} times: {check}\n"
            + "\n".join(f"  {each[:3000]}" for each in details[:SHOWN])
            for check, details in self.by_check.items()
        )
