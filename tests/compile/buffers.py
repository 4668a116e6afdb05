"""Reads XLA's buffer assignment, to see which memory each GPU kernel is given.

A Mosaic kernel writes an aliased result only through its operand's pointer. It assumes that every other
result is memory of its own, and that each buffer is aligned, row-major and in the device's memory. Neither
the interpreter nor the PTX machine can see whether XLA keeps to that.
"""

import itertools
import math
import re
from typing import NamedTuple

ALIGNMENT = 256


class Span(NamedTuple):
    allocation: int
    start: int
    stop: int

    def overlaps(self, other):
        return self.allocation == other.allocation and self.start < other.stop and other.start < self.stop


class Instruction(NamedTuple):
    name: str
    operands: list[str]
    text: str

    @property
    def opcode(self):
        return re.search(r" ([a-z-]+)\(", self.text)[1]

    @property
    def types(self):
        """Each result's element bytes, sizes and layout."""
        found = re.findall(
            r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\](?:\{(.*?)\})?", self.text.split(f" {self.opcode}(")[0]
        )
        bits = [int((re.findall(r"\d+", name) or [8])[0]) for name, _, _ in found]
        return [(n // 8, numbers(sizes), layout) for n, (_, sizes, layout) in zip(bits, found, strict=True)]


def numbers(text):
    return [int(x) for x in re.findall(r"\d+", text)]


def read_spans(assignment, values):
    """The memory of each array that an instruction gives, by its name and then by its place in a tuple."""
    by_value, spans = {}, {}
    for allocation, listing in re.findall(r"^allocation (\d+):(.*?)(?=^\S|\Z)", assignment, re.S | re.M):
        for value, size, offset in re.findall(r"<(\d+) .*\(size=(\d+),offset=(\d+)\): [^(]", listing):
            by_value[value] = Span(int(allocation), int(offset), int(offset) + int(size))
    for value, positions in re.findall(r"^<(\d+) .*\n positions:\n((?:  .*\n)*)", values, re.M):
        for name, place in re.findall(r"  (\S+)(?: \{(.*)\})?", positions) if value in by_value else ():
            spans.setdefault(name, {})[place] = by_value[value]
    return spans


def read_computations(hlo):
    def instruction(name, text):
        operands = re.search(r" [a-z-]+\(([^)]*)\)", text)[1]
        return Instruction(name, re.findall(r"%([\w.#-]+)", operands), text)

    return {
        name: [instruction(*line) for line in re.findall(r"^  (?:ROOT )?%(\S+) = (.*)", body, re.M)]
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", hlo, re.M)
    }


def parameters_behind(kernel, computation):
    """The numbers of a fusion's parameters that its kernel reads, whole or through a slice."""
    inside, numbers, pending = {x.name: x for x in computation}, set(), list(kernel.operands)
    while pending:
        instruction = inside[pending.pop()]
        pending += instruction.operands
        numbers.update(map(int, re.findall(r" parameter\((\d+)\)", instruction.text)))
    return numbers


def aliases_of_fusion(kernel, aliases, computation):
    """Maps a fusion's results to its operands, as `aliases` does its kernel's, or returns None.

    XLA keeps them only if the kernel is the fusion's root, and gets each straight from a parameter.
    """
    inside = {x.name: x for x in computation}
    operands = {place: inside[kernel.operands[number]] for place, number in aliases.items()}
    if aliases and (kernel != computation[-1] or any(x.opcode != "parameter" for x in operands.values())):
        return None
    return {place: int(re.search(r" parameter\((\d+)\)", x.text)[1]) for place, x in operands.items()}


def offsets_of(cut, whole):
    """The bytes into `whole` at which a slice or an update starts, and by which a loop moves it on."""
    if configured := re.findall(r'"byte_(?:offset|stride)":"(-?\d+)"', cut.text):
        return map(int, configured)
    assert cut.opcode == "slice", "the dump has a form that is not known"
    ((size, shape, layout),) = whole.types
    order = numbers(layout)  # From the innermost axis out.
    strides = {axis: size * math.prod(shape[inner] for inner in order[:i]) for i, axis in enumerate(order)}
    return [sum(int(start) * strides[axis] for axis, start in enumerate(re.findall(r"\[(\d+):", cut.text)))]


def faults_of_cuts(fusion):
    """A kernel that is fused with a slice or an update gets a pointer into the larger array."""
    inside = {x.name: x for x in fusion}
    for cut in (x for x in fusion if x.opcode in ("slice", "dynamic-slice", "dynamic-update-slice")):
        for offset in offsets_of(cut, inside[cut.operands[0]]):
            if offset % ALIGNMENT:
                yield f"{cut.name} gives a kernel a misaligned pointer, {offset} bytes into its array"


def faults_of_layouts(kernel, computation):
    inside = {x.name: x for x in computation}
    types = [*kernel.types]
    for name, _, element in (operand.partition("#") for operand in kernel.operands):
        types.append(inside[name].types[int(element or 0)])
    for _, shape, layout in types:
        if layout != ",".join(map(str, reversed(range(len(shape))))):  # It would name another memory too.
            yield f"{kernel.name} has a buffer {shape} with the layout {{{layout}}}"


def faults_of(call, read, aliases, spans):
    """`call` is a kernel or its fusion. It reads the operands `read`, and `aliases` maps results to some."""
    names = {number: call.operands[number].partition("#") for number in read}  # `name#2` is in a tuple.
    operands = {number: spans[name][element] for number, (name, _, element) in names.items()}
    for span in (*operands.values(), *spans[call.name].values()):
        if span.start % ALIGNMENT:
            yield f"{call.name} gets a misaligned pointer, {span.start} bytes into an allocation"
    for (place, result), (other, neighbour) in itertools.combinations(spans[call.name].items(), 2):
        if result.overlaps(neighbour):
            yield f"{call.name}: results {{{place}}} and {{{other}}} share a buffer"
    for place, result in spans[call.name].items():
        for number, operand in operands.items():
            if aliases.get(place) == number and operand != result:
                yield f"{call.name}: result {{{place}}} is not in the buffer of operand {number}"
            if aliases.get(place) != number and operand.overlaps(result):
                yield f"{call.name}: result {{{place}}} is written over operand {number}"


def find_faults(hlo, assignment, values):
    """What is wrong with the kernels' buffers, and how many kernels there are."""
    computations, spans = read_computations(hlo), read_spans(assignment, values)
    everything = [x for computation in computations.values() for x in computation]
    fusions = {found[1]: x for x in everything if (found := re.search(r" calls=%([\w.-]+)", x.text))}
    faults, kernels = [], 0
    for name, computation in computations.items():
        for kernel in (x for x in computation if 'custom_call_target="mosaic_gpu' in x.text):
            kernels += 1
            aliases = {place: int(n) for place, n in re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", kernel.text)}
            faults += faults_of_layouts(kernel, computation)
            if name not in fusions:
                faults += faults_of(kernel, range(len(kernel.operands)), aliases, spans)
            elif (kept := aliases_of_fusion(kernel, aliases, computation)) is None:
                faults.append(f"{kernel.name} is in place, but inside {name}, which drops its aliasing")
            else:
                faults += faults_of_cuts(computation)
                faults += faults_of(fusions[name], parameters_behind(kernel, computation), kept, spans)
    return faults, kernels


def check_dump(folder):
    """`folder` has XLA's dump of one program."""
    parts = ("", "-buffer-assignment", "-buffer-assignment-values")
    hlo, *others = (next(folder.glob(f"*after_optimizations{part}.txt")).read_text() for part in parts)
    faults, kernels = find_faults(hlo, *others)
    assert kernels == hlo.count('custom_call_target="mosaic_gpu'), "the dump has a form that is not known"
    assert not faults, "\n".join(faults)
