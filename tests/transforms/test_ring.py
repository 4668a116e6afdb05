"""`range_attention` on keys that stay sharded by position: the ring, and a window's halo."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support import key_offsets, range_checks
from tests.support import range_oracle as oracle
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, in_the_rest
from tests.support.meshes import make_mesh, place, sent
from tests.support.operator_table import assert_close
from tests.support.oracle import BF16, F16, F32, normal
from tests.support.sparse_checks import TOLERANCE

pytestmark = [
    in_ci,
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

P = jax.P
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"explicit": (EXPLICIT,), "auto": (AUTO,), "mixed": (EXPLICIT, AUTO), "mixed back": (AUTO, EXPLICIT)}
TOKENS, SHARD = 32, 8
OVER_FOUR = P(None, ("x", "y"))
SINKS = np.float32([0.5, -np.inf, 3, -1])
DOCUMENTS = tuple(np.repeat(x, [3, 14, 4, 11])[None] for x in ([0, 3, 17, 21], [3, 17, 21, 32]))
ORDER = jaxops.balanced_order(TOKENS, 4)
LENGTHS = np.int32([29, 11])


def rarely(*values, **options):
    return pytest.param(*values, marks=in_the_rest, **options)


def on_mesh(fn, arrays, types="explicit", specs=OVER_FOUR):
    """The results, and the compiled program. Anything that is not an array is passed as it is."""
    mesh = make_mesh(*MESHES[types])
    specs = [specs] * len(arrays) if isinstance(specs, P) else specs
    with jax.set_mesh(mesh):
        placed = {i: place(x, specs[i], mesh) for i, x in enumerate(arrays) if isinstance(x, np.ndarray)}
        call = jax.jit(lambda placed: fn(*(placed.get(i, x) for i, x in enumerate(arrays))))
        compiled = call.lower(placed).compile()
        return compiled(placed), compiled


def check(types="explicit", specs=OVER_FOUR, exchange="ring", keys=TOKENS, form=None, **options):
    """Holds both passes to float64, and returns the collectives."""
    q, k, v = oracle.operands(2, TOKENS, keys, **{"dims": (16, 8)} | (form or {}))
    arrays = (q, k, v, *range_checks.cotangents(q, v))
    got, compiled = on_mesh(
        lambda *x: range_checks.run(*x, exchange=exchange, **options), arrays, types, specs
    )
    out, lse, *gradients = oracle.range_attention(*arrays, **options)
    np.testing.assert_allclose(got[1], lse, atol=1e-4)
    assert_near([got[0], *got[2:]], [out, *gradients], TOLERANCE[q.dtype.type])
    if isinstance(specs, P):
        assert all(x.sharding.is_equivalent_to(got[0].sharding, 4) for x in got[2:] if x.ndim == 4)
    return sent(compiled)


def assert_only_shards_travel(collectives):
    """What is reduced is the count of hops, and the sinks' gradient."""
    assert {kind for kind, size in collectives if size > 4} == {"collective-permute"}


@pytest.mark.parametrize("types", ["explicit", "auto", rarely("mixed"), rarely("mixed back")])
def test_the_ring_with_packed_documents_in_the_balanced_order(types):
    key_range = tuple(x[:, ORDER] for x in DOCUMENTS)
    collectives = check(types, q_positions=ORDER, key_range=key_range, sinks=SINKS)
    if types != "mixed back":  # There the explicit axis is the ring, and XLA moves keys along the other.
        assert_only_shards_travel(collectives)


@in_the_rest
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(causal=False),
        dict(causal=False, key_range=(np.arange(TOKENS) + 3, np.arange(TOKENS) + 12)),
        dict(window=11, q_lengths=LENGTHS, k_lengths=np.int32([32, 20])),
        dict(window=20),
        dict(compression=4, keys=8, sinks=SINKS.clip(-2)),
        dict(keys=64, soft_cap=1.5, scale=0.7),
        dict(form=dict(heads=(4, 1), latent=True), sinks=SINKS),
        dict(form=dict(dtype=BF16), q_lengths=LENGTHS, k_lengths=LENGTHS),
        dict(form=dict(dtype=F16, latent=True), sinks=SINKS),
        dict(form=dict(dtype=BF16), soft_cap=1.5),
    ],
    ids=lambda options: "-".join(options),
)
def test_the_ring_with_each_option(options):
    assert_only_shards_travel(check(**options))


@in_the_rest
@pytest.mark.parametrize("types", ["explicit", "auto"])
@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize(
    "specs", [P(None, ("y", "x")), P("x", "y"), P(None, "y", "x"), P(None, "x")], ids=str
)
def test_beside_other_shardings(specs, window, types):
    assert_only_shards_travel(check(types, specs, window=window))


@in_the_rest
def test_heads_that_share_one_key_head_add_up_its_gradient():
    by_head = P(None, "x", "y")
    specs = [by_head, P(None, "x"), P(None, "x"), by_head, by_head]
    assert "all-gather" not in dict(check(specs=specs, form=dict(heads=(4, 1))))


