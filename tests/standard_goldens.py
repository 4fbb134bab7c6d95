"""The standard goldens, made once for all workers and runs. Tests must not change them."""

import hashlib
import pickle
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
from build_cache import ROOT, cached

from kdtr.fixtures.registry import OPS
from kdtr.fixtures.strategies import all_strategies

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
def _pairwise_golden(op, name):
    def make(path):
        case = next(case for case in OPS[op].pairwise_cases() if case.name == name)
        path.write_bytes(pickle.dumps(replace(OPS[op].generate(case, 0), op=None), protocol=4))

    path = cached(f"{op}-{name}.pickle", _what_goldens_depend_on(), make, keep_older=False)
    return replace(pickle.loads(path.read_bytes()), op=OPS[op])


def pairwise_goldens(op, keep=lambda params: True):
    """Those whose parameters pass `keep`, smallest first, made when reached."""
    for case in sorted(OPS[op].pairwise_cases(), key=lambda case: case.params.size):
        if keep(case.params):
            yield _pairwise_golden(op, case.name)


def mutant(op, name):
    return next(each for each in OPS[op].mutants() if each.name == name)


@cache
def quick_strategies(op):
    """One op's strategies, less those whose examples can take seconds."""
    every = all_strategies(OPS[op])
    return {name: every[name] for name in every if not name.startswith(("large", "crossed"))}
