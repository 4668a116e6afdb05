"""`batch_invariant()` on the PTX machine, which rounds as the tensor cores do."""

import pytest

import jaxops
from tests.support.invariance import Sequences
from tests.support.marks import in_the_rest
from tests.support.oracle import BF16, FP8
from tests.support.ptx.launch import as_ptx

pytestmark = in_the_rest

# The padded batch takes two consumers on Hopper, and a query alone one. With heads of 256 in fp8, one would
# have room for taller tiles.
CALLS = {
    "attention": lambda: Sequences(600, 20, (4, 1), dtype=BF16).attention_agrees(packed=False, window=560),
    "float32": lambda: Sequences(330, 3, (2, 1)).attention_agrees(packed=False, sinks=[0.0, 1.0]),
    "wide fp8": lambda: Sequences(150, 17, (4, 1), 256, 64, BF16, FP8).attention_agrees(packed=False),
    "latent": lambda: Sequences(660, 3, (4, 1), 128, dtype=BF16).attention_agrees(latent=True, packed=False),
    "sparse": lambda: Sequences(330, 3, (4, 1), 64, 64, BF16).sparse_attention_agrees(5, 64, packed=False),
    "indexer": lambda: Sequences(200, 3, (12, 1), dtype=BF16).indexer_agrees(9, packed=False),
    "blocks": lambda: Sequences(200, 20, (4, 1), dtype=BF16).block_indexer_agrees(3, packed=False),
}
ON_AMPERE = ("attention", "sparse", "indexer")


@pytest.mark.parametrize(("card", "name"), [*(("h100", x) for x in CALLS), *(("a100", x) for x in ON_AMPERE)])
def test_a_query_has_the_same_bits_in_any_call(card, name):
    with as_ptx(card), jaxops.use_implementation("gpu"), jaxops.batch_invariant():
        assert CALLS[name]()


@pytest.mark.parametrize("name", ["latent", "sparse"])
def test_outside_the_context_it_has_not(name):
    with as_ptx(), jaxops.use_implementation("gpu"):
        assert not CALLS[name]()
