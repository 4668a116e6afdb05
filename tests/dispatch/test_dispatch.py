import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from tests.support.devices import A100, H100, V5E, on
from tests.support.implementations import skip_if_jax_is_too_old_for
from tests.support.marks import needs_the_kernels

Spec = jax.ShapeDtypeStruct


def attention_args(head_dim=128, dtype=jnp.bfloat16):
    pages = Spec((64, 2, 64, head_dim), dtype)
    return Spec((2, 1, 8, head_dim), dtype), pages, pages, Spec((2, 8), jnp.int32), Spec((2,), jnp.int32)


def update(cache=np.zeros((1, 8, 128), np.float32), **options):  # noqa: B008
    return jaxops.kv_cache_update(cache, np.ones((1, 1, 128), np.float32), 2, **options)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("device", "count", "args", "implementation", "reason"),
    [
        (H100, 1, attention_args(), "gpu", "supports"),
        (H100, 1, attention_args(20), "xla", "copy the cache"),
        (H100, 4, attention_args(), "gpu", "supports"),
        (A100, 1, attention_args(), "gpu", "supports"),
        (("Tesla T4", "gpu"), 1, attention_args(), "xla", "compute capability 8.0"),
        (V5E, 4, attention_args(), "xla", "not been through the TPU compiler"),
        (V5E, 1, attention_args(), "tpu", "supports"),
        (V5E, 1, attention_args(64), "xla", "copy the cache"),
        (V5E, 1, attention_args(dtype=jnp.float16), "xla", "float16"),
        (("TPU v4", "tpu"), 1, attention_args(), "xla", "v5e and later"),
    ],
)
def test_the_automatic_choice_follows_the_device(device, count, args, implementation, reason):
    skip_if_jax_is_too_old_for("gpu")
    with on(device, count):
        (choice,) = jaxops.explain(jaxops.paged_attention, *args)
    assert (choice.operator, choice.implementation) == ("paged_attention", implementation)
    assert reason in choice.reason


@pytest.mark.kernel
@needs_the_kernels
def test_a_kernels_limits_hold_for_one_devices_shard():
    """The norm's kernel counts its rows in 32 bits."""

    def choice(devices):
        with on(H100, devices, AxisType.Explicit):
            by_row = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P("x"))
            x = Spec((1 << 16, 1 << 16, 128), jnp.bfloat16, sharding=by_row)
            gamma = Spec((128,), jnp.bfloat16)
            return jaxops.explain(jaxops.dynamic_quant_rms_norm, x, gamma, implementation="gpu")[0]

    assert choice(8).implementation == "gpu"
    with pytest.raises(jaxops.UnsupportedError, match="indices are 32-bit"):
        choice(1)


@pytest.mark.kernel
@needs_the_kernels
@pytest.mark.parametrize(("dtype", "backward"), [(jnp.float32, "tpu"), (jnp.bfloat16, "xla")])
def test_a_tpu_kernel_that_no_compiler_has_seen_is_not_the_default(dtype, backward):
    def loss(q, k, indices):
        return jaxops.sparse_attention(q, k, k, indices).sum()

    args = Spec((1, 256, 16, 128), dtype), Spec((1, 1024, 1, 128), dtype), Spec((1, 256, 128), jnp.int32)
    with on(V5E):
        assert [x.implementation for x in jaxops.explain(jax.grad(loss), *args)] == ["tpu", backward]


def test_a_cpu_gets_xla_even_when_interpreting():
    cache = jax.device_put(np.zeros((1, 8, 128), np.float32), jax.devices("cpu")[0])
    with jaxops.interpret():
        assert [choice.implementation for choice in jaxops.explain(update, cache)] == ["xla"]


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_named_kernel_never_falls_back(name):
    with on(("cpu", "cpu")), pytest.raises(jaxops.UnsupportedError, match=r"interpret\(\)|need jax"):
        update(implementation=name)


def test_an_old_jax_is_told_which_version_kernels_need():
    with mock.patch.object(jax, "__version_info__", (0, 10, 2)):
        with pytest.raises(jaxops.UnsupportedError, match=r"need jax 0\.11\.0"):
            update(implementation="gpu")
        with jaxops.interpret(), pytest.raises(jaxops.UnsupportedError, match=r"need jax 0\.12\.1"):
            update(implementation="tpu")
        with on(H100):
            assert jaxops.explain(jaxops.paged_attention, *attention_args())[0].implementation == "xla"


def test_the_argument_outranks_the_context():
    with jaxops.use_implementation("reference"):
        assert jaxops.explain(update)[0].implementation == "reference"
        assert jaxops.explain(update, implementation="xla")[0].implementation == "xla"


def test_explain_sees_into_a_function_that_is_already_compiled():
    model = jax.jit(lambda: jaxops.kv_cache_shift(update(), np.ones((1, 1, 128), np.float32), 1))
    model()
    for _ in range(2):
        assert [choice.operator for choice in jaxops.explain(model)] == ["kv_cache_update", "kv_cache_shift"]


def test_the_contexts_are_part_of_jits_cache_key():
    traces = []
    model = jax.jit(lambda: traces.append(None) or update())
    for _ in range(2):
        model()
        with jaxops.use_implementation("reference"):
            model()
        with jaxops.interpret():
            model()
    assert len(traces) == 3


def test_a_named_kernel_is_a_pallas_call(kernel):
    assert any(name in str(jax.make_jaxpr(update)()) for name in ("pallas_call", "mpmd_map"))


def test_operators_have_no_effect_that_would_slow_dispatch():
    assert not jax.make_jaxpr(jaxops.paged_attention)(*attention_args()).effects


def test_importing_starts_no_backend_and_loads_no_kernel(subprocess_env):
    script = """
import sys, jaxops, jax._src.xla_bridge as bridge
assert not bridge.backends_are_initialized()
assert not [name for name in sys.modules if "pallas_kernels" in name]
"""
    subprocess.run([sys.executable, "-c", script], env=subprocess_env, check=True)
