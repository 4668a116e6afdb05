"""`jaxops generate` on SmolLM2, with every layer's store and attention executed from its compiled PTX.

The device seems to be the card, so the kernels are the automatic choice. The tokens must be transformers'.
"""

import collections
import json
import pathlib

import jax
import pytest

from jaxops._cli.command import main
from tests.support.marks import in_the_rest
from tests.support.ptx.launch import as_ptx

EXPECTED = json.loads((pathlib.Path(__file__).parents[1] / "data" / "smollm2_greedy.json").read_text())
LAYERS, NEW_TOKENS = 30, 3  # The prefill gives the first token, and two decode steps the others.


@in_the_rest
@pytest.mark.model
@pytest.mark.parametrize("card", ["h100", "rtx4090"])
def test_prefill_and_two_decode_steps_give_transformers_tokens(card, capsys):
    case, executed = EXPECTED["cases"][1], collections.Counter()
    command = ["generate", "--model", EXPECTED["model"], "--raw", "--json", "--dtype", "float32"]
    jax.clear_caches()  # The decoder may have been traced for another card.
    with as_ptx(card, on_launch=lambda kernel, _: executed.update([kernel.name])):
        assert main([*command, "--max-new-tokens", str(NEW_TOKENS), case["prompt"]]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["ids"] == case["ids"][:NEW_TOKENS]
    # To compile them, the command first runs one prefill layer and one decode layer on no tokens.
    layers_run = NEW_TOKENS * LAYERS + 2
    assert (executed["paged_attention"], executed["paged_cache_store"]) == (layers_run, 2 * layers_run)
