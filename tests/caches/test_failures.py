"""What raises eagerly fails its sequence under `jit`. `test_allocator.py` tries that in random orders."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType

import jaxops
from tests.support.marks import in_ci, unusual, unusual_but, unusual_case
from tests.support.meshes import make_mesh, place
from tests.support.operator_table import stack
from tests.support.oracle import F32

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = {"layers": 1, "sequences": 2, "max_len": 16, "kv_heads": 2, "head_dim": 1, "dtype": F32}
CREATE = {
    "paged": functools.partial(jaxops.PagedKVCache.create, pages=8, page_size=4, prefixes=1, **SIZES),
    "contiguous": functools.partial(jaxops.KVCache.create, **SIZES),
}
contiguous_by_default = pytest.mark.parametrize("tree", unusual_but(["contiguous"], CREATE))


def count(*shape):
    """Rows that hold 1, 2, ... along the last of these axes."""
    return np.broadcast_to(np.arange(1, shape[-1] + 1, dtype=F32)[:, None, None], (*shape, 2, 1))


def means(cache, layer, *shape, **options):
    """Queries are zeros, so an output is the mean of what it sees."""
    return cache.attend(layer, np.zeros((*shape, 2, 1), F32), **options)[..., 0, 0]


@functools.cache
def filled(tree):
    """Each sequence holds 1, 2, 3, which are its step's."""
    return CREATE[tree]().append(count(1, 2, 3), count(1, 2, 3))[0]


FIRST, SECOND, BOTH, NEITHER = [True, False], [False, True], [True, True], [False, False]
ROWS = count(1, 2, 8)
MISUSES = {
    "fork-source": (lambda x, n: x.fork(n, 0), 9, r"source is outside \[0, 2\)", FIRST),
    "fork-target": (lambda x, n: x.fork(0, n), 2, r"target is outside \[0, 2\)", NEITHER),
    "fork-twice": (lambda x, n: x.fork(n, [1, 1]), [0, 1], "target repeats an index", SECOND),
    "reorder": (lambda x, n: x.reorder(n), [0, 5], r"sources is outside \[0, 2\)", SECOND),
    "free": (lambda x, n: x.free(n), 2, r"finished is outside \[0, 2\)", NEITHER),
    "free-mask": (lambda x, n: x.free(n), [0, 0, 0, 1], "finished repeats an index.*bool", BOTH),
    "rewind": (lambda x, n: x.rewind(n), [4, 0], "counts is above rewindable", FIRST),
    "rewind-negative": (lambda x, n: x.rewind(n), [0, -1], "counts has a negative entry", SECOND),
    "extend": (lambda x, n: x.extend(n)[0], [-1, 0], "counts has a negative entry", FIRST),
    "append": (lambda x, n: x.append(ROWS, ROWS, n)[0], [20, 0], "counts is above T", FIRST),
    "layer": (lambda x, n: x.write(n, count(2, 3), count(2, 3)), 5, "layer is", BOTH),
    "rows": (lambda x, n: x.write(n, count(5), count(5)), 0, "k has room for 5 rows", SECOND),
    "load-prefix": (lambda x, n: x.load_prefix(0, n), 9, r"prefix is outside \[0, 1\)", FIRST),
    "load-length": (lambda x, n: x.load_prefix(1, 0, n), 1, "length is outside", SECOND),
    "load-saved": (lambda x, n: x.save_prefix(0, n).load_prefix(0, 0), 2, "sequence is outside", FIRST),
}
BY_DEFAULT = [("contiguous", name) for name in ("fork-source", "free-mask", "append", "layer", "rows")]
BY_DEFAULT += [("paged", "load-prefix")]
CASES = [(tree, name) for tree in CREATE for name in MISUSES if tree == "paged" or "load" not in name]


@pytest.mark.parametrize(("tree", "name"), [x if x in BY_DEFAULT else unusual_case(*x) for x in CASES])
def test_a_bad_value_raises_or_fails_its_sequences_and_checkify_names_it(tree, name):
    misuse, value, message, failed = MISUSES[name]
    with pytest.raises(ValueError, match=message):
        misuse(filled(tree), np.int64(value))

    error, cache = jax.jit(checkify.checkify(misuse))(filled(tree), np.int32(value))
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        error.throw()
    assert cache.failed.tolist() == failed
    assert cache.read(0)[0][:, :4, 0, 0].tolist() == [[0] * 4 if x else [1, 2, 3, 0] for x in failed]
    cache, admitted = cache.extend(1)
    assert admitted.tolist() == [not x for x in failed]
    assert cache.positions((2, 1)).tolist() == [[-1 if x else 3] for x in failed]
    np.testing.assert_array_equal(means(cache, 0, 2, 1), [[np.nan if x else 6 / 4] for x in failed])
    assert not cache.free(cache.failed).failed.any()


@contiguous_by_default
def test_packed_rows_that_run_out_fail_only_their_own_sequence(tree):
    @jax.jit
    def step(cache, counts):
        cache = cache.extend(counts)[0].write(0, count(8), count(8))
        return cache.failed, cache.attend(0, np.zeros((8, 2, 1), F32), return_lse=True)

    failed, (out, lse) = step(CREATE[tree](), np.int32([6, 4]))
    assert failed.tolist() == SECOND
    np.testing.assert_allclose(out[:, 0, 0], [1, 1.5, 2, 2.5, 3, 3.5, np.nan, np.nan], rtol=1e-2)
    np.testing.assert_allclose(lse[:, 0], np.log([1, 2, 3, 4, 5, 6, np.nan, np.nan]), atol=1e-2)
    # The first is refused, and the sum of the counts does not fit in 32 bits.
    assert step(CREATE[tree](), np.int32([2**31 - 1, 4]))[0].tolist() == SECOND


