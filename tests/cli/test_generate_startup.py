"""What keeps `jaxops generate` from compiling: one layer for all, buckets, and the compilation cache."""

import errno
import logging
import os
import stat
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxops._cli import cut_programs, startup
from jaxops._models import serving
from tests.support.marks import in_ci
from tests.support.tiny_model import configure, make_model, read_model


@pytest.mark.usefixtures("quick_compiles")
def test_prompts_of_other_lengths_and_a_deeper_model_compile_nothing_new(tmp_path, caplog):
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator compiles its decode step whole")
    folder = make_model(tmp_path / "model")
    configure(folder, rms_norm_eps=1.25e-6)  # No other test has compiled this config's layer.
    model = read_model(folder, "float32")

    def compilations(model, prompts, new_tokens):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            list(serving.Batch(model, prompts, new_tokens).run())
        return [record.message for record in caplog.records if record.message.startswith("Compiling")]

    one_layer = model._replace(layers=model.layers[:1])
    assert sum("decoder_layer" in line for line in compilations(one_layer, [[1, 2], [3], [4]], 2)) == 2
    assert not compilations(model, [[5] * 70, [6] * 9, [7], [8]], 5)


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


@pytest.fixture
def run_with_cache(tmp_path, request, capsys, recwarn):
    """Compiles two programs of one name, as a new run would. Returns the cache's files, and what was said."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    request.addfinalizer(compilation_cache.reset_cache)
    for name, value in settings.items():
        request.addfinalizer(lambda name=name, old=jax.config.values[name]: jax.config.update(name, old))
        jax.config.update(name, value)
    compilation_cache.reset_cache()

    def run():
        with cut_programs.removing():
            for size in (1, 2):
                np.testing.assert_array_equal(jax.jit(lambda x: x + 1)(np.ones(size)), 2)
        assert not recwarn.list
        return sorted(tmp_path.glob("jit__lambda*")), capsys.readouterr().err

    return run


@pytest.mark.parametrize("size", [0, 100])
def test_the_next_run_replaces_a_cut_program_in_silence_and_keeps_the_others(run_with_cache, size):
    (cut, whole), _ = run_with_cache()
    cut.write_bytes(cut.read_bytes()[:size])
    written = whole.stat().st_mtime_ns
    assert run_with_cache() == ([cut, whole], "")
    assert cut.stat().st_size > 500 and whole.stat().st_mtime_ns == written


def test_a_full_disk_gets_one_warning_and_leaves_no_cut_program(run_with_cache, monkeypatch):
    def write_a_part(path, content):
        with open(path, "wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(type(jax._src.path.Path(".")), "write_bytes", write_a_part)
    stored, err = run_with_cache()
    assert not stored and err.count("\n") == 1 and "No space left on device" in err
