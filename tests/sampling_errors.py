"""Measures both errors of `tree_sample`'s judge. Run this file for the figures in docs/appendix.md.

The tests run small, seeded versions of the same experiments.
"""

from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace

import numpy as np

from kdtr.check.mutation import answer
from kdtr.fixtures.registry import OPS
from kdtr.fixtures.sample import judge
from kdtr.fixtures.sample.judge import evidence, frequencies, walks
from kdtr.fixtures.sample.mutants.rules import Rejection, walk
from kdtr.reference.sample import node_probs

OP = OPS["tree_sample"]
SOUND = [mutant for mutant in OP.mutants() if mutant.grade == "exact"]
LEAST_BIAS = 0.02


def bias_evidence(golden, outputs):
    levels = list(frequencies.levels_of(golden, walks.walks_of(golden, outputs)))
    return judge.bias_evidence(levels, int(frequencies.independent(golden).sum()))[0]


def sound_runs(cases, seeds):
    """The grade and the log e-value of each sound rule, with new drafts and draws for each seed."""
    for case, seed in product(cases, seeds):
        golden = OP.generate(case, seed)
        for outputs in golden.outputs, *(answer(mutant, golden) for mutant in SOUND):
            yield OP.judge(golden, outputs, True).grade, bias_evidence(golden, outputs)


@dataclass
class TwoTokens:
    """One of the two large cases, verified by rejection sampling for a slightly wrong target.

    A target is [4, 3]: the root's row, and then the row after each first token.
    """

    golden: object

    def __post_init__(self):
        inputs = self.golden.inputs
        root = node_probs(inputs, np.zeros(1, int), np.zeros(1, int))[0]
        # The root's token is 0, and a row moves along with the token before it.
        self.true = np.array([root, *(np.roll(root, token) for token in range(3))])
        self.is_drawn = "draft_probs" in inputs
        fixed = np.arange(3) == inputs["tokens"][0, 1]
        self.draft = inputs["draft_probs"][0, 0] if self.is_drawn else fixed

    def joint(self, target):
        """Of the committed tokens, continued by the true target."""
        accepted = np.minimum(target[0], self.draft)[:, None]
        return accepted * target[1:] + (target[0][:, None] - accepted) * self.true[1:]

    def variation(self, target):
        return abs(self.joint(target) - self.joint(self.true)).sum() / 2

    def biased_targets(self):
        """For each set of token pairs, the subtlest way to favour it: all in proportion."""
        pairs = self.joint(self.true)
        for marks in product((0, 1), repeat=9):
            favoured = np.reshape(marks, (3, 3))
            if 0 < (share := (pairs * favoured).sum()) < 1 - 1e-9:
                moved = pairs * (1 + 1e-6 * (favoured - share) / share / (1 - share))
                step = (
                    np.vstack([moved.sum(axis=1), moved / moved.sum(axis=1)[:, None]]) - self.true
                )
                for _ in range(6):
                    step *= LEAST_BIAS / max(self.variation(self.true + step), 1e-12)
                if (self.true + step >= 0).all():
                    yield self.true + step

    def verdict(self, target, seed):
        """From the whole judge, on a real answer."""
        inputs = self.golden.inputs
        rows = np.stack([0 * inputs["tokens"][:, 1], 1 + inputs["tokens"][:, 1]], axis=1)
        misread = {"logits": np.log(target)[rows] * inputs["temperature"][0]}
        golden = SimpleNamespace(inputs=inputs | {"seed": inputs["seed"] + seed})
        return OP.judge(self.golden, walk(golden, Rejection(), inputs | misread), False)

    def evidence(self, target, rng):
        """The judge's statistic on counts that are drawn directly, which is far quicker."""
        batch = self.golden.batch_size
        first = rng.multinomial(batch, target[0])
        onward = rng.binomial(first, np.minimum(self.draft / np.maximum(target[0], 1e-12), 1))
        second = rng.multinomial(onward, target[1:])[onward > 0]
        levels = []
        for counts, rows in (first[None], self.true[:1]), (second, self.true[1:][onward > 0]):
            size = counts.sum(axis=1, keepdims=True)
            seen, due = (np.take_along_axis(a, np.argsort(-rows), 1) for a in (counts, size * rows))
            if not self.is_drawn:  # one more group: the drafted tokens, of which a leaf has none
                drafted = self.draft * (not levels)
                seen, due = np.c_[seen, counts @ drafted], np.c_[due, size * rows @ drafted]
            tally = evidence.Tally(size, seen, due, 0 * size)
            levels.append(SimpleNamespace(counted=np.True_, tally=tally))
        return judge.bias_evidence(levels, batch)[0]

    def power(self, target, runs, rng):
        risk = evidence.RISK_PER_REQUEST * self.golden.batch_size * evidence.BIAS_SHARE
        return np.mean([self.evidence(target, rng) >= -np.log(risk) for _ in range(runs)])

    def subtlest(self, count, rng, runs=2):
        def mean_evidence(target):
            return np.mean([self.evidence(target, rng) for _ in range(runs)])

        return sorted(self.biased_targets(), key=mean_evidence)[:count]


def tail(logs):
    shares = (f"{np.mean(np.array(logs) >= np.log(k)):.2g} at {k:,}" for k in (10, 100, 1000))
    return f"{len(logs):,} runs; e-values reach {', '.join(shares)}; most {np.exp(max(logs)):,.0f}"


def main():
    rng, cases = np.random.default_rng(0), OP.standard_cases()
    for case in (case for case in cases if "fine" in case.name):
        two = TwoTokens(OP.generate(case, 0))
        hardest = min(two.subtlest(30, rng), key=lambda target: two.power(target, 150, rng))
        wrong = sum(two.verdict(hardest, seed).grade == "wrong" for seed in range(200))
        print(f"{case.name}: of {len(list(two.biased_targets()))} biases of {LEAST_BIAS},", end=" ")
        print(f"the hardest is found in {wrong} of 200 runs\n  no bias:", end=" ")
        print(tail([two.evidence(two.true, rng) for _ in range(10_000)]), flush=True)
    grades, logs = zip(*sound_runs(cases, range(5)), strict=True)
    print(f"sound rules on every case: {set(map(str, grades))}, {tail(logs)}")


if __name__ == "__main__":
    main()
