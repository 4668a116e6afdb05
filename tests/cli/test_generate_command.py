"""What `jaxops generate` reads, shows and reports. The runs that need the model share one set of sizes."""

import errno
import http.server
import io
import json
import os
import sys
import threading

import huggingface_hub
import jax
import numpy as np
import pytest
import rich.console

from jaxops._cli import prompts
from jaxops._cli.command import main
from jaxops._models import display, parts, serving
from jaxops._models.hugging_face.text import Text
from tests.support.tiny_model import (
    LFS_POINTER,
    assert_one_line,
    configure,
    edit_weights,
    generate,
    make_model,
    set_first,
    write_json,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

ESCAPES, SHOWN = "\x1b]0;title\x07\x9b2J\x08", r"\x1b]0;title\x07\x9b2J\x08"


@pytest.fixture
def tiny(tmp_path):
    return make_model(tmp_path / "model")


def run(capsys, folder, *arguments):
    return generate(
        capsys, "--model", folder, "--raw", "--dtype", "float16", "--max-new-tokens", 3, *arguments
    )


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "ascii", newline="\n"))


def test_a_dash_is_the_prompt_on_standard_input(tiny, capsys, monkeypatch):
    pipe(monkeypatch, b"w12 w15\n")
    piped = json.loads(run(capsys, tiny, "--json", "-")[1])
    assert piped == json.loads(run(capsys, tiny, "--json", "w12 w15")[1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("content", ["é\n\nb\n", "é\n\nb", "\ufeffé\r\n\r\nb\r\n"])
def test_standard_input_is_its_text_without_the_last_line_end(monkeypatch, content, encoding):
    pipe(monkeypatch, content.encode(encoding))
    assert prompts.read(["a", "-", "--"]) == ["a", "é\n\nb", "--"]


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (b"\n", ["-"], "standard input, which is empty"),
        (b"w1", ["-", "-"], "only one prompt can be -"),
        ("café au lait".encode("cp1252"), ["-"], "not text in UTF-8 or UTF-16"),
        (b"w1 w2\0", ["-"], "it holds NUL"),
        (b"y\n" * (9 << 20), ["-"], "standard input is too long"),
    ],
    ids=["empty", "twice", "cp1252", "NUL", "endless"],
)
def test_unusable_standard_input_gets_one_line(tiny, capsys, monkeypatch, content, arguments, cause):
    pipe(monkeypatch, content)
    assert_one_line(*run(capsys, tiny, *arguments), cause)


@pytest.mark.parametrize("options", [["--raw"], []])
def test_a_prompt_that_is_far_too_long_is_not_tokenised_whole(tiny, capsys, monkeypatch, options):
    sizes, encode = [], Text.encode

    def counting(self, text, **options):
        sizes.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Text, "encode", counting)
    write_json(tiny / "tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"})
    pipe(monkeypatch, b" " * 200_000 + b"w1 " * 1_400_000)
    assert_one_line(*generate(capsys, "--model", tiny, *options, "-"), "prompt 1 is too long")
    assert sum(sizes) < 300_000


def scale(name, factor):
    return lambda x: x.update({f"{name}.weight": x[f"{name}.weight"].astype("f") * factor})


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ([scale(f"model.layers.0.mlp.{x}_proj", 1e3) for x in ("up", "down")], "overflow float16; pass"),
        ([scale("lm_head", 1e3), scale("model.norm", 1e3)], "overflow float16; pass"),
        ([set_first("model.embed_tokens", np.nan)], "embed_tokens.weight holds numbers"),
    ],
    ids=["a layer", "the logits", "an embedding"],
)
def test_logits_that_are_not_finite_stop_the_run_with_their_cause(tiny, capsys, edits, cause):
    for edit in edits:
        edit_weights(tiny, edit)
    status, out, err = run(capsys, tiny, "w0 w15")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith(
        "jaxops: error: the logits of prompt 1 are not finite at new token 1"
    )
    assert cause in err


def test_a_row_whose_squares_overflow_is_not_normalised_to_zeros():
    normal = jax.jit(parts.rms_norm)(np.float32([[1e25, 1], [3, -3]]), np.ones(2, "f"), 0.0)
    np.testing.assert_allclose(normal, [[np.nan, np.nan], [1, -1]], rtol=1e-6)


