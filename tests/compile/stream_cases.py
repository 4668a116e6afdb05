"""The compile checks of the norm and of `sum` share these calls, and this count of passes."""

import math
import re

from jaxops._cli.cases.norm import norm as norm_call
from jaxops._cli.cases.sum import total as sum_call
from tests.compile.cases import for_compiler


def norm(*sizes, **options):
    return for_compiler(norm_call(*sizes, **options))


def total(*sizes):
    return for_compiler(sum_call(*sizes))


PAST_32_BITS = {
    "sum-whole": total((1 << 33,), None),
    "sum-outer": total((1 << 18, 1 << 15), 0),
    "norm": norm((1 << 21, 4096)),
}


def passes(compiled, case):
    """How many of the program's operations read an array as large as the first argument."""
    text, size = compiled.as_text(), case.args(None)[0].size
    large, count = set(), 0
    pattern = r"(%[\w.-]+) = (.*?) ([a-z-]+)\(([^)]*)\)"
    for name, types, operation, operands in re.findall(pattern, text[text.index("ENTRY") :]):
        shapes = re.findall(r"\[([\d,]+)\]", types)
        if any(math.prod(map(int, shape.split(","))) >= size for shape in shapes):
            large.add(name)
        # The last two are a TPU's prefetch into vector memory, which takes the place of the next read.
        if operation not in ("bitcast", "tuple", "get-tuple-element", "copy-start", "copy-done"):
            count += bool(large & set(re.findall(r"%[\w.-]+", operands)))
    return count


def assert_one_pass(compiled, case):
    if case.tuned:
        assert compiled.memory_analysis().temp_size_in_bytes <= case.scratch
        assert passes(compiled, case) == 1
