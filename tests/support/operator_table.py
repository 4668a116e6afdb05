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
from tests.support.marks import usual_on
from tests.support.oracle import f64

SIZES = {"B": 2, "T": 4, "H": 4, "G": 2, "D": 32, "S": 64, "K": 3, "P": 17, "p": 8, "L": 2, "N": 2, "1": 1}


@dataclasses.dataclass(frozen=True)
class Array:
    """Its axes are keys of `SIZES`. It holds small whole numbers, so that sums in any order agree."""

    axes: str
    low: int = -2
    high: int = 3
    dtype: type = np.float32
    unit: float = 1
    distinct: bool = False

    def make(self, rng):
        shape = [SIZES[axis] for axis in self.axes]
        if self.distinct:
            return rng.permutation(np.arange(self.low, self.high, dtype=self.dtype))[
                : np.prod(shape)
            ].reshape(shape)
        return np.asarray(rng.integers(self.low, self.high, shape) * self.unit, self.dtype)


def ints(axes, low, high, **options):
    return Array(axes, low, high, np.int32, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    function: Callable
    arrays: dict[str, Array]
    results: tuple[str, ...]
    options: dict = dataclasses.field(default_factory=dict)
    large: tuple[str, ...] = ()
    """Caches and keys, which must never be gathered or repeated."""
    written: str | None = None
    derivative: str | None = "formula"
    """Or `"reverse"`, for a hand-written one."""
    divides: str = "BH"
    """Along which of sequences, queries and heads the call runs on its shards."""

    def __call__(self, arrays):
        return jax.tree.leaves(self.function(**arrays, **self.options))

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        return {name: array.make(rng) for name, array in self.arrays.items()}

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


PAGES, TABLE, LENGTHS = Array("LPGpD"), ints("BN", -1, 17, distinct=True), ints("B", 5, 17)
PAGED = {"page_table": TABLE, "lengths": LENGTHS, "layer": ints("", 0, 2)}
PER_HEAD, QUERIES, SLOTS = Array("G", 1, 3), Array("BTHD", unit=0.25), ints("BTK", -1, 16)
INDEXER = {"q": Array("BTHD"), "k": Array("BSD"), "weights": Array("BTH")}
MASKS = {"q_lengths": ints("B", 3, 5), "k_lengths": ints("B", 5, 65)}
ATTENTION = {"q": QUERIES, "k": Array("BSGD"), "sinks": Array("H")}
NORM = {"x": Array("BTD"), "gamma": Array("D"), "beta": Array("D")}
GIVEN_SCALE = {"scale": Array("", 1, 3, unit=0.125), "offset": Array("")}
ASCEND = {"query": Array("BTHD"), "key": Array("BS1D"), "weights": Array("BTH")}
ASCEND |= {"actual_seq_lengths_key": LENGTHS}

OPERATORS = {
    "sum": Operator(jaxops.sum, {"x": Array("BTHD")}, ("BD",), {"axis": (1, 2)}, divides="BTH"),
    "top_k": Operator(jaxops.top_k, {"x": Array("BTS")}, ("BTK", "BTK"), {"k": 3}, divides="BT"),
    "quant_rms_norm": Operator(jaxops.quant_rms_norm, NORM | GIVEN_SCALE, ("BTD",), divides="BT"),
    "dynamic_quant_rms_norm": Operator(jaxops.dynamic_quant_rms_norm, NORM, ("BTD", "BT1"), divides="BT"),
    "add_quant_rms_norm": Operator(
        jaxops.add_quant_rms_norm, NORM | GIVEN_SCALE | {"residual": Array("BTD")}, ("BTD",) * 2, divides="BT"
    ),
    "add_dynamic_quant_rms_norm": Operator(
        jaxops.add_dynamic_quant_rms_norm,
        NORM | {"residual": Array("BTD")},
        ("BTD", "BT1", "BTD"),
        divides="BT",
    ),
    "kv_cache_update": Operator(
        jaxops.kv_cache_update,
        {
            "cache": Array("LBSGD"),
            "update": Array("BTGD"),
            "step": ints("B", -1, 13),
            "scale": PER_HEAD,
            "layer": PAGED["layer"],
        },
        ("LBSGD",),
        large=("cache",),
        written="cache",
    ),
    "kv_cache_shift": Operator(
        jaxops.kv_cache_shift,
        {"cache": Array("BSGD"), "update": Array("BTGD"), "step": ints("", 0, 3)},
        ("BSGD",),
        large=("cache",),
        written="cache",
    ),
    "paged_cache_load": Operator(
        jaxops.paged_cache_load, {"pages": PAGES, **PAGED, "scale": PER_HEAD}, ("BSGD",), large=("pages",)
    ),
    "paged_cache_store": Operator(
        jaxops.paged_cache_store,
        {
            "pages": Array("PGpD"),
            "page_table": TABLE,
            "update": Array("BTGD"),
            "step": ints("B", 0, 13),
            "counts": ints("B", 2, 5),
        },
        ("PGpD",),
        large=("pages",),
        written="pages",
    ),
    "paged_attention": Operator(
        jaxops.paged_attention,
        {"q": QUERIES, "k_pages": PAGES, "v_pages": PAGES, **PAGED, "sinks": Array("H"), "v_scale": PER_HEAD},
        ("BTHD", "BTH"),
        {"return_lse": True},
        large=("k_pages", "v_pages"),
        derivative=None,
    ),
    "lightning_indexer": Operator(
        jaxops.lightning_indexer,
        INDEXER | MASKS | {"k_scale": Array("BS", 1, 3)},
        ("BTK", "BTK"),
        {"top_k": 3},
        large=("k",),
        derivative="reverse",
        divides="BTH",
    ),
    "lightning_indexer_grad": Operator(
        jaxops.lightning_indexer_grad,
        INDEXER | MASKS | {"indices": SLOTS, "dy": Array("BTK")},
        ("BTHD", "BSD", "BTH"),
        large=("k",),
        divides="BTH",
    ),
    "paged_lightning_indexer": Operator(
        jaxops.paged_lightning_indexer,
        {
            "q": Array("BTHD"),
            "k_pages": Array("LP1pD"),
            "weights": Array("BTH"),
            **PAGED,
            "k_scale": Array("LPp", 1, 3),
        },
        ("BTK", "BTK"),
        {"top_k": 3},
        large=("k_pages",),
        divides="BTH",
    ),
    "sparse_attention": Operator(
        jaxops.sparse_attention,
        ATTENTION | {"v": Array("BSGD"), "indices": SLOTS, "scale": Array("", 1, 3, unit=0.125)},
        ("BTHD", "BTH"),
        {"return_lse": True},
        large=("k", "v"),
        derivative="reverse",
        divides="BTH",
    ),
    "range_attention": Operator(
        jaxops.range_attention,
        ATTENTION | MASKS | {"v": Array("BSGD"), "scale": Array("", 1, 3, unit=0.125)},
        ("BTHD", "BTH"),
        {"return_lse": True},
        large=("k", "v"),
        derivative="reverse",
        divides="BTH",
    ),
    "block_sparse_attention": Operator(
        jaxops.sparse_attention,
        ATTENTION | {"v": Array("BSGD"), "indices": ints("BTGK", -1, 16)},
        ("BTHD",),
        {"block_size": 4, "key_range": (2, 47)},
        large=("k", "v"),
        derivative="reverse",
        divides="BTH",
    ),
    "paged_block_sparse_attention": Operator(
        jaxops.paged_sparse_attention,
        {"q": QUERIES, "k_pages": PAGES, **PAGED, "indices": ints("BTGK", -1, 4)},
        ("BTHD",),
        {"v_pages": 32, "block_size": 4},
        large=("k_pages",),
        divides="BTH",
    ),
    "paged_sparse_attention": Operator(
        jaxops.paged_sparse_attention,
        {"q": QUERIES, "k_pages": Array("LP1pD"), **PAGED, "indices": SLOTS, "sinks": Array("H")},
        ("BTHD",),
        {"v_pages": 32},
        large=("k_pages",),
        divides="BTH",
    ),
    "indexer_kl_loss": Operator(
        jaxops.indexer_kl_loss,
        {"scores": Array("BTK"), "indices": SLOTS, **ATTENTION},
        ("BT",),
        large=("k",),
        divides="BTH",
    ),
    "indexer_warmup_loss": Operator(
        jaxops.indexer_warmup_loss,
        {
            "index_q": QUERIES,
            "index_k": Array("BSD"),
            "weights": Array("BTH", unit=0.25),
            **ATTENTION,
            **MASKS,
        },
        ("BT",),
        large=("index_k", "k"),
        derivative="reverse",
        divides="BTH",
    ),
}

# These only rearrange arguments around an operator above, or have no implementations.
WRAPPERS = {
    "key_range_from_segment_ids": Operator(
        jaxops.key_range_from_segment_ids, {"segment_ids": ints("BT", -1, 2)}, ("BT", "BT"), divides="BT"
    ),
    "key_range_from_offsets": Operator(
        jaxops.key_range_from_offsets,
        {"q_offsets": ints("BN", 0, 5)},
        ("BT", "BT"),
        {"queries": 4},
        divides="B",
    ),
    "merge_attention": Operator(
        lambda out, lse: jaxops.merge_attention((out, lse), (out, lse)),
        {"out": Array("BTHD"), "lse": Array("BTH")},
        ("BTHD", "BTH"),
        divides="BTH",
    ),
    "sum_dim": Operator(compat.sum_dim, {"inp": Array("BTD")}, ("BD",), {"dim": 1}, divides="BT"),
    "npu_quant_rms_norm": Operator(compat.npu_quant_rms_norm, NORM | GIVEN_SCALE, ("BTD",), divides="BT"),
    "graphcore_kv_cache": Operator(
        compat.graphcore_kv_cache,
        {"cache": Array("BSGD"), "step": ints("1", 0, 3), "input": Array("BTGD")},
        ("BSGD", "BSGD"),
        {"max_len": 64, "step_len": 4, "sequence_axis": 1},
        large=("cache",),
    ),
    "cudnn_paged_cache_load": Operator(
        compat.cudnn_paged_cache_load,
        {"container": Array("PGpD"), "seq_len": ints("B111", 0, 17), "page_table": ints("B1N1", -1, 17)},
        ("BGSD",),
        large=("container",),
    ),
    "npu_lightning_indexer": Operator(
        compat.npu_lightning_indexer,
        ASCEND,
        ("BT1K", "BT1K"),
        {"sparse_count": 3},
        large=("key",),
        derivative="reverse",
        divides="BTH",
    ),
    "npu_lightning_indexer_grad": Operator(
        compat.npu_lightning_indexer_grad,
        ASCEND | {"dy": Array("BTK"), "sparse_indices": SLOTS},
        ("BTHD", "BS1D", "BTH"),
        large=("key",),
        divides="BTH",
    ),
}
ALL = OPERATORS | WRAPPERS
FURTHER_FORMS = {"block_sparse_attention", "paged_block_sparse_attention"}  # No function has these names.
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
