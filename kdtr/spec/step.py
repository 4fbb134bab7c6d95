"""The stages of a decode step, and the constructor that its GPU and host versions share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from kdtr.errors import InputError
from kdtr.results import Array
from kdtr.spec.cache import KV_COMPACT, PREFIX_LEN
from kdtr.spec.logits import DRAFT_TOPK, TARGET_PICK
from kdtr.spec.op import Field, OpSpec, chain
from kdtr.spec.recurrent import COMMIT_CONV, COMMIT_DELTA_RULE
from kdtr.spec.tree import (
    COMMIT_LEN,
    DEPTHS,
    MAX_COMMIT,
    NUM_NODES,
    PROPOSED,
    ROOT_TOKEN,
    TREE_ACCEPT,
    TREE_BUILD,
    TREE_BUILD_LATTICE,
)

# Gives each node its position, and empties the trees of padding requests.
STEP_POSITIONS = OpSpec(
    "step_positions",
    inputs=(PREFIX_LEN, DEPTHS, MAX_COMMIT, NUM_NODES),
    outputs=(Field("positions", np.int32, "B N"), NUM_NODES),
)
# Adds the committed tokens to the prefix, and makes the last of them the next root.
STEP_ADVANCE = OpSpec(
    "step_advance",
    inputs=(PROPOSED, COMMIT_LEN, PREFIX_LEN, ROOT_TOKEN),
    outputs=(PREFIX_LEN, ROOT_TOKEN),
)

# Each half of the step, by the name of the logits that its first stage reads.
HALVES = {
    "draft_logits": (DRAFT_TOPK, TREE_BUILD, STEP_POSITIONS),
    "target_logits": (TARGET_PICK, TREE_ACCEPT, KV_COMPACT, STEP_ADVANCE),
}

_SIZES = OpSpec(
    "step_sizes",
    inputs=(PREFIX_LEN, Field("depth", np.int32), Field("vocabulary", np.int32)),
    outputs=(),
    derived={"D": lambda sizes: sizes["depth"], "V": lambda sizes: sizes["vocabulary"]},
)
_TABLE_WIDTH = {"k": lambda sizes: min(sizes["budget"], sizes["V"]), "K": lambda sizes: sizes["k"]}


def _chained(sizes: OpSpec, halves: Mapping[str, Sequence[OpSpec]]) -> OpSpec:
    stages = (stage.renamed(logits=logits) for logits, half in halves.items() for stage in half)
    return chain("decode_step", sizes, *stages)


def _without_logits(step: OpSpec) -> OpSpec:
    return replace(step, inputs=[field for field in step.inputs if field.name not in HALVES])


_STEP = _chained(replace(_SIZES, derived={**_SIZES.derived, **_TABLE_WIDTH}), HALVES)
# The logits come later than the other arguments, and anew for each step.
LOGITS = {field.name: field for field in _STEP.inputs if field.name in HALVES}
DECODE_STEP = _without_logits(_STEP)
# A step that was given a lattice reads that in its first half, and no logits.
LATTICE_HALF = TREE_BUILD_LATTICE, STEP_POSITIONS
LATTICE_STEP = _without_logits(_chained(_SIZES, {**HALVES, "draft_logits": LATTICE_HALF}))


def step_spec(arguments: Mapping[str, Any]) -> OpSpec:
    lattice = arguments["edge_log_probs"], arguments["top_token_ids"]
    return DECODE_STEP if all(each is None for each in lattice) else LATTICE_STEP


def refuse_draft_logits(draft_logits: object) -> None:
    if draft_logits is not None:
        raise InputError("a step with edge_log_probs drafts from those, and takes no draft_logits")


# The commits of a hybrid model, each with the step's names for the arguments that are its alone.
# They are calls of their own, since their `k` and their layers are not the other stages'.
RECURRENT_COMMITS = {
    COMMIT_CONV: {"conv_state": "conv_state", "x": "conv_x"},
    COMMIT_DELTA_RULE: {
        name: f"delta_{name}" for name in ("state", "k", "v", "g", "beta", "channel_g")
    },
}


def recurrent_commits(arguments: Mapping[str, Any]) -> dict[OpSpec, dict[str, Any]]:
    """The commits that a step was given arrays for, and their arguments under the ops' own names.

    They run after `tree_accept`, which gives them `accepted_path` and `commit_len`.
    """
    commits = {}
    for spec, own in RECURRENT_COMMITS.items():
        given = [name for name in own.values() if arguments.get(name) is not None]
        if not given:
            continue
        names = own | {"state_slots": "state_slots"}
        commits[spec] = values = {name: arguments.get(ours) for name, ours in names.items()}
        for field in spec.inputs:
            if field.name in names and not field.optional and values[field.name] is None:
                raise InputError(f"a step with {given[0]} also needs {names[field.name]}")
    if arguments.get("state_slots") is not None and not commits:
        raise InputError("a step with state_slots also needs conv_state or delta_state")
    return commits


def group_compactions(arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The arguments of `kv_compact` for each of `cache_groups`, apart from the paths."""
    groups = arguments.get("cache_groups")
    groups = () if groups is None else groups
    if not isinstance(groups, Sequence) or any(
        not isinstance(group, Sequence) or len(group) != 2 for group in groups
    ):
        raise InputError("cache_groups must be a sequence of (cache, page_table) pairs")
    shared = {f.name: arguments[f.name] for f in KV_COMPACT.inputs if f.name in arguments}
    shared["request_rows"] = arguments["request_rows"]
    return [shared | {"cache": cache, "page_table": table} for cache, table in groups]


