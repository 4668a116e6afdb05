"""One small call of every public operator, for the suites that hold them all to the same rules."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import compat
from jaxops._cli.cases.example import LENGTHS, QUERIES, SLOTS, Example, Labelled, ints
from jaxops._cli.cases.norm import GIVEN_SCALE
from jaxops._cli.cases.table import RECORDS
from tests.support.marks import usual_on
from tests.support.oracle import f64

SIZES = {"B": 2, "T": 4, "H": 4, "G": 2, "D": 32, "S": 64, "K": 3, "P": 17, "p": 8, "L": 2, "N": 2, "1": 1}


def make(array, rng):
    shape = [SIZES[axis] for axis in array.axes]
    if array.distinct:
        values = rng.permutation(np.arange(array.low, array.high, dtype=array.dtype))
        return values[: np.prod(shape)].reshape(shape)
    return np.asarray(rng.integers(array.low, array.high, shape) * array.unit, array.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """An `Example`, as a function of its arrays."""

    function: Callable
    arrays: dict[str, Labelled]
    options: dict
    results: tuple[str, ...]
    divides: str
    derivative: str | None

    @classmethod
    def of(cls, example):
        arrays = {name: x for name, x in example.arguments.items() if isinstance(x, Labelled)}
        options = {name: x for name, x in example.arguments.items() if name not in arrays}
        results = tuple(example.results.split())
        return cls(example.function, arrays, options, results, example.divides, example.derivative)

    @property
    def large(self):
        """Caches and keys, which must never be gathered or repeated."""
        return tuple(name for name, x in self.arrays.items() if "D" in x.axes and {"S", "P"} & set(x.axes))

    @property
    def written(self):
        """The cache that the call returns, and so may write in place."""
        return next((name for name in self.large if self.results == (self.arrays[name].axes,)), None)

    def __call__(self, arrays):
        return jax.tree.leaves(self.function(**arrays, **self.options))

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        return {name: make(array, rng) for name, array in self.arrays.items()}

    @property
    def floats(self):
        return [name for name, array in self.arrays.items() if array.dtype == np.float32]

    def gradient(self, arrays, call=None):
        """Of a fixed function of the float results, for each float argument."""

        def loss(floats):
            results = [x for x in (call or self)(arrays | floats) if jnp.issubdtype(x.dtype, jnp.floating)]
            return (
                sum(jnp.sin(jnp.where(jnp.isfinite(x), x, 0).astype("f") / 64 + 1).sum() for x in results)
                + 0.0
            )

        return jax.grad(loss)({name: arrays[name] for name in self.floats})


def by_name(examples):
    return {x.name or x.function.__name__: Operator.of(x) for x in examples}


def merge_attention(out, lse):
    return jaxops.merge_attention((out, lse), (out, lse))


ASCEND = dict(query=Labelled("BTHD"), key=Labelled("BS1D"), weights=Labelled("BTH"))
ASCEND |= dict(actual_seq_lengths_key=LENGTHS)
GRAPHCORE = dict(cache=Labelled("BSGD"), step=ints("1", 0, 3), input=Labelled("BTGD"))
GRAPHCORE |= dict(max_len=64, step_len=4, sequence_axis=1)
DROP_IN = dict(query=QUERIES, key=Labelled("BSGD"), value=Labelled("BSGD"), key_value_seq_lengths=LENGTHS)
CUDNN = dict(container=Labelled("PGpD"), seq_len=ints("B111", 0, 17), page_table=ints("B1N1", -1, 17))

# These only rearrange arguments around an operator, or have no implementations, so they have no record.
WRAPPERS = [
    Example(jaxops.key_range_from_segment_ids, dict(segment_ids=ints("BT", -1, 2)), "BT BT", "BT"),
    Example(jaxops.key_range_from_offsets, dict(q_offsets=ints("BN", 0, 5), queries=4), "BT BT", "B"),
    Example(merge_attention, dict(out=Labelled("BTHD"), lse=Labelled("BTH")), "BTHD BTH"),
    Example(jaxops.dot_product_attention, DROP_IN, "BTHD", derivative="reverse"),
    Example(compat.sum_dim, dict(inp=Labelled("BTD"), dim=1), "BD", "BT"),
    Example(compat.npu_quant_rms_norm, GIVEN_SCALE, "BTD", "BT"),
    Example(compat.graphcore_kv_cache, GRAPHCORE, "BSGD BSGD", "BH"),
    Example(compat.cudnn_paged_cache_load, CUDNN, "BGSD", "BH"),
    Example(compat.npu_lightning_indexer, dict(ASCEND, sparse_count=3), "BT1K BT1K", derivative="reverse"),
    Example(
        compat.npu_lightning_indexer_grad,
        dict(ASCEND, dy=Labelled("BTK"), sparse_indices=SLOTS),
        "BTHD BS1D BTH",
    ),
]
EXAMPLES = [example for record in RECORDS for example in record.examples]
OPERATORS = by_name(EXAMPLES)
ALL = OPERATORS | by_name(WRAPPERS)
FURTHER_FORMS = {example.name for example in EXAMPLES if example.name}  # No function has these names.
DIFFERENTIABLE = [name for name, op in ALL.items() if op.derivative and op.floats]


def each_operator(names=ALL, *, xla=ALL, gpu=(), tpu=()):
    """Parametrises `name`. Each implementation's argument lists the operators that it runs by default."""
    default = {"xla": xla, "gpu": gpu, "tpu": tpu}
    assert {*xla, *gpu, *tpu} <= set(ALL)

    def case(name):
        keep = [implementation for implementation, operators in default.items() if name in operators]
        return pytest.param(name, marks=usual_on(*keep))

    return pytest.mark.parametrize("name", list(map(case, names)))


only_xla = pytest.mark.parametrize("implementation", ["xla"], indirect=True)


def stack(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


@functools.cache
def by_reference(name):
    call = jaxops.use_implementation("reference")(ALL[name].__call__)
    return jax.jit(jax.default_matmul_precision("highest")(call))


@functools.cache
def expected(name, seed=0):
    return jax.device_get(by_reference(name)(ALL[name].arguments(seed)))


@functools.cache
def expected_gradient(name):
    return jax.device_get(jax.jit(lambda x: ALL[name].gradient(x, by_reference(name)))(ALL[name].arguments()))


def assert_close(got, want):
    """A GPU kernel keeps 16 bits of a float32 operand, and a quantised value may round either way."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(f64(x), f64(y), rtol=1e-4, atol=1 if x.dtype == np.int8 else 1e-4)
