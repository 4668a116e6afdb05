"""16-bit gradients stay within 2% of float64 when the keys share a large offset, as real models' do."""

import contextlib

import jax
import pytest

import jaxops
from tests.support.devices import as_on_a_gpu
from tests.support.key_offsets import check_attention, check_indexer, check_warm_up
from tests.support.marks import in_ci, unusual
from tests.support.oracle import BF16, F16, F32, normal

pytestmark = pytest.mark.has_portable_kernel


def test_sparse_attention(implementation):
    check_attention(-20, 2, 0)  # One key takes nearly all the weight.
    check_attention(0, 40, 0)
    check_attention(0, 2, 40, slots=140 if implementation == "gpu" else 24)  # More than two tiles of slots.


@unusual
@pytest.mark.parametrize("deterministic", [True, False])
def test_sparse_attention_in_the_latent_form_with_sinks(implementation, deterministic):
    check_attention(0, 40, None, sinks=normal(5, 4), deterministic=deterministic)


@unusual
def test_sparse_attention_in_float16(implementation):
    refused = pytest.raises(jaxops.UnsupportedError, match="float16")  # A TPU has no float16.
    with refused if implementation == "tpu" else contextlib.nullcontext():
        check_attention(-20, 2, 0, F16)
        check_attention(0, 40, 200, F16)


@pytest.mark.parametrize("weights_type", [BF16, pytest.param(F32, marks=unusual)])
@in_ci
def test_the_indexer(implementation, weights_type):
    check_indexer(weights_type)


@in_ci
def test_the_warm_up(implementation):
    check_warm_up()


@as_on_a_gpu()
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the tests above take these paths")
@pytest.mark.usefixtures("quick_compiles")
def test_xla_as_on_an_accelerator():
    check_indexer(BF16)
    check_warm_up()
