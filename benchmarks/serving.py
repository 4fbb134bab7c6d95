"""Decoding speed in SGLang without speculation, with DFLASH's chain, and with DDTREE's trees.

python -m benchmarks.serving MODEL DRAFTER --prompts prompts.txt --plot serving.png

Each batch decodes the same number of tokens, greedily. Its time is that of the whole call, less
that of a call for one token, with the prompts cached in both. So prefill is left out.
"""

import json
import multiprocessing
import statistics
import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np

QUESTIONS = Path(__file__).with_name("prompts.txt")
LEAST_REQUESTS = 8  # a smaller batch is repeated with other prompts


def contenders(drafter, node_counts):
    chain = {"speculative_algorithm": "DFLASH", "speculative_draft_model_path": drafter}
    tree = chain | {"speculative_algorithm": "DDTREE"}
    return {
        "no speculation": {},
        "chain": chain,
        "chain, kdtr's attention": chain | {"attention_backend": "kdtr"},
        "tree": tree,
        **{f"tree of {n}": tree | {"speculative_num_draft_tokens": n} for n in node_counts},
    }


def _serve(pipe, flags):
    import sglang

    with sglang.Engine(**flags) as engine:
        pipe.send(engine.get_server_info()["attention_backend"])
        for prompts, count in iter(pipe.recv, None):
            sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
            start = time.perf_counter()
            replies = engine.generate(input_ids=prompts, sampling_params=sampling)
            steps = [each["meta_info"].get("spec_verify_ct") or count - 1 for each in replies]
            pipe.send((time.perf_counter() - start, steps))


class Engine:
    """In a process of its own, since SGLang's settings are global."""

    def __init__(self, flags):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(theirs, flags))
        self._process.start()
        theirs.close()

    def __enter__(self):
        self.backend = self._reply()
        return self

    def __exit__(self, *_):
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join()

    def _reply(self):
        try:
            return self._pipe.recv()
        except EOFError:
            raise click.ClickException("SGLang stopped: its log above says why") from None

    def _generate(self, prompts, count):
        self._pipe.send((prompts, count))
        return self._reply()

    def measure(self, prompts, batch, count):
        seconds, passes, steps = 0, 0, []
        stream = cycle(prompts)
        for _ in range(max(min(LEAST_REQUESTS, len(prompts)) // batch, 1)):
            group = list(islice(stream, batch))
            self._generate(group, min(count, 16))  # warms up, and caches the prompts
            first, (whole, own) = self._generate(group, 1)[0], self._generate(group, count)
            seconds, passes, steps = seconds + whole - first, passes + max(own), steps + own
        tokens = len(steps) * (count - 1)
        return {
            "tokens a step": tokens / sum(steps),
            "tokens a second": tokens / seconds,
            "ms a step": 1e3 * seconds / passes,
        }


def compare(engines, prompts, batches, count, rounds):
    """The engines take turns, and each figure is the median of its rounds."""
    for batch in batches:
        runs = [
            {n: e.measure(prompts, batch, count) for n, e in engines.items()} for _ in range(rounds)
        ]
        for name, engine in engines.items():
            row = {key: statistics.median(run[name][key] for run in runs) for key in runs[0][name]}
            figures = ", ".join(f"{value:,.2f} {key}" for key, value in row.items())
            print(f"batch {batch}, {name} ({engine.backend}): {figures}", flush=True)
            yield {"batch": batch, "name": name, "backend": engine.backend} | row


def draw(rows, path):
    from matplotlib.figure import Figure

    names, batches = (list(dict.fromkeys(row[key] for row in rows)) for key in ("name", "batch"))
    table = {(row["name"], row["batch"]): row for row in rows}
    figure = Figure((3.2 * len(batches) + 1.6, 0.3 * len(names) + 1.3), layout="constrained")
    panels = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
    for axes, batch in zip(panels, batches, strict=True):
        own = [table[name, batch] for name in names]
        colors = ["tab:blue" if name.startswith("tree") else "tab:gray" for name in names]
        bars = axes.barh(names, [row["tokens a second"] for row in own], color=colors)
        labels = [f"{row['tokens a second']:,.0f} ({row['tokens a step']:.1f})" for row in own]
        axes.bar_label(bars, labels, padding=3, fontsize="small")
        axes.set(title=f"batch {batch}", xlabel="tokens a second (and a step)", xmargin=0.45)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def chat_prompts(model, path):
    from transformers import AutoTokenizer

    lines = filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    chats = [[{"role": "user", "content": line}] for line in lines]
    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def random_prompts(count, length):
    return np.random.default_rng(0).integers(1000, size=(count, length)).tolist()


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("drafter")
@click.option(
    "--prompts",
    "path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=QUESTIONS,
    help="A user's message on each line.",
)
@click.option("--prefix", type=click.IntRange(1), help="Use prompts of so many random tokens.")
@click.option(
    "--batch",
    "batches",
    type=click.IntRange(1),
    multiple=True,
    default=(1, 16, 64),
    help="Requests at once. Repeatable.",
)
@click.option(
    "--nodes",
    type=click.IntRange(2),
    multiple=True,
    default=(16, 32, 64),
    help="A tree size to time. Repeatable.",
)
@click.option(
    "--only", multiple=True, help='Time only this, such as "chain" or "tree of 64". Repeatable.'
)
@click.option("--new-tokens", type=click.IntRange(2), default=256, help="For each request.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Timings of each engine.")
@click.option(
    "--engine", default="{}", help='Further arguments of sglang.Engine, as JSON: {"tp_size": 8}.'
)
@click.option(
    "--together",
    is_flag=True,
    help="Start all engines at once. Set max_total_tokens so that they fit.",
)
@click.option(
    "--json", "report", type=click.Path(dir_okay=False, path_type=Path), help="Save the figures."
)
@click.option("--plot", type=click.Path(dir_okay=False), help="Draw them to this image.")
def main(
    model,
    drafter,
    path,
    prefix,
    batches,
    nodes,
    only,
    new_tokens,
    rounds,
    engine,
    together,
    report,
    plot,
):
    prompts = random_prompts(max(batches), prefix) if prefix else chat_prompts(model, path)
    shared = {"model_path": model, "max_running_requests": max(batches)} | json.loads(engine)
    known = contenders(drafter, nodes)
    if unknown := set(only) - set(known):
        raise click.UsageError(f"--only takes {' or '.join(map(repr, known))}, not {unknown}")
    flags = {name: shared | known[name] for name in only or known}
    rows = []
    for names in [flags] if together else ([name] for name in flags):
        starting = {name: Engine(flags[name]) for name in names}
        with ExitStack() as stack:
            engines = {name: stack.enter_context(each) for name, each in starting.items()}
            rows += compare(engines, prompts, batches, new_tokens, rounds)
    if report:
        report.write_text(json.dumps(rows, indent=1))
    if plot:
        draw(rows, plot)


if __name__ == "__main__":
    main()
