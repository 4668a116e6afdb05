"""The example that serves SmolLM2 through the servers' call."""

import importlib
import json

import jax
import pytest

import jaxops
from jaxops._models.hugging_face import files
from tests.support.manual import ROOT
from tests.support.marks import in_ci

EXPECTED = json.loads((ROOT / "tests" / "data" / "smollm2_greedy.json").read_text("utf-8"))


@in_ci
@pytest.mark.model
def test_it_gives_transformers_tokens_and_each_request_the_bits_that_it_has_alone(monkeypatch):
    try:
        files.fetch_description(EXPECTED["model"])
    except files.HubUnreachable as error:
        pytest.skip(str(error))
    monkeypatch.syspath_prepend(ROOT / "notebooks")
    example = importlib.import_module("continuous_batching")
    cases = [EXPECTED["cases"][i] for i in (1, 4, 0, 3, 2)]  # The long prompt is read beside others' answers.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        with jaxops.batch_invariant():
            requests = example.serve(example.smollm.load(), [case["prompt_ids"] for case in cases])
            assert all(map(example.has_the_same_bits_alone, requests))
        assert [request.answer for request in requests] == [case["ids"] for case in cases]
        assert len({page for request in requests for page in request.pages}) < sum(
            len(x.pages) for x in requests
        )
        requests[0].history[-1][-1][-1] = requests[0].history[-1][-1][-1] * (1 + 2**-20)
        with jaxops.batch_invariant():
            assert not example.has_the_same_bits_alone(requests[0])
