"""Milliseconds a step of `kdtr.decode.generate`, on Qwen3-4B's shape with random weights.

python -m benchmarks.decode [BUDGET ...]

Needs transformers and dflash. Random weights accept next to nothing, but a step's time does not
depend on what it accepts. The runs are timed in turn, over several rounds.
"""

import statistics
import time
import warnings
from functools import partial
from itertools import pairwise

import click
import dflash
import transformers

from benchmarks.device import require_gpu, torch
from benchmarks.serving_shapes import QWEN3_4B
from kdtr import decode
from kdtr.bench.timing import in_turn

LAYERS, DRAFT_LAYERS, DEPTH, PREFIX = 36, 5, 15, 512
STEPS, WARM_UP = 12, 4  # the first steps compile and capture
BUDGETS = 16, 32, 64, 128, 256
EAGER_BUDGET = 64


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


def timed(model, prompt, drafter, budget, graph=True):
    """The median time from one step's result to the next, and the tokens."""
    times = []
    result = decode.generate(
        model,
        [prompt],
        drafter,
        max_new_tokens=STEPS,
        budget=budget,
        stop_tokens=[],
        page_size=64,
        progress=lambda result: times.append(time.perf_counter()),
        graph=graph,
    )
    return 1e3 * statistics.median(b - a for a, b in pairwise(times[WARM_UP:])), result.tokens[0]


def step_time(*arguments):
    return timed(*arguments)[0]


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

    budgets = budgets or BUDGETS
    runs = {"one token, no drafter": (lambda sequences: logits[:, :0], 0)}
    runs |= {f"budget {n}, {name}": (each, n) for n in budgets for name, each in drafters.items()}
    timers = {name: partial(step_time, model, prompt, *run) for name, run in runs.items()}
    times = in_turn(timers, seconds=0)
    for name, step in times.items():
        print(f"{name}: {step:.2f} ms, {step / times['one token, no drafter']:.2f} one-token steps")
    for name, drafter in drafters.items() if EAGER_BUDGET in budgets else ():
        (_, tokens), (eager, same) = (
            timed(model, prompt, drafter, EAGER_BUDGET, graph) for graph in (True, False)
        )
        if same != tokens:
            raise click.ClickException(f"{name}: the graph changes the tokens")
        print(f"budget {EAGER_BUDGET}, {name}, no graph: {eager:.1f} ms and the same tokens")


if __name__ == "__main__":
    main()
