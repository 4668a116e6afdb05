"""What `jaxops generate --raw --json` does, with transformers. As a script, it imports no jax.

Usage: transformers_command.py FOLDER DEVICE NEW_TOKENS PROMPT
"""

import importlib
import json
import sys
import time


def main(folder: str, device: str, new_tokens: str, prompt: str) -> None:
    torch, transformers = importlib.import_module("torch"), importlib.import_module("transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    times: list[float] = []

    def note_time(_: object, scores: object) -> object:
        times.append(time.perf_counter())
        return scores

    ids = model.generate(
        **inputs, max_new_tokens=int(new_tokens), do_sample=False, logits_processor=[note_time]
    )
    print(json.dumps({"results": [{"ids": ids[0, inputs["input_ids"].shape[1] :].tolist()}]}))
    print(f"decode: {len(times) - 1} tokens in {times[-1] - times[0]:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
