"""The standard goldens, made once for all workers and runs. Tests must not change them."""

import hashlib
import pickle
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
from build_cache import ROOT, cached

from kdtr.fixtures.registry import OPS

TREE_OPS = ["tree_build", "tree_accept", "greedy_step"]
ATTENTION_OPS = ["verify_attn_mla", "verify_attn_gqa"]
LOGITS_OPS = ["draft_topk", "target_pick"]


# The import order keeps these parts of kdtr from affecting a golden.
ABOVE_THE_FIXTURES = {"bench", "check", "cli", "decode", "gpu", "porting", "show", "torch"}


@cache
def _what_goldens_depend_on():
    package, sources = ROOT / "kdtr", hashlib.sha256()
    for path in sorted(package.rglob("*")):
        parts = path.relative_to(package).parts
        if path.is_file() and parts[0] not in ABOVE_THE_FIXTURES and "__pycache__" not in parts:
            sources.update(repr(parts).encode() + path.read_bytes())
    return sources.hexdigest(), np.__version__, ml_dtypes.__version__


@cache
def goldens(op, seed=0):
    """One op's goldens by case name."""

    def make(path):
        made = [replace(OPS[op].generate(case, seed), op=None) for case in OPS[op].cases()]
        path.write_bytes(pickle.dumps(made, protocol=4))

    path = cached(f"{op}-{seed}.pickle", _what_goldens_depend_on(), make, keep_older=False)
    return {each.name: replace(each, op=OPS[op]) for each in pickle.loads(path.read_bytes())}


@cache
def _crossed_golden(op, name):
    def make(path):
        case = next(case for case in OPS[op].crossed_cases() if case.name == name)
        path.write_bytes(pickle.dumps(replace(OPS[op].generate(case, 0), op=None), protocol=4))

    path = cached(f"{op}-{name}.pickle", _what_goldens_depend_on(), make, keep_older=False)
    return replace(pickle.loads(path.read_bytes()), op=OPS[op])


def crossed_goldens(op, keep=lambda choice: True):
    """Suite 2's crossed goldens whose choice passes `keep`, cheapest first, made when reached."""
    crossing = OPS[op].crossing
    for name, choice in sorted(crossing.choices.items(), key=lambda each: crossing.cost(each[1])):
        if keep(choice):
            yield _crossed_golden(op, name)


def mutant(op, name):
    return next(each for each in OPS[op].mutants() if each.name == name)


def quick_strategies(op):
    """One op's strategies, less the one whose examples take seconds."""
    return {name: each for name, each in OPS[op].strategies().items() if name != "large"}
