"""What keeps `jaxops generate` from compiling: one layer for all, buckets, and the compilation cache."""

import logging
import os
import stat
import subprocess
import sys

import jax
import pytest

from jaxops._cli import startup
from jaxops._models import serving
from jaxops._models.hugging_face import checkpoint
from tests.support.marks import in_ci
from tests.support.tiny_model import make_model


@pytest.mark.usefixtures("quick_compiles")
def test_prompts_of_other_lengths_and_a_deeper_model_compile_nothing_new(tmp_path, caplog):
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator compiles its decode step whole")
    folder = make_model(tmp_path / "model")
    model = checkpoint.read_model(folder, "float32")

    def compilations(model, prompts, new_tokens):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            list(serving.Batch(model, prompts, new_tokens).run())
        return [record.message for record in caplog.records if record.message.startswith("Compiling")]

    jax.clear_caches()
    assert sum("decoder_layer" in line for line in compilations(model, [[1, 2], [3], [4]], 2)) == 2
    assert not compilations(model._replace(layers=model.layers * 2), [[5] * 70, [6] * 9, [7], [8]], 5)


@in_ci
def test_a_later_run_finds_its_programs_in_the_users_cache_and_pytorch_is_not_imported(
    tmp_path, subprocess_env
):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    (tmp_path / "torch-2.9.0.dist-info").mkdir()
    (tmp_path / "torch-2.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    env = {name: x for name, x in subprocess_env.items() if "COMPILATION_CACHE" not in name}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    env["PYTHONPATH"] += os.pathsep + str(tmp_path)
    options = ["--model", make_model(tmp_path / "model"), "--raw", "--max-new-tokens=2"]

    def stored_after(prompt):
        subprocess.run([sys.executable, "-m", "jaxops", "generate", *options, prompt], env=env, check=True)
        return {path.name for path in (tmp_path / "jaxops").iterdir()}

    first = stored_after("w1 w2")
    assert any("decoder_layer" in name for name in first)
    assert stored_after("w3 w4 w5 w6 w7") == first
    assert stat.S_IMODE((tmp_path / "jaxops").stat().st_mode) == 0o700


@pytest.mark.parametrize("obstacle", ["off", "named", "a file"])
def test_the_default_cache_gives_way(tmp_path, monkeypatch, request, obstacle):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    named = str(tmp_path / "mine") if obstacle == "named" else None
    settings = {"jax_enable_compilation_cache": obstacle != "off", "jax_compilation_cache_dir": named}
    for name, value in settings.items():
        request.addfinalizer(lambda name=name, old=jax.config.values[name]: jax.config.update(name, old))
        jax.config.update(name, value)
    if obstacle == "a file":
        (tmp_path / "jaxops").write_text("mine")
    startup.keep_compiled_programs()
    assert jax.config.jax_compilation_cache_dir == named
    assert not (tmp_path / "jaxops").is_dir()