@in_the_rest
@pytest.mark.parametrize("window", [None, 6])
def test_on_each_implementation(implementation, window):
    collectives = check(specs=P("x", "y"), form=dict(dtype=BF16), window=window, sinks=SINKS)
    assert ("all-gather" in dict(collectives)) == (implementation == "reference")


@pytest.mark.parametrize(
    ("types", "options", "pieces"),
    [
        ("auto", dict(window=6, key_range=DOCUMENTS, sinks=SINKS), [5]),
        ("explicit", dict(window=12, q_lengths=LENGTHS, k_lengths=LENGTHS), [8, 3]),
        rarely("explicit", dict(window=1), []),
        rarely("explicit", dict(window=9, soft_cap=1.5), [8]),
        rarely("explicit", dict(window=6, compression=2, keys=16), [3]),
        rarely("mixed", dict(window=6), [5]),
    ],
)
def test_a_window_sends_only_the_keys_that_it_reaches(types, options, pieces):
    """Each piece of the keys and of the values comes once for both passes, and its gradient goes back."""
    collectives = check(types, exchange=None, **options)
    wanted = [("collective-permute", 2 * keys * 2 * dim) for keys in pieces for dim in (16, 8)]
    assert {x for x in collectives if x[1] > 4} == set(wanted)
    assert len([x for x in collectives if x[1] > 4]) <= 3 * len(wanted)


