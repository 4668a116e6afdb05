"""Runs `jaxops generate` on SmolLM2 with every layer's store and attention executed from its compiled PTX.

The device seems to be an H100, so the kernels are the automatic choice. The tokens must be transformers'.
"""

import collections
import contextlib
import io
import json
import pathlib
import re
import time
from unittest import mock

from jaxops._cli.command import main as jaxops_main
from tests.support.ptx import launch

EXPECTED = json.loads((pathlib.Path(__file__).parents[1] / "data" / "smollm2_greedy.json").read_text())
LAYERS, NEW_TOKENS = 30, 3  # The prefill gives the first token, and two decode steps the others.


def main():
    case, executed, execute = EXPECTED["cases"][1], collections.Counter(), launch.execute

    def counting(ptx, buffers, tensor_maps, blocks, backwards):
        executed[re.search(r"\.entry (\w+?)_mosaic", ptx)[1]] += not backwards
        execute(ptx, buffers, tensor_maps, blocks, backwards)

    command = ["generate", "--model", EXPECTED["model"], "--raw", "--json", "--dtype", "float32"]
    output, start = io.StringIO(), time.monotonic()
    with launch.as_ptx(), mock.patch.object(launch, "execute", counting), contextlib.redirect_stdout(output):
        assert jaxops_main([*command, "--max-new-tokens", str(NEW_TOKENS), case["prompt"]]) == 0
    (result,) = json.loads(output.getvalue())["results"]
    print(f"{case['prompt']!r} -> {result['text']!r}, {result['ids']}, in {time.monotonic() - start:.0f} s")
    print("launches executed:", dict(executed))

    assert result["ids"] == case["ids"][:NEW_TOKENS], f"transformers gives {case['ids'][:NEW_TOKENS]}"
    # To compile them, the command first runs one prefill layer and one decode layer on no tokens.
    layers_run = NEW_TOKENS * LAYERS + 2
    assert executed["paged_attention"] == layers_run
    assert executed["paged_cache_store"] == 2 * layers_run


if __name__ == "__main__":
    main()
