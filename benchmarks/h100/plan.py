"""What a compiled program launches, moves and sends, read from its optimized HLO."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from benchmarks.h100.compiler import compiled

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(,.*)?$", re.M)
_NAME = re.compile(r"%([\w.\-]+)")
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_SLICES = {"slice", "dynamic-slice", "gather"}
# These write part of their first operand in place. The value is the position of what they write.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}
_COLLECTIVE = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute")


class Plan(NamedTuple):
    """Figures for one device. A loop's body counts once for each trip.

    Attributes:
        launches: Kernels and library calls.
        traffic: The bytes that they read and write.
        temporaries: The bytes of memory that are neither arguments nor results.
        rounds: Collectives, after XLA has combined those that it can.
        sent: The bytes that they send: the larger of operands and results, and twice that for an
            all-reduce, which is a reduce-scatter and an all-gather.
    """

    launches: int
    traffic: int
    temporaries: int
    rounds: int
    sent: int


class Launch(NamedTuple):
    name: str
    kind: str  # The opcode, or the function that a library call names.
    result: str
    traffic: int
    sent: int | None  # None unless it is a collective.


class _Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def size(self) -> int:
        arrays = re.findall(r"([a-z]+)(\d*)\w*\[([\d,]*)\]", self.result)
        if self.opcode == "custom-call" and len(arrays) > 1 and arrays[-1][1] == "8":
            arrays.pop()  # A library's workspace.
        return sum(
            int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8
            for _, bits, sizes in arrays
        )

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


_Computation = dict[str, _Instruction]


def plan(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> Plan:
    """Compiles `fn` as `compiler.compiled` does, and reads the result."""
    return plan_of(compiled(fn, *args, **jit_options))


def plan_of(program: jax.stages.Compiled) -> Plan:
    launches = launches_of(program)
    sent = [launch.sent for launch in launches if launch.sent is not None]
    traffic = sum(launch.traffic for launch in launches)
    temporaries = program.memory_analysis().temp_size_in_bytes
    return Plan(len(launches), traffic, temporaries, len(sent), sum(sent))


def launches_of(program: jax.stages.Compiled) -> list[Launch]:
    """Everything that one run launches, in order. A loop of unknown length counts once."""
    module = {}
    for is_entry, name, body in _COMPUTATION.findall(program.as_text()):
        instructions = (_Instruction(*parts) for parts in _INSTRUCTION.findall(body))
        module["ENTRY" if is_entry else name] = {each.name: each for each in instructions}
    return list(_launches(module, "ENTRY"))


def _launches(module: dict[str, _Computation], name: str) -> Iterator[Launch]:
    computation = module[name]
    for each in computation.values():
        if each.opcode == "while":
            trips = int(each.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            yield from trips * list(_launches(module, each.attribute(r"body=%([\w.\-]+)")))
        elif each.opcode == "conditional":
            names = _NAME.findall(each.attributes.split("metadata=")[0])
            branches = (list(_launches(module, name)) for name in names if name in module)
            yield from max(branches, key=lambda branch: sum(launch.traffic for launch in branch))
        elif each.opcode in ("call", "async-start"):
            yield from _launches(module, each.attribute(r"(?:to_apply|calls)=%([\w.\-]+)"))
        elif each.opcode not in _FREE and not each.opcode.endswith("-done"):
            yield _launch(module, computation, each)


def _launch(module: dict[str, _Computation], computation: _Computation, of: _Instruction) -> Launch:
    read, sent = sum(computation[name].size for name in set(of.operands)), None
    if _COLLECTIVE.match(of.opcode):
        # The result of starting a collective holds its operands too.
        has_operands = of.opcode.endswith("-start") and of.opcode != "all-reduce-start"
        written = of.size - read * has_operands
        passes = 2 if of.opcode.startswith("all-reduce") else 1
        traffic, sent = read + written, passes * max(read, written)
    elif of.opcode == "fusion":
        traffic = _fusion_traffic(module[of.attribute(r"calls=%([\w.\-]+)")])
    else:
        touched = (_bytes_read(computation, name, of) for name in set(of.operands))
        traffic = sum(touched) + _bytes_written(computation, of)
    kind = of.attribute(r'custom_call_target="(.*?)"') or of.opcode
    return Launch(of.name, kind, re.sub(r"\{.*?\}|/\*.*?\*/", "", of.result), traffic, sent)


def _fusion_traffic(fusion: _Computation) -> int:
    *_, root = fusion.values()
    parameters = (each for each in fusion.values() if each.opcode == "parameter")
    return sum(_bytes_used(fusion, each) for each in parameters) + _bytes_written(fusion, root)


def _bytes_used(fusion: _Computation, array: _Instruction) -> int:
    """How much of `array` a fusion reads: all of it, unless it only takes slices."""
    users = [each for each in fusion.values() if array.name in each.operands]
    parts = (
        _bytes_used(fusion, user)
        if user.opcode == "bitcast"
        else _bytes_read(fusion, array.name, user)
        for user in users
    )
    return min(array.size, sum(parts)) if users else array.size


def _bytes_read(computation: _Computation, name: str, user: _Instruction) -> int:
    size = computation[name].size
    if name != user.operands[0]:
        return size
    if user.opcode == "scatter":
        return min(size, _bytes_written(computation, user))
    if user.opcode == "dynamic-update-slice":
        return 0
    return min(size, user.size) if user.opcode in _SLICES else size


def _bytes_written(computation: _Computation, by: _Instruction) -> int:
    if by.opcode in ("tuple", "bitcast"):
        return sum(_bytes_written(computation, computation[name]) for name in by.operands)
    return computation[by.operands[_UPDATES[by.opcode]]].size if by.opcode in _UPDATES else by.size