@pytest.mark.parametrize(
    ("options", "visits"),
    [
        (dict(window=9, q_positions=np.arange(TOKENS)), 2),
        rarely(dict(window=10, q_positions=np.arange(TOKENS)), 3),
        rarely(dict(key_range=(np.arange(TOKENS) // SHARD * SHARD, TOKENS)), 1),
        rarely({}, 4),
    ],
)
def test_the_ring_stops_at_the_furthest_shard_that_is_seen(options, visits, monkeypatch):
    hops, send = [], jax.lax.ppermute

    def counted(*args):
        jax.debug.callback(lambda: hops.append(None))
        return send(*args)

    monkeypatch.setattr(jax.lax, "ppermute", counted)
    arrays = oracle.operands(1, TOKENS, TOKENS, dims=(visits, 3))  # No other test has traced these sizes.
    out, _ = on_mesh(lambda *x: jaxops.range_attention(*x, exchange="ring", **options), arrays)
    assert_near([out], oracle.range_attention(*arrays, out, out[..., 0], **options)[:1], 1e-4)
    jax.effects_barrier()
    assert len(hops) == 4 * (visits - 1)


@pytest.mark.parametrize(
    ("k_offset", "v_offset", "options"),
    [
        (40, 40, {}),
        rarely(40, None, {}),
        rarely(0, 0, dict(first_weight=0.998)),
        rarely(40, 40, dict(first_weight=0.998)),
        rarely(40, 40, dict(soft_cap=500.0)),
        rarely(40, 40, dict(dtype=F16)),
    ],
)
def test_16_bit_gradients_are_within_2_percent_beside_offsets(k_offset, v_offset, options):
    options = dict(options)
    cap = options.pop("soft_cap", None)
    q, k, v, dout, dlse = key_offsets.range_operands(k_offset, v_offset, **options)
    arrays = (q[:, :4], k, v, dout[:, :4], dlse[:, :4])
    got, _ = on_mesh(lambda *x: range_checks.run(*x, exchange="ring", soft_cap=cap), arrays)
    key_offsets.assert_within_2_percent(got[2:], oracle.range_attention(*arrays, soft_cap=cap)[2:])


@in_the_rest
@pytest.mark.parametrize("options", [dict(dtype=F32), dict(dtype=BF16), dict(dtype=BF16, window=6)], ids=str)
def test_nan_in_padding_reaches_nothing(options):
    q, k, v = oracle.operands(2, TOKENS, TOKENS, dtype=options["dtype"])
    clean = (q, k, v, *range_checks.cotangents(q, v))
    masks = dict(q_lengths=LENGTHS, k_lengths=LENGTHS, window=options.get("window"))
    dirty = [x.copy() for x in clean]
    for x in dirty:
        x[np.arange(TOKENS) >= LENGTHS[:, None]] = np.nan
    got, _ = on_mesh(lambda *x: range_checks.run(*x, exchange="ring", **masks), dirty)
    out, _, *gradients = oracle.range_attention(*clean, **masks)
    assert_near([got[0], *got[2:]], [out, *gradients], TOLERANCE[options["dtype"]])


def merged(exchange, scale, q, k, v):
    near = jaxops.range_attention(q, k, v, window=4, scale=scale, exchange=exchange, return_lse=True)
    earlier = (0, np.arange(TOKENS) - 3)
    far = jaxops.range_attention(q, k, v, key_range=earlier, scale=scale, exchange=exchange, return_lse=True)
    return jaxops.merge_attention(near, far)[0]


@in_the_rest
@pytest.mark.parametrize("types", ["explicit", "auto"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_merged_under_checkpoint_with_a_learned_scale(dtype, types):
    q, k, v = oracle.operands(2, TOKENS, TOKENS, dtype=dtype)
    dout = range_checks.cotangents(q, v)[0]

    def step(q, k, v, dout):
        out, pull_back = jax.vjp(jax.checkpoint(lambda *x: merged("ring", *x)), np.float32(0.2), q, k, v)
        return out, *pull_back(dout)

    got, compiled = on_mesh(step, (q, k, v, dout), types)
    out, _, dq, dk, dv = oracle.range_attention(q, k, v, dout, np.zeros(q.shape[:3]), scale=0.2)
    assert_near([got[0], *got[2:]], [out, dq, dk, dv], TOLERANCE[dtype])
    terms = dq * np.float64(q) / 0.2
    assert abs(got[1] - terms.sum()) < TOLERANCE[dtype] * np.linalg.norm(terms)
    assert "all-gather" not in dict(sent(compiled))


@in_the_rest
@pytest.mark.parametrize("types", ["explicit", "auto"])
@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("shares_keys", [False, True])
def test_under_vmap(shares_keys, window, types):
    q, k, v = oracle.operands(2, TOKENS, TOKENS)
    q, k, v = np.stack([q, -q]), *((x if shares_keys else np.stack([x, 2 * x])) for x in (k, v))
    in_axes = (0, None, None) if shares_keys else 0

    def step(q, k, v, exchange="ring"):
        attend = jax.vmap(lambda *x: jaxops.range_attention(*x, window=window, exchange=exchange), in_axes)
        return jax.grad(lambda *x: (attend(*x) ** 2).sum(), (0, 1, 2))(q, k, v)

    specs = [P(*[None] * (x.ndim - 3), ("x", "y")) for x in (q, k, v)]
    got, compiled = on_mesh(step, (q, k, v), types, specs)
    assert_close(got, jax.jit(jaxops.use_implementation("reference")(step))(q, k, v))
    assert "all-gather" not in dict(sent(compiled))


def traced(tokens, heads=(8, 8), specs=(OVER_FOUR,) * 2, **options):
    """The collectives in the forward pass's jaxpr, on explicit axes."""
    mesh = make_mesh()
    q, k = (
        jax.ShapeDtypeStruct((1, tokens, n, 128), BF16, sharding=jax.NamedSharding(mesh, spec))
        for n, spec in zip(heads, specs, strict=True)
    )
    with jax.set_mesh(mesh):
        jaxpr = jax.make_jaxpr(lambda q, k: jaxops.range_attention(q, k, k, **options))(q, k)
    return set(re.findall(r"\b(all_gather|ppermute)\[", str(jaxpr)))


def test_the_choice_goes_by_size():
    assert traced(1 << 17) == {"ppermute"}
    assert traced(1 << 13) == {"all_gather"}
    assert traced(1 << 20, heads=(128, 1)) == {"all_gather"}  # The ring's sums would outweigh the keys.
    assert traced(1 << 17, window=128, exchange="gather") == {"all_gather"}


def test_a_ring_that_cannot_run_is_refused():
    assert traced(64, specs=(OVER_FOUR, P()), exchange="ring") == set()
    with pytest.raises(
        ValueError, match="exchange is 'ring', and k has its positions sharded over 'x', but q"
    ):
        traced(64, specs=(OVER_FOUR, P(None, "x")), exchange="ring")
    x = normal(0, (1, TOKENS, 1, 8))
    inside = jax.shard_map(lambda x: jaxops.range_attention(x, x, x, exchange="ring"), out_specs=OVER_FOUR)
    with pytest.raises(ValueError, match=r"inside jax\.shard_map"):
        on_mesh(inside, [x])


@in_the_rest
def test_a_ring_that_xla_cannot_give_is_reported():
    specs = [P(), OVER_FOUR, OVER_FOUR, P(), P()]
    with pytest.warns(UserWarning, match="gathers its keys: exchange is 'ring'"):
        check("auto", specs)


@in_the_rest
def test_on_automatic_axes_a_capped_16_bit_ring_runs_in_64_bit_mode():
    """Its float32 backward pass is taken up while XLA compiles, when the caller's contexts have ended."""
    with jax.enable_x64():
        assert_only_shards_travel(check("auto", form=dict(dtype=BF16), soft_cap=1.5))


@in_the_rest
@pytest.mark.parametrize("types", ["explicit", "auto"])
def test_placed_arrays_need_no_jit_and_can_be_exported(types):
    q, k, v = oracle.operands(1, TOKENS, TOKENS)
    placed = place([q, k, v], [OVER_FOUR] * 3, make_mesh(*MESHES[types]))
    attend = functools.partial(jaxops.range_attention, exchange="ring")
    want = oracle.range_attention(q, k, v, *range_checks.cotangents(q, v))[0]
    exported = jax.export.export(jax.jit(attend))(*placed)
    assert_near([attend(*placed), exported.call(*placed)], [want, want], 1e-4)
