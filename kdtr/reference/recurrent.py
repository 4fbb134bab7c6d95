"""The recurrent layers of hybrid models, run down each path of a tree in float64."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kdtr.results import ConvState, DeltaState, LayerOutput
from kdtr.spec import HostCall
from kdtr.spec.docs import documented
from kdtr.spec.recurrent import (
    COMMIT_CONV,
    COMMIT_DELTA_RULE,
    NORM_EPSILON,
    VERIFY_CONV,
    VERIFY_DELTA_RULE,
)
from kdtr.spec.values import HostArray, refuse

Pool = TypeVar("Pool", bound=HostArray | Sequence[HostArray])
Reals = NDArray[np.float64]


@documented(VERIFY_CONV)
def verify_conv(
    x: ArrayLike,
    weight: ArrayLike,
    conv_state: ArrayLike,
    state_slots: ArrayLike,
    parents: ArrayLike,
    num_nodes: ArrayLike,
    *,
    bias: ArrayLike | None = None,
) -> LayerOutput[HostArray]:
    """SiLU of a causal convolution whose taps are a node, its ancestors, and then the history."""
    call = HostCall(VERIFY_CONV, locals())
    out, weights = LayerOutput(**call.padded_outputs()), call["weight"].astype(np.float64)
    for request, slot, tree in _trees(call):
        histories = {-1: call["conv_state"][slot]}
        for node, parent in enumerate(tree):
            taps = np.column_stack([histories[parent], call["x"][request, node]])
            histories[node] = taps[:, 1:]
            total = (weights * taps).sum(axis=1) + (0 if bias is None else call["bias"])
            out.output[request, node] = silu(total)
    return out


@documented(VERIFY_DELTA_RULE)
def verify_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike,
    state_slots: ArrayLike,
    parents: ArrayLike,
    num_nodes: ArrayLike,
    scale: float,
    *,
    channel_g: ArrayLike | None = None,
) -> LayerOutput[HostArray]:
    """The gated delta rule, with each node continuing from its parent's state."""
    call = HostCall(VERIFY_DELTA_RULE, locals())
    out = LayerOutput(**call.padded_outputs())
    _check_decays(call.values, np.arange(call.sizes["N"]) < call["num_nodes"][:, None])
    for request, slot, tree in _trees(call):
        states = {-1: call["state"][slot]}
        last_child = {parent: node for node, parent in enumerate(tree)}
        for node, parent in enumerate(tree):
            # A state is megabytes, so only those that a later node needs are kept.
            before = states.pop(parent) if last_child[parent] == node else states[parent]
            after = _absorb(before, call.values, (request, node))
            if node in last_child:
                states[node] = after
            query = unit(call["q"][request, node], len(after))
            out.output[request, node] = call["scale"] * _times(after, query)
    return out


@documented(COMMIT_CONV)
def commit_conv(
    conv_state: Pool,
    state_slots: ArrayLike,
    x: ArrayLike,
    accepted_path: ArrayLike,
    commit_len: ArrayLike,
) -> ConvState[Pool]:
    """The history becomes the last T - 1 of the old one followed by the committed nodes' `x`.

    `conv_state` changes in place, and not at all if the call is refused.
    """
    call = HostCall(COMMIT_CONV, locals())
    for request, slot, path in _paths(call):
        for pool, inputs in zip(call["conv_state"], call["x"], strict=True):
            pool[slot] = np.hstack([pool[slot], inputs[request, path].T])[:, len(path) :]
    return ConvState(conv_state)


@documented(COMMIT_DELTA_RULE)
def commit_delta_rule(
    state: Pool,
    state_slots: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    accepted_path: ArrayLike,
    commit_len: ArrayLike,
    *,
    channel_g: ArrayLike | None = None,
) -> DeltaState[Pool]:
    """The state becomes that of the last committed node, as `verify_delta_rule` defines it.

    `state` changes in place, and not at all if the call is refused. It is rounded once, when it is
    stored. Each argument with a layer axis may also be a sequence of its layers.
    """
    call = HostCall(COMMIT_DELTA_RULE, locals())
    paths = list(_paths(call))
    layered = [f.name for f in call.spec.inputs if f.layered and call[f.name] is not None]
    layers = [{name: call[name][i] for name in layered} for i in range(call.sizes["layers"])]
    committed = np.zeros(call["accepted_path"].shape, np.bool_)
    for request, _, path in paths:
        committed[request, path] = True
    for i, layer in enumerate(layers):
        _check_decays(layer, committed, f"[{i}]")
    for layer in layers:
        for request, slot, path in paths:
            absorbed = layer["state"][slot]
            for node in path:
                absorbed = _absorb(absorbed, layer, (request, node))
            layer["state"][slot] = absorbed
    return DeltaState(state)


