"""fp8 checkpoints with a scale for each block. data/variants/qwen3_moe is one that transformers has read."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jaxops._models.errors import CommandError
from jaxops._models.hugging_face import fp8, weight_files
from jaxops._models.hugging_face.files import Folder
from jaxops._models.hugging_face.tensors import Reader
from tests.support.tiny_model import DATA, configure, edit_weights, make_model, read_model, write_json

PUBLISHED = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
DOWN = "model.layers.0.mlp.down_proj.weight"


def random_fp8(shape, block, seed=0):
    """A weight, its scales, which are powers of two, and the matrix that they stand for in float64."""
    random = np.random.default_rng(seed)
    weight = random.normal(0, 50, shape).astype(jnp.float8_e4m3fn)
    grid = (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=True)))
    scales = 2.0 ** random.integers(-12, 0, grid)
    spread = np.kron(scales, np.ones(block))[..., : shape[-2], : shape[-1]]
    return weight, scales.astype(np.float32), weight.astype(np.float64) * spread


@pytest.mark.parametrize(
    ("shape", "block", "store"),
    [
        ((576, 130), [128, 128], lambda scales: scales),
        ((192, 256), [128, 128], lambda scales: scales.astype(jnp.bfloat16)),
        ((3, 20, 9), [8, 4], lambda scales: (np.log2(scales) + 127).astype(np.uint8)),
        ((20, 9), [8, 4], lambda scales: scales.astype(jnp.float8_e8m0fnu)),
        ((20, 9), None, lambda scales: scales.reshape(())),
    ],
    ids=["short last blocks", "rows that halve evenly", "stacked, with exponents", "e8m0", "one scale"],
)
def test_each_block_is_multiplied_by_its_scale(tmp_path, shape, block, store):
    weight, scales, want = random_fp8(shape, block or shape)
    safetensors.numpy.save_file({"w": weight, "w_scale_inv": store(scales)}, tmp_path / "model.safetensors")
    write_json(tmp_path / "config.json", {})
    blocks = fp8.read_blocks(PUBLISHED | {"weight_block_size": block})
    reader = Reader(weight_files.locate(Folder(tmp_path)), np.dtype(np.float32), blocks)
    np.testing.assert_array_equal(reader.read("w", *shape), want)
    assert not reader.unread


def test_scales_of_another_grid_than_the_stated_one_stand_for_equal_blocks(tmp_path):
    weight, scales, want = random_fp8((16, 24), (4, 8))
    configure(make_model(tmp_path), quantization_config=PUBLISHED)
    edit_weights(tmp_path, lambda x: x.update({DOWN: weight, f"{DOWN}_scale_inv": scales}))
    np.testing.assert_array_equal(read_model(tmp_path).layers[0].down, want)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen3"])
def test_a_model_in_fp8_is_the_model_of_its_scaled_weights(tmp_path, family):
    plain, quantised = (shutil.copytree(DATA / "models" / family, tmp_path / name) for name in "ab")
    floats = safetensors.numpy.load_file(plain / "model.safetensors")
    stored = dict(floats)
    for seed, (key, matrix) in enumerate(floats.items()):
        if (
            matrix.ndim == 2
            and ".layers." in key
            and not key.endswith(("gate.weight", "weights_proj.weight"))
        ):
            stored[key], stored[f"{key}_scale_inv"], scaled = random_fp8(matrix.shape, (24, 24), seed)
            floats[key] = scaled.astype(np.float32)
    safetensors.numpy.save_file(floats, plain / "model.safetensors")
    safetensors.numpy.save_file(stored, quantised / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    quantization = PUBLISHED | {"weight_block_size": [24, 24.0], "scale_fmt": "ue8m0"}
    write_json(quantised / "config.json", config | {"quantization_config": quantization})
    jax.tree.map(np.testing.assert_array_equal, read_model(quantised), read_model(plain))


@pytest.mark.parametrize(
    ("quantization", "scales", "cause"),
    [
        (None, np.ones((1, 1), "f"), "is fp8, but the model has no quantization_config"),
        (PUBLISHED, None, f"is fp8, but the model has no {DOWN}_scale_inv"),
        (PUBLISHED, np.ones((3, 1), "f"), r"is F32\[3, 1\]; expected a scale for each block of \[16, 24\]"),
        (PUBLISHED, np.ones((1, 1), "i"), r"is I32\[1, 1\]"),
        (PUBLISHED, np.full((1, 1), np.inf, "f"), "holds numbers that are not finite"),
        (PUBLISHED | {"weight_block_size": [128, 0]}, None, r"weight_block_size=\[128, 0\]"),
        ({"quant_method": "awq", "bits": 4}, None, "quantization_config='awq'"),
    ],
)
def test_fp8_that_cannot_be_scaled_is_refused_by_name(tmp_path, quantization, scales, cause):
    configure(make_model(tmp_path), quantization_config=quantization)
    added = {} if scales is None else {f"{DOWN}_scale_inv": scales}
    edit_weights(tmp_path, lambda x: x.update({DOWN: x[DOWN].astype(jnp.float8_e4m3fn)} | added))
    with pytest.raises(CommandError, match=cause):
        read_model(tmp_path)
