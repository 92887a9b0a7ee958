"""`python -m benchmarks.verdicts.error_time`: what working out the kinds costs, when it is asked.

Without a GPU, start it through tests/simcuda/run. Exits with 1 if an error takes 0.2 s of CPU time.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers

import rmm_ext
from benchmarks import machine

LAYERS, ROUNDS, TARGET_SECONDS = 111, 15, 0.2  # a layer has nine parameter tensors


def _seconds(what: str, call: Callable[[], object]) -> float:
    times, kept = [], []
    for _ in range(ROUNDS):
        kept.append(torch.empty(1, device="cuda"))  # or errors would share one survey
        before = time.process_time()
        with contextlib.suppress(torch.OutOfMemoryError):
            call()
        times.append(time.process_time() - before)
    middle = statistics.median(times)
    print(f"{what}: median {middle * 1e3:.3f} ms, worst {max(times) * 1e3:.3f} ms")
    return max(times)


def main() -> int:
    print(f"GPUs: {'simulated' if machine.simulated() else 'real'}")
    rmm_ext.setup()
    configuration = transformers.LlamaConfig(
        num_hidden_layers=LAYERS, hidden_size=256, intermediate_size=768, num_attention_heads=4
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(configuration)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.ones(4, 256, dtype=torch.long, device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    _output = model(tokens, labels=tokens)
    print(f"{len(optimizer.state):,} parameter tensors, with gradients, AdamW's state and a graph")

    too_much = torch.cuda.mem_get_info()[1]
    worst = _seconds("an error", lambda: torch.empty(too_much, dtype=torch.uint8, device="cuda"))
    _seconds("explain()", rmm_ext.explain)
    _seconds("explain(holders=True)", lambda: rmm_ext.explain(holders=True))
    _seconds("stats()", rmm_ext.stats)
    return int(worst >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
