"""Milliseconds a step of `kdtr.decode.generate`, on Qwen3-4B's shape with random weights.

python -m benchmarks.decode [BUDGET ...]

Needs transformers and dflash. Random weights accept next to nothing, but a step's time does not
depend on what it accepts.
"""

import statistics
import time
import warnings
from itertools import pairwise

import click
import dflash
import transformers

from benchmarks.device import require_gpu, torch
from benchmarks.serving_shapes import QWEN3_4B
from kdtr import decode

LAYERS, DRAFT_LAYERS, DEPTH, PREFIX = 36, 5, 15, 512
STEPS, WARM_UP = 24, 4  # the first steps compile and capture
BUDGETS = 16, 32, 64, 128, 256


def models():
    target = transformers.Qwen3Config(**QWEN3_4B, num_hidden_layers=LAYERS)
    draft = transformers.Qwen3Config(
        **QWEN3_4B,
        num_hidden_layers=DRAFT_LAYERS,
        num_target_layers=LAYERS,
        dflash_config={"block_size": DEPTH + 1, "mask_token_id": 0},
    )
    with torch.device("cuda"):
        return (
            transformers.AutoModelForCausalLM.from_config(target, dtype=torch.bfloat16).eval(),
            dflash.DFlashDraftModel(draft).bfloat16().eval(),
        )


def timed(model, prompt, drafter, budget, steps=STEPS, graph=True):
    """The median time from one step's result to the next, and the tokens."""
    times = []
    result = decode.generate(
        model,
        [prompt],
        drafter,
        max_new_tokens=steps,
        budget=budget,
        stop_tokens=[],
        page_size=64,
        progress=lambda result: times.append(time.perf_counter()),
        graph=graph,
    )
    return 1e3 * statistics.median(b - a for a, b in pairwise(times[WARM_UP:])), result.tokens[0]


@click.command(help=__doc__)
@click.argument("budgets", type=click.IntRange(1, 1024), nargs=-1)
def main(budgets):
    print(require_gpu())
    warnings.filterwarnings("ignore", ".*a drafter that takes lists of tokens")
    torch.manual_seed(0)
    model, draft_model = models()
    prompt = torch.randint(model.config.vocab_size, (PREFIX + 1,)).tolist()
    logits = (4 * torch.randn(1, DEPTH, model.config.vocab_size, device="cuda")).bfloat16()
    drafters = {"constant": lambda sequences: logits, "DFlash": decode.DFlashDrafter(draft_model)}

    single, _ = timed(model, prompt, lambda sequences: logits[:, :0], 0)
    print(f"one token, no drafter: {single:.2f} ms", flush=True)
    for budget in budgets or BUDGETS:
        for name, drafter in drafters.items():
            step, tokens = timed(model, prompt, drafter, budget)
            line = f"budget {budget}, {name}: {step:.2f} ms, {step / single:.2f} one-token steps"
            if budget == 64:
                eager, same = timed(model, prompt, drafter, budget, 3 * WARM_UP, graph=False)
                if same != tokens[: len(same)]:
                    raise click.ClickException(f"{name}: the graph changes the tokens")
                line += f"; {eager:.1f} ms and the same tokens without the graph"
            print(line, flush=True)


if __name__ == "__main__":
    main()
