"""The functions of the manual's page on published models give transformers' attention.

The data are the operands and the result inside one attention layer of each model, with random weights and 32
tokens, from transformers 5.27.1 and PyTorch 2.13 in float32 with eager attention. GLM-5's queries have the
keys' projection absorbed, and its result is that after the values' projection.
"""

import chex
import numpy as np
import pytest

from tests.support.manual import PAGES, ROOT, python_of
from tests.support.marks import in_ci

pytestmark = [in_ci, pytest.mark.usefixtures("quick_compiles")]


def recorded(model):
    with np.load(ROOT / "tests/data/sparse_attention_layers.npz") as data:
        return {name.partition(".")[2]: data[name] for name in data if name.startswith(f"{model}.")}


@pytest.fixture(scope="module")
def page():
    names = {}
    exec(python_of(PAGES["docs/sparse-models.md"]), names)
    return names


@pytest.mark.parametrize(
    ("model", "options"), [("qwen4", {"budget": 8}), ("minimax_m3", {"size": 8, "count": 2})]
)
def test_blocks_are_selected_and_attended_as_in_transformers(page, model, options):
    operands = recorded(model)
    expected = operands.pop("out")
    chex.assert_trees_all_close(page[model](**operands, **options), expected, atol=1e-5)


def test_a_glm5_layer_with_an_indexer_is_deepseek_v32s(page):
    layer = recorded("glm5")
    indexer = layer["index_q"], layer["index_k"], layer["weights"]
    out, _ = page["deepseek_v32"](layer["q"], layer["latent"], indexer, layer["scale"])
    projected = np.einsum("bthc,hdc->bthd", out, layer["value_projection"])
    chex.assert_trees_all_close(projected, layer["out"], atol=1e-5)