def test_too_few_queries_or_a_wrong_layer_attend_to_nan_and_select_nothing():
    def look(cache, layer):
        q = np.ones((2, 2, 1, 1), F32)
        scores, indices = cache.select("index", layer, q, q[..., 0], top_k=1)
        return means(cache, layer, 2, 2), means(cache, layer, 2, 2, indices=indices), scores, indices

    cache = CREATE["paged"]().with_pool("index", heads=1, head_dim=1).extend([4, 2])[0]
    cache = cache.write(0, count(2, 4), count(2, 4)).write_pool("index", 0, count(2, 4)[:, :, :1])
    for misuse in (look, lambda cache, layer: means(cache, layer, 2, 2)):
        with pytest.raises(ValueError, match=r"q has room for 2 rows.*counts is \[4, 2\]"):
            misuse(cache, 0)
    dense, sparse, scores, indices = jax.jit(look)(cache, 0)
    np.testing.assert_allclose(dense, [[np.nan, np.nan], [1, 1.5]], rtol=1e-2)
    np.testing.assert_allclose(sparse, [[np.nan, np.nan], [1, 2]], rtol=1e-2)
    assert scores[..., 0].tolist() == [[-np.inf, -np.inf], [1, 2]]
    assert indices[..., 0].tolist() == [[-1, -1], [0, 1]]

    dense, sparse, _, indices = jax.jit(look)(cache, 1)
    assert np.isnan(dense).all() and np.isnan(sparse).all() and (indices == -1).all()
    with pytest.raises(ValueError, match="layer is 1 but the cache has 1 layers"):
        cache.read(jnp.int32(1))


@unusual
@pytest.mark.parametrize("tree", CREATE)
def test_a_tree_that_is_too_small_for_a_packed_sequence_fails_its_rows(tree):
    mask = np.broadcast_to(np.tri(2, dtype=bool), (2, 2, 2))
    cache = CREATE[tree]().extend([3, 2])[0].write(0, count(5), count(5))
    for look, want in [
        (lambda x: means(x, 0, 5, tree_mask=mask), [np.nan, np.nan, np.nan, 4, 4.5]),
        (lambda x: x.positions((5,), tree_mask=mask), [-1, -1, -1, 0, 1]),
    ]:
        with pytest.raises(ValueError, match="tree_mask has room for 2 rows"):
            look(cache)
        np.testing.assert_allclose(jax.jit(look)(cache), want, rtol=1e-2)


@pytest.mark.parametrize("tree", CREATE)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"k_scale": x}, "k_scale must be above 0") for x in (0.0, -1, np.nan, 1e-40, 1e50, [1, 0])),
        ({"v_scale": np.inf}, "v_scale must be above 0 and finite"),
        ({"v_scale": 1j}, "expected a real scalar"),
        ({"dtype": jnp.float8_e8m0fnu}, "dtype is float8_e8m0fnu"),
        ({"dtype": jnp.float4_e2m1fn}, "dtype is float4_e2m1fn"),
    ],
)
def test_create_refuses_a_scale_or_a_type_that_cannot_hold_the_tokens(tree, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CREATE[tree](**changes)


def test_a_traced_scale_that_is_wrong_fails_every_sequence():
    create = jax.jit(lambda scale: CREATE["contiguous"](v_scale=scale))
    assert create(0.0).failed.all() and not create(2.0).failed.any()


def serve(cache, rows, sources, counts):
    """Two steps in a loop, each with a loop over the layers. Gives each sequence's last first row."""

    def layer(cache, index):
        cache = cache.write(index, rows, rows)
        return cache, cache.attend(index, 0 * rows)

    def step(cache, _):
        return jax.lax.scan(layer, cache.extend(counts)[0], jnp.arange(1))

    cache, out = jax.lax.scan(step, cache if sources is None else cache.reorder(sources), length=2)
    return cache, out[1, 0, :, 0]


@in_ci
@contiguous_by_default
def test_under_vmap_and_scan_a_failure_stays_in_its_own_cache(tree):
    calls = [([0, 1], [2, 2]), ([9, 1], [2, 2]), ([0, 1], [2, 3])]
    arguments = stack([(CREATE[tree](), count(2, 2), *np.int32(call)) for call in calls])
    cache, out = jax.jit(jax.vmap(serve), donate_argnums=0)(*arguments)
    assert cache.failed.tolist() == [NEITHER, FIRST, SECOND]
    np.testing.assert_allclose(out[..., 0, 0], np.where(cache.failed, np.nan, 4 / 3), rtol=1e-2)


@in_ci
@contiguous_by_default
@pytest.mark.parametrize("kind", unusual_but(["explicit"], ["explicit", "auto", "manual"]))
def test_on_a_mesh_every_device_fails_the_same_sequence(tree, kind):
    mesh = make_mesh(AxisType.Auto if kind == "auto" else AxisType.Explicit)
    b = "x" if tree == "contiguous" else None
    specs = (CREATE[tree]().partition_specs(heads="y", sequences=b), jax.P(b, None, "y"), jax.P(b))
    arguments = (CREATE[tree](), count(2, 2), np.int32([2, 3]))

    def step(cache, rows, counts):
        return serve(cache, rows, None, counts)

    step = jax.shard_map(step, out_specs=(specs[0], jax.P(b, "y"))) if kind == "manual" else step
    with jax.set_mesh(mesh):
        cache, out = jax.device_get(jax.jit(step, donate_argnums=0)(*place(arguments, specs, mesh)))
    assert cache.failed.tolist() == SECOND
    np.testing.assert_allclose(out[..., 0], [[4 / 3] * 2, [np.nan] * 2], rtol=1e-2)
