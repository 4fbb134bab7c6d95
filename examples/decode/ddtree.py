"""Decodes a prompt by DDTree: a DFlash model drafts, and the target verifies a tree in each step.

    python examples/decode/ddtree.py
    python examples/decode/ddtree.py Qwen/Qwen3-4B z-lab/Qwen3-4B-DFlash-b16 "Why is the sky blue?"

TARGET and DRAFT are names on the Hugging Face Hub, or folders. Without them it runs SmolLM2 and
examples/smollm2-drafter, which are small enough for a CPU. Needs kdtr's extra `models`, and
`pip install --no-deps dflash`.
"""

from pathlib import Path

import click
import torch
from rich.console import Console
from rich.progress import Progress
from transformers import AutoTokenizer

from kdtr import InputError, decode

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = str(Path(__file__).resolve().parents[1] / "smollm2-drafter")
PROMPT = "Write a Python function that reverses a list."


def load(target, draft):
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = decode.load_model(target, dtype).to(device)
    draft_model = decode.load_draft_model(draft, dtype).to(device)
    return AutoTokenizer.from_pretrained(target, config=model.config), model, draft_model


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("words", nargs=-1, metavar="[TARGET DRAFT] [PROMPT]")
@click.option("--max-new-tokens", type=click.IntRange(1), default=256)
@click.option("--budget", default=64, help="Drafted nodes in a tree.")
@click.option("--temperature", default=0.0, help="0 is greedy.")
@click.option("--top-k", default=0)
@click.option("--top-p", default=1.0)
@click.option("--min-p", default=0.0)
@click.option("--seed", type=int)
@click.option("--trace", help="Write a trace for `kdtr audit` to this file.")
def main(words, **options):
    if len(words) > 3:
        raise click.UsageError("there are more than three arguments: put the prompt in quotes")
    target, draft = words[:2] if len(words) > 1 else (TARGET, DRAFT)
    prompt = words[-1] if len(words) % 2 else PROMPT
    try:
        tokenizer, model, draft_model = load(target, draft)
    except (InputError, OSError, ValueError) as error:
        raise click.ClickException(
            f"cannot load {target} and its DFlash model {draft}: {error}"
        ) from None
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        tokens = tokenizer(prompt)["input_ids"]

    with Progress(console=Console(stderr=True), transient=True) as display:
        task = display.add_task("Decoding", total=options["max_new_tokens"])

        def show(so_far):
            display.update(task, completed=len(so_far.tokens[0]))

        try:
            drafter = decode.DFlashDrafter(draft_model)
            result = decode.generate(model, [tokens], drafter, progress=show, **options)
        except (InputError, OSError) as error:
            raise click.ClickException(str(error)) from None

    count, steps = len(result.tokens[0]), len(result.paths[0])
    print(tokenizer.decode(result.tokens[0], skip_special_tokens=True))
    print(f"{count} tokens in {steps} steps, {count / steps:.2f} a step")
    print(f"{count - steps} drafted tokens were accepted")


if __name__ == "__main__":
    main()
