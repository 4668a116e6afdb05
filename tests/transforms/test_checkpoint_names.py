"""With a name saved, its work runs once under `scan` and `checkpoint`. The calls are counted as they run."""

import collections
import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import jaxops
from jaxops._dispatch.plan import Plan
from tests.support.devices import H100, V5E, on
from tests.support.losses import warmup_operands
from tests.support.marks import in_the_rest, needs_the_kernels, unusual
from tests.support.operator_table import assert_close, stack

pytestmark = pytest.mark.usefixtures("quick_compiles")

LAYERS = 2
SAVED_BY = {
    "jaxops.selection": ["lightning_indexer"],
    "jaxops.attention": ["sparse_attention", "range_attention"],
    "jaxops.loss": ["indexer_kl_loss", "indexer_warmup_loss"],
}
_counting = jax.make_user_context(None)  # It keeps the counted programs out of the other tests' caches.


@contextlib.contextmanager
def counting_calls():
    """Gives a counter of how often each operator's implementation runs. XLA drops a call that is unused."""
    calls, run = collections.Counter(), Plan.run_on_one_device

    def counted(plan, args):
        def count(results):
            calls[plan.operator.name] += 1
            return results

        results = run(plan, args)
        return jax.pure_callback(count, jax.eval_shape(lambda: results), results)

    with mock.patch.object(Plan, "run_on_one_device", counted), _counting(object()):
        yield calls


def layer(total, operands):
    """Each result is squared, so that the backward pass needs it."""
    *indexer, q, k = operands
    scores, indices = jaxops.lightning_indexer(*indexer, top_k=3)
    results = (
        *jaxops.sparse_attention(q, k, k, indices, return_lse=True),
        jaxops.range_attention(q, k, k, sinks=1.0),
        jaxops.indexer_kl_loss(scores, indices, q, k),
        jaxops.indexer_warmup_loss(*indexer, q, k),
    )
    return total + sum(jnp.square(x).mean() for x in results), None


def calls_and_gradient(layer, names):
    layer = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*names))
    step = jax.value_and_grad(lambda operands: jax.lax.scan(layer, jnp.float32(0), operands)[0])
    with counting_calls() as calls:
        return calls, jax.block_until_ready(jax.jit(step)(stack([warmup_operands(1, 4, 4)[:5]] * LAYERS)))


@unusual
@pytest.mark.parametrize("implementation", ["reference", "xla"], indirect=True)
def test_each_saved_name_spares_its_own_operators_a_second_run(implementation):
    results = []
    for saved in SAVED_BY:
        calls, result = calls_and_gradient(layer, [saved])
        results.append(result)
        for name, operators in SAVED_BY.items():
            assert {calls[x] for x in operators} == {LAYERS if name == saved else 2 * LAYERS}, (saved, calls)
        assert {count for name, count in calls.items() if name.endswith("_grad")} == {LAYERS}
    assert_close(results[1:], results[:-1])


def count_in(jaxpr, primitives):
    inner = sum(count_in(x, primitives) for eqn in jaxpr.eqns for x in jaxprs_in_params(eqn.params))
    return inner + sum(eqn.primitive.name in primitives for eqn in jaxpr.eqns)


@in_the_rest
@needs_the_kernels
@pytest.mark.parametrize("chip", [H100, V5E], ids=["h100", "v5e"])
def test_each_saved_name_spares_a_chip_some_launches(chip):
    """JAX never repeats an interpreted kernel, since that has effects. So these are traced for a chip."""

    def launches(*names):
        saving = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*names))
        step = jax.value_and_grad(lambda operands: saving(jnp.float32(0), operands)[0])
        with on(chip), jaxops.use_implementation(chip[1]):
            return count_in(
                jax.make_jaxpr(step)(warmup_operands(1, 4, 4)[:5]).jaxpr, ("pallas_call", "mpmd_map")
            )

    most = launches()
    spared = [most - launches(name) for name in SAVED_BY]
    assert min(spared) >= 2 and sum(spared) == most - launches(*SAVED_BY)


@pytest.mark.parametrize(("names", "runs"), [([], 2), (["jaxops.selection"], 1)])
def test_the_selection_of_a_frozen_indexer_is_saved_too(names, runs):
    def frozen(total, operands):
        *indexer, _, k = operands
        _, indices = jaxops.lightning_indexer(*jax.lax.stop_gradient(indexer), top_k=3)
        return total + jnp.square(k[0, indices]).sum(), None

    assert calls_and_gradient(frozen, names)[0] == {"lightning_indexer": runs * LAYERS}


def test_a_saved_selection_is_stored_once():
    *indexer, _, k = warmup_operands(1, 4, 4)[:5]

    def layer(indexer, k):
        scores, indices = jaxops.lightning_indexer(*indexer, top_k=3)
        return jnp.square(scores).sum() + jnp.square(k[0, indices]).sum()

    saving = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names("jaxops.selection"))
    residuals = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(saving, indexer, jnp.asarray(k))[1]))
    assert sorted(x.dtype.name for x in residuals if x.shape == (1, 4, 3)) == ["float32", "int32"]
