"""The calls of the norm and of `sum` that both real compilers are given."""

import math
import re

import jax.numpy as jnp

import jaxops
from tests.compile.cases import BF16, F32, FP8, Case, Spec


def norm(shape, dtype=BF16, out=jnp.int8, dynamic=False, residual=None, per_channel=False, odd=False):
    """`residual` is its type. Parameters have the data's type, or float32 with a scale `per_channel`."""
    gamma = Spec(shape[-1:], F32 if per_channel else dtype)
    scale = gamma if per_channel else Spec((), F32)
    terms = [Spec(shape, t) for t in (dtype, residual) if t is not None]
    operator = getattr(jaxops, f"{'add_' * (len(terms) - 1)}{'dynamic_' * dynamic}quant_rms_norm")
    args = (*terms, gamma, gamma, *[scale] * (0 if dynamic else 2))
    return Case(lambda *args: operator(*args, dtype=out), lambda _: args, scratch=None if odd else 1 << 20)


def total(shape, axis, dtype=BF16, out=None, odd=False):
    # Partial sums, far below a copy of the input.
    scratch = (1 << 20) + math.prod(shape) * jnp.dtype(dtype).itemsize // 50
    args = (Spec(shape, dtype),)
    return Case(lambda x: jaxops.sum(x, axis, dtype=out), lambda _: args, scratch=None if odd else scratch)


NORMS = {
    "norm-4096": norm((32768, 4096)),
    "norm-7168-dynamic-fp8": norm((8, 4096, 7168), out=FP8, dynamic=True),
    "norm-4096-add-dynamic": norm((32768, 4096), dynamic=True, residual=BF16),
    "norm-32768-dynamic": norm((4096, 32768), dynamic=True),
    "norm-32768-add-float32": norm((4096, 32768), F32, residual=F32),
    "norm-one-row": norm((1, 4096), dynamic=True, odd=True),
    "norm-576": norm((100, 576), dynamic=True),
    "norm-1000": norm((1000, 1000), residual=F32, per_channel=True),
    "norm-odd-83": norm((3, 5, 83), F32, FP8, dynamic=True, residual=BF16, odd=True),
    "norm-odd-one-element": norm((1,), out=FP8, dynamic=True, odd=True),
}
SUMS = {
    "sum-whole": total((16384, 16384), None),
    "sum-few-long-rows": total((8, 1 << 25), 1),
    "sum-many-short-rows": total((1 << 21, 128), 1),
    "sum-outer": total((16384, 16384), 0),
    "sum-middle-int8": total((64, 1024, 4096), 1, jnp.int8),
    "sum-several": total((64, 64, 64, 1024), (0, 2)),
    "sum-ragged-rows": total((100003, 1000), 1),
    "sum-ragged-columns": total((100003, 1000), 0),
    "sum-odd-3-columns": total((1000003, 3), 0, F32, odd=True),
    "sum-odd-flat": total((1000003,), None, F32, odd=True),
    "sum-odd-5-axes": total((3, 5, 7, 9, 11), (0, 2, 4), jnp.uint16, F32, odd=True),
    "sum-odd-bool": total((83, 83), None, bool, odd=True),
}
CASES = NORMS | SUMS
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