def silu(total: Reals) -> Reals:
    with np.errstate(over="ignore"):
        return np.asarray(total / (1 + np.exp(-total)))


def unit(vectors: HostArray, heads: int) -> Reals:
    """Queries or keys [..., H, CK] at unit length, repeated for each of `heads` value heads."""
    wide: Reals = vectors.astype(np.float64)
    wide /= np.sqrt(np.square(wide).sum(axis=-1, keepdims=True) + NORM_EPSILON)
    return wide.repeat(heads // wide.shape[-2], axis=-2)


def _absorb(state: HostArray, layer: dict[str, Any], at: tuple[int, int]) -> Reals:
    """The state [HV, CV, CK] after the node `at`, from the state before it."""
    log_decay = layer["g"][at].astype(np.float64)[:, None]
    if layer.get("channel_g") is not None:
        log_decay = log_decay + layer["channel_g"][at]
    key = unit(layer["k"][at], len(state))
    decayed: Reals = np.exp(log_decay)[:, None, :] * state
    update = layer["beta"][at][:, None] * (layer["v"][at] - _times(decayed, key))
    decayed += update[:, :, None] * key[:, None, :]
    return decayed


def _times(states: Reals, vectors: Reals) -> Reals:
    return (states @ vectors[:, :, None])[:, :, 0]


def _check_decays(layer: dict[str, Any], read: NDArray[np.bool_], suffix: str = "") -> None:
    for name in ("g", "channel_g"):
        if (logs := layer.get(name)) is not None:
            bad = ~(np.isfinite(logs) & (logs <= 0))
            bad[~read] = False
            refuse(name + suffix, logs, bad, "the log of a decay must be finite and at most 0")


def _requests(call: HostCall, lengths: HostArray) -> list[tuple[int, int]]:
    """The requests that are not padding, each with its row of the pool."""
    slots, rows = call["state_slots"], call.sizes["slots"]
    outside = (lengths > 0) & ((slots < 0) | (slots >= rows))
    refuse("state_slots", slots, outside, f"it must name one of the pool's {rows} rows")
    return [(request, slots[request]) for request in np.flatnonzero(lengths).tolist()]


def _trees(call: HostCall) -> Iterator[tuple[int, int, list[int]]]:
    """Each request, its row of the pool, and its nodes' parents, with -1 for the root's."""
    parents, counts, nodes = call["parents"], call["num_nodes"], np.arange(call.sizes["N"])
    misplaced = (nodes > 0) & (nodes < counts[:, None]) & ((parents < 0) | (parents >= nodes))
    refuse("parents", parents, misplaced, "a parent must be an earlier node")
    for request, slot in _requests(call, counts):
        yield request, slot, [-1, *parents[request, 1 : counts[request]].tolist()]


def _paths(call: HostCall) -> Iterator[tuple[int, int, list[int]]]:
    """Each request, its row of the pool, and its committed nodes."""
    paths, lengths, slots = call["accepted_path"], call["commit_len"], call["state_slots"]
    kept = np.arange(call.sizes["N"]) < lengths[:, None]
    outside = (paths < 0) | (paths >= call.sizes["N"])
    refuse("accepted_path", paths, kept & outside, "it must name a node")
    taken = np.tril((slots[:, None] == slots) & (lengths > 0), -1).any(axis=1)
    refuse("state_slots", slots, taken & (lengths > 0), "an earlier request commits to that row")
    for request, slot in _requests(call, lengths):
        yield request, slot, paths[request, : lengths[request]].tolist()