class BaseStep(ABC, Generic[Array]):
    def __init__(
        self,
        cache: Array | Sequence[Array],
        page_table: Array,
        prefix_len: Array,
        root_token: Array,
        *,
        depth: int,
        budget: int,
        vocabulary: int,
        min_score: float | None = None,
        pad_token: int = 0,
        max_nodes: Array | None = None,
        stop_tokens: Array | None = None,
        max_commit: Array | None = None,
        temperature: Array | None = None,
        uniform: Array | None = None,
        edge_log_probs: Array | None = None,
        top_token_ids: Array | None = None,
        request_rows: Array | None = None,
        allowed: Array | None = None,
        top_k: Array | None = None,
        top_p: Array | None = None,
        min_p: Array | None = None,
        joint_filters: bool = False,
        cache_groups: Sequence[tuple[Array | Sequence[Array], Array]] | None = None,
        state_slots: Array | None = None,
        conv_state: Array | Sequence[Array] | None = None,
        conv_x: Array | Sequence[Array] | None = None,
        delta_state: Array | Sequence[Array] | None = None,
        delta_k: Array | Sequence[Array] | None = None,
        delta_v: Array | Sequence[Array] | None = None,
        delta_g: Array | Sequence[Array] | None = None,
        delta_beta: Array | Sequence[Array] | None = None,
        delta_channel_g: Array | Sequence[Array] | None = None,
    ) -> None:
        """Check the arguments, and allocate all that a step needs.

        Args:
            cache: [layers, pages, page_size, ...], or a sequence of [pages, page_size, ...].
            page_table: [B, max_pages] int32.
            prefix_len: [B] int32, the tokens that the cache holds before each root.
            root_token: [B] int32.
            depth: D, the rows of draft logits for each request.
            budget: the most drafted nodes in a tree; N is budget + 1.
            vocabulary: V.
            min_score: as for `tree_build`.
            pad_token: the token of unused nodes.
            max_nodes: [B] int32, as for `tree_build`: each request's budget for this step.
            stop_tokens: [S] int32, as for `tree_accept`.
            max_commit: [B] int32, as for `tree_accept`. A request with 0 is padding.
            temperature: [B] float32, as for `target_pick`.
            uniform: [B, N] float32, as for `target_pick`.
            edge_log_probs, top_token_ids: [B, D, K, K] float32 and [B, D, K] int32, as for
                `tree_build_lattice`. `draft` then takes no logits, and its `top_log_probs` is None.
            request_rows: [B] int32, each request's row of the page tables, which may then have any
                number of rows.
            allowed: [B, N, VW] uint32, as for `target_pick`. Fill it between `draft` and `commit`.
            top_k, top_p, min_p: [B], as for `target_pick`.
            joint_filters: as for `target_pick`.
            cache_groups: further (cache, page_table) pairs, such as the window layers'. Each may
                have its own number of pages and page size.
            state_slots: [B] int32, each request's row of a hybrid model's recurrent states.
            conv_state, conv_x: `conv_state` and `x` of `commit_conv`, which `commit` then runs.
                The target's pass fills `conv_x`.
            delta_state, delta_k, delta_v, delta_g, delta_beta, delta_channel_g: likewise, the
                arguments of `commit_delta_rule`.
        """
        self._prepare(locals())

    @abstractmethod
    def _prepare(self, arguments: dict[str, Any]) -> None: ...