def test_an_embedding_that_is_not_finite_matters_only_once_its_token_comes(tiny, capsys):
    want = json.loads(run(capsys, tiny, "--json", "w12 w15")[1])["results"][0]["ids"]
    edit_weights(tiny, lambda x: x["model.embed_tokens.weight"][want[0]].fill(np.nan))
    status, out, err = run(capsys, tiny, "w12 w15")
    assert (status, out) == (1, f" w{want[0]}\n") and "not finite at new token 2" in err
    configure(tiny, eos_token_id=want[0])
    assert run(capsys, tiny, "w12 w15")[:2] == (0, "\n")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def show(monkeypatch, stdout, stderr):
    monkeypatch.setattr(sys, "stdout", stdout)
    monkeypatch.setattr(display, "_errors", rich.console.Console(file=stderr, width=80, _environ={}))
    with display.stage(ESCAPES):
        display.note(ESCAPES)
    with display.Display([ESCAPES, "b"], 2, 2, show_text=True) as screen:
        screen.update(2, 1, [ESCAPES[:1], ""], [True, True])
        screen.update(2, 2, [f"{ESCAPES}\r\n\t[bold]é", "b"], [False, False])
    return stdout.getvalue(), stderr.getvalue()


@pytest.mark.parametrize("stderr", [Terminal, io.StringIO])
def test_a_terminal_shows_control_characters_as_text(monkeypatch, stderr):
    out, err = show(monkeypatch, Terminal(), stderr())
    assert out == f"> {SHOWN}\n{SHOWN}\\x0d\n\t[bold]é\n\n> b\nb\n"
    assert SHOWN in err and "\x1b]" not in err and "\x9b" not in err


def test_a_pipe_gets_the_text_as_it_is(monkeypatch):
    assert (
        show(monkeypatch, io.StringIO(), Terminal())[0] == f"> {ESCAPES}\n{ESCAPES}\r\n\t[bold]é\n\n> b\nb\n"
    )


def test_errors_show_control_characters_as_text(tiny, capsys):
    write_json(
        tiny / "tokenizer_config.json", {"chat_template": "{{ raise_exception(messages[0].content) }}"}
    )
    assert_one_line(*generate(capsys, "--model", tiny, ESCAPES), SHOWN)
    with pytest.raises(SystemExit):
        generate(capsys, "w1", f"--{ESCAPES}")
    assert SHOWN in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json", "indexer"])
def test_a_git_lfs_pointer_gets_one_line(tiny, capsys, name):
    (tiny / name).write_text(LFS_POINTER)
    options = ["--indexer", tiny / name] if name == "indexer" else []
    assert_one_line(*run(capsys, tiny, *options, "w1"), f"{name} is a Git LFS pointer")


def test_json_that_is_nested_without_end_gets_one_line(tiny, capsys):
    (tiny / "config.json").write_text("[" * 200_000)
    assert_one_line(*run(capsys, tiny, "w1"), "config.json is not valid JSON")


def test_a_name_that_no_file_can_have_gets_one_line(capsys):
    assert_one_line(*run(capsys, "x" * 300, "w1"), "x" * 300)


def test_a_timeout_that_the_system_cannot_wait_for_gets_one_line(capsys):
    status = main(["bench", "--timeout", "9999999999"])
    assert_one_line(status, *capsys.readouterr(), "--timeout is 9999999999; expected at most 2147483")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_full_disk_under_standard_output_is_named(tiny, capsys, monkeypatch, options):
    with open("/dev/full", "w") as full:  # Closing it would fail too, if the output were still pending.
        monkeypatch.setattr(sys, "stdout", full)
        status, _, err = run(capsys, tiny, *options, "w12 w15")
    assert status == 1 and err.endswith("error: cannot write to standard output: No space left on device\n")


def test_a_lack_of_memory_is_named(tiny, capsys, monkeypatch):
    monkeypatch.setattr(
        serving, "Batch", lambda *_, **__: jax.numpy.zeros((2**30, 2**25)).block_until_ready()
    )
    status, _, err = run(capsys, tiny, "w1")
    assert status == 1 and err.splitlines()[-1].startswith("jaxops: error: there is not enough memory")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on the loopback interface that answers every request with its `status`, and an empty cache."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(self.server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"),
    [(403, "403 Forbidden; access is denied"), (429, "429 Too Many"), (500, "500 Internal Server Error")],
)
def test_the_hubs_answer_is_named_and_the_network_is_not_blamed(hub, capsys, status, cause):
    hub.status = status
    result = run(capsys, "some/model", "w1")
    assert_one_line(*result, cause)
    assert "network" not in result[2]


def test_offline_mode_is_named(hub, capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_one_line(*run(capsys, "some/model", "w1"), "HF_HUB_OFFLINE forbids")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_cache_that_cannot_be_written_is_named(capsys, monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert_one_line(*run(capsys, "some/model", "w1"), f"{os.strerror(code)}; HF_HUB_CACHE")
