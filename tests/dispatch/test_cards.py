"""What each NVIDIA card is taken to have, which kernels it gets, and what is logged when it gets none."""

import dataclasses
import logging
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core import target
from jaxops._core.config import using_configs
from jaxops._dispatch import choice
from tests.support import attention_checks, losses, sparse_checks, sparse_oracle
from tests.support.devices import A100, H100, V5E, on
from tests.support.implementations import running
from tests.support.indexer_oracle import assert_near
from tests.support.marks import in_ci, needs_the_kernels
from tests.support.oracle import BF16, F32, FP8, assert_same

pytestmark = [
    pytest.mark.kernel,
    needs_the_kernels,
]
Spec = jax.ShapeDtypeStruct
RTX_4090 = ("NVIDIA GeForce RTX 4090", "gpu")


def card_on(device):
    from jaxops.pallas_kernels.gpu.lib.card import card_for

    with on(device):
        return card_for(target.find_target())


@pytest.mark.parametrize(
    ("kind", "capability", "shared_kib"),
    [
        ("NVIDIA A100 80GB PCIe", (8, 0), 163),
        ("NVIDIA A10G", (8, 6), 99),
        ("NVIDIA RTX A6000", (8, 6), 99),
        ("NVIDIA GeForce RTX 3090 Ti", (8, 6), 99),
        ("NVIDIA L4", (8, 9), 99),
        ("NVIDIA RTX 5000 Ada Generation", (8, 9), 99),
        ("NVIDIA GH200 480GB", (9, 0), 227),
        ("NVIDIA B200", (10, 0), 227),
        ("NVIDIA GeForce RTX 5090", (12, 0), 99),
    ],
)
def test_a_card_that_is_only_described_is_known_by_its_name(kind, capability, shared_kib):
    card = card_on((kind, "gpu"))
    assert (card.capability, card.shared_bytes >> 10) == (capability, shared_kib)
    assert card.portable == (capability != (9, 0))


def present(capability):
    device = types.SimpleNamespace(
        platform="gpu",
        device_kind="A card of next year",
        compute_capability=capability,
        shared_memory_per_block_optin=123 << 10,
        core_count=77,
    )
    return mock.patch.object(target, "default_device", lambda: device)


def test_a_card_that_is_present_is_asked_whatever_its_name():
    from jaxops.pallas_kernels.gpu.lib.card import Card, card_for

    with present("12.1"):
        assert card_for(target.find_target()) == Card((12, 1), 77, 123 << 10)
        assert card_on(("A card of next year", "gpu")).shared_bytes == 123 << 10  # Under a mesh of them.


@pytest.mark.parametrize(
    ("capability", "implementation"), [("8.7", "gpu"), ("7.5", "xla"), ("gfx942", "xla")]
)
def test_every_nvidia_card_from_ampere_on_gets_kernels(capability, implementation):
    with present(capability):
        (chosen,) = jaxops.explain(jaxops.top_k, Spec((64, 8192), F32), 64)
    assert chosen.implementation == implementation


def train_latent(**options):
    def loss(q, k, indices):
        return jaxops.sparse_attention(q, k, 512, indices, **options).astype(F32).sum()

    return (
        jax.grad(loss),
        Spec((1, 8, 128, 576), BF16),
        Spec((1, 99, 1, 576), BF16),
        Spec((1, 8, 64), np.int32),
    )


def test_a_shape_that_does_not_fit_the_card_is_refused_with_the_reason():
    with on(RTX_4090):
        forward, backward = jaxops.explain(*train_latent())
        assert (forward.implementation, backward.implementation) == ("gpu", "xla")
        with pytest.raises(jaxops.UnsupportedError, match=r"size 576 .* 99 KiB of shared memory"):
            jax.eval_shape(*train_latent(implementation="gpu"))
        assert "99 KiB" in jaxops.explain(jaxops.top_k, Spec((4, 1 << 16), F32), 8192)[0].reason


@pytest.fixture
def log(caplog):
    choice._log_fallback.cache_clear()
    with caplog.at_level(logging.WARNING, "jaxops"):
        yield lambda: [record.getMessage() for record in caplog.records if record.name == "jaxops"]


def test_a_fallback_is_logged_once_with_its_reason(log):
    with on(RTX_4090):
        jaxops.explain(*train_latent())
        assert not log()
        for _ in range(2):
            jax.eval_shape(*train_latent())
    (message,) = log()
    assert message.startswith("sparse_attention_grad runs as plain XLA on NVIDIA GeForce RTX 4090")
    assert "99 KiB" in message


def test_a_tpu_on_automatic_axes_is_told_how_to_get_the_kernel(log):
    with on(V5E, 4):
        jax.eval_shape(jaxops.lightning_indexer, *(Spec((1, 8, *x), BF16) for x in ((8, 128), (128,), (8,))))
    (message,) = log()
    assert "make the axes explicit" in message


def test_nothing_is_logged_for_a_choice_by_speed_by_name_or_on_a_cpu(log):
    with on(H100):
        jax.eval_shape(jaxops.sum, Spec((64, 64), F32))
        jax.eval_shape(lambda x: jaxops.top_k(x, 2), Spec((4, 8), F32))
    with on(A100):
        jax.eval_shape(*train_latent(implementation="xla"))
    with on(("cpu", "cpu")):
        jax.eval_shape(*train_latent())
    assert not log()


@pytest.fixture
def in_99_kib():
    """The suites give the portable kernels room for their largest tiles. Most cards have less."""
    from tests.support.small_configs import AMPERE

    with running("portable"), using_configs(dataclasses.replace(AMPERE, shared_bytes=99 << 10)):
        yield


@in_ci
@pytest.mark.usefixtures("in_99_kib")
class TestIn99KiB:
    def test_paged_attention_of_float32_in_short_tiles(self):
        attention_checks.check(
            attention_checks.problem([150, 3], heads=(2, 1), page_size=64, dims=(128, 128))
        )

    def test_latent_attention_with_a_ring_of_one_short_tile(self):
        q, k, v, indices = sparse_oracle.operands(1, 1, 90, 70, (3, 1), (576, 512), BF16, latent=True)
        want = sparse_oracle.sparse_attention(q, k, v, indices)[:1]
        assert_near([jaxops.sparse_attention(q, k, v, indices)], want, 2e-2)

    def test_sparse_attention_and_its_gradient_with_two_blocks_to_an_sm(self):
        sparse_checks.assert_agrees(*sparse_oracle.operands(1, 1, 90, 100, (2, 1), (128, 128), BF16))

    def test_the_warm_up_with_a_ring_of_one_tile(self):
        args = losses.warmup_operands(1, 5, 140, (1, 32), (2, 1), 320, BF16)
        assert_near(losses.dense(*args), sparse_oracle.indexer_warmup_loss(*args), 2e-2)


@pytest.mark.parametrize("dtype", [FP8, jnp.float8_e5m2])
def test_a_card_with_no_instruction_for_fp8_converts_every_value(dtype):
    pages = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 1, 8, 32)
    with running("portable"):
        got = jaxops.paged_cache_load(pages, [[0]], 8, dtype=F32)
    assert_same(got, pages.astype(F32).swapaxes(1, 2))
