"""The recurrent references, against the closed form.

`tests/decode/test_recurrent_models.py` compares them with transformers' own layers.
"""

import numpy as np
import pytest

from kdtr import InputError, reference
from kdtr.reference.step import ReferenceStep

PARENTS = [[-1, 0, 0, 1, 2, 4, 1], [-1, 0, 1, 99, 99, 99, 99], [7] * 7]
TREES = {"state_slots": [3, 0, -5], "parents": PARENTS, "num_nodes": [7, 3, 0]}
PATHS = {
    "state_slots": [3, 0, 3],
    "accepted_path": [[0, 2, 4, 5, -1, -1, -1], [0, 1, 2, -1, -1, -1, -1], [99] * 7],
    "commit_len": [4, 2, 0],
}


def delta_inputs(*layers):
    rng = np.random.default_rng(0)
    return {
        "k": rng.normal(size=(*layers, 3, 7, 2, 5)),
        "v": rng.normal(size=(*layers, 3, 7, 4, 3)),
        "g": -rng.random((*layers, 3, 7, 4)),
        "beta": rng.random((*layers, 3, 7, 4)),
        "state": rng.normal(size=(*layers, 4, 4, 3, 5)),
        "channel_g": -rng.random((*layers, 3, 7, 4, 5)),
    }


def conv_inputs(*layers):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(*layers, 3, 7, 2)), "conv_state": rng.random((*layers, 4, 2, 3))}


def closed_form(inputs, request, slot, path, head):
    """The state after `path`, from one triangular solve."""
    k = inputs["k"][request, path, head // 2]
    k = k / np.sqrt((k * k).sum(axis=1, keepdims=True) + 1e-6)
    v, g, beta, channel_g = (
        inputs[n][request, path, head] for n in ("v", "g", "beta", "channel_g")
    )
    decay, stored = np.exp(np.cumsum(g[:, None] + channel_g, axis=0)), inputs["state"][slot, head]
    system = np.eye(len(path)) + beta[:, None] * np.tril((k * decay) @ (k / decay).T, -1)
    updates = np.linalg.solve(system, beta[:, None] * (v - (k * decay) @ stored.T))
    return (stored + updates.T @ (k / decay)) * decay[-1]


def test_verify_delta_rule_is_the_closed_form():
    inputs, q = delta_inputs(), np.random.default_rng(1).normal(size=(3, 7, 2, 5))
    output = reference.verify_delta_rule(q, **inputs, **TREES, scale=0.3).output
    q /= np.sqrt((q * q).sum(axis=-1, keepdims=True) + 1e-6)
    wanted = np.zeros_like(output)
    for b, slot in enumerate((3, 0)):
        paths = {-1: []}
        for node, parent in enumerate(PARENTS[b][: TREES["num_nodes"][b]]):
            paths[node] = [*paths[parent], node]
            for head in range(4):
                state = closed_form(inputs, b, slot, paths[node], head)
                wanted[b, node, head] = 0.3 * state @ q[b, node, head // 2]
    np.testing.assert_allclose(output, wanted, atol=1e-12)
    np.testing.assert_array_equal(inputs["state"], delta_inputs()["state"])


def test_commit_delta_rule_is_the_closed_form():
    inputs = delta_inputs(2)
    wanted = inputs["state"].copy()
    for layer, head in np.ndindex(2, 4):
        own = {name: each[layer] for name, each in inputs.items()}
        for b, (slot, path) in enumerate([(3, [0, 2, 4, 5]), (0, [0, 1])]):
            wanted[layer, slot, head] = closed_form(own, b, slot, path, head)
    reference.commit_delta_rule(**inputs, **PATHS)
    np.testing.assert_allclose(inputs["state"], wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("op", "make"), [("commit_conv", conv_inputs), ("commit_delta_rule", delta_inputs)]
)
def test_layers_may_be_sequences_of_strided_views(op, make):
    (wanted,) = vars(getattr(reference, op)(**make(2), **PATHS)).values()
    wide = {name: each.repeat(2, axis=2) for name, each in make(2).items()}
    views = {name: list(each[:, :, ::2]) for name, each in wide.items()}
    ((pool, _),) = vars(getattr(reference, op)(**views, **PATHS)).items()
    np.testing.assert_array_equal(wide[pool][:, :, ::2], wanted)
    np.testing.assert_array_equal(wide[pool][:, :, 1::2], make(2)[pool])


def put(name, index, value):
    def change(inputs):
        inputs[name] = np.array(inputs[name])
        inputs[name][index] = value

    return change


def alter(name, how):
    return lambda inputs: inputs.update({name: how(inputs[name])})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("parents", (0, 3), 3), r"parents\[0, 3\] is 3: a parent must be an earlier node"),
        (put("parents", (1, 2), -1), r"parents\[1, 2\] is -1"),
        (put("state_slots", 1, 4), r"state_slots\[1\] is 4: it must name one of the pool's 4"),
        (put("g", (1, 2, 0), 0.5), r"g\[1, 2, 0\] is 0.5: the log of a decay"),
        (put("channel_g", (0, 0, 0, 0), -np.inf), "is -inf: the log of a decay must be finite"),
        (alter("scale", lambda _: np.inf), "scale must be finite"),
        (alter("state", lambda s: s.swapaxes(2, 3)), r"should be \[slots=4, HV=4, CV=3, CK=5\]"),
        (alter("k", lambda k: k.astype("f2")), "k has type float16, but should be float64, as v"),
        (lambda i: i.update(q=np.ones((3, 7, 3, 5)), k=np.ones((3, 7, 3, 5))), "multiple of k's 3"),
    ],
)
def test_verify_delta_rule_refuses(change, message):
    inputs = delta_inputs() | TREES | {"q": np.ones((3, 7, 2, 5)), "scale": 1.0}
    change(inputs)
    with pytest.raises(InputError, match=message):
        reference.verify_delta_rule(**inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("state_slots", 1, 3), r"state_slots\[1\] is 3: an earlier request commits to that"),
        (put("accepted_path", (1, 1), -1), r"accepted_path\[1, 1\] is -1: it must name a node"),
        (put("g", (1, 1, 1, 0), np.nan), r"g\[1\]\[1, 1, 0\] is nan"),
        (alter("v", lambda v: [v[0]]), "v has 1 layers, not 2"),
        (alter("state", lambda s: []), "the number of layers must be from 1"),
        (alter("k", lambda k: [k[0], k[1].astype("f4")]), r"k\[1\] has type float32"),
        (alter("v", lambda v: [v[0], v[1].astype("f4")]), r"v\[1\] has type float32"),
        (alter("state", lambda s: s.tolist()), r"state\[0\] must be a writable numpy array"),
    ],
)
def test_commit_delta_rule_refuses_and_changes_nothing(change, message):
    inputs = delta_inputs(2) | PATHS
    state = inputs["state"]
    change(inputs)
    with pytest.raises(InputError, match=message):
        reference.commit_delta_rule(**inputs)
    np.testing.assert_array_equal(state, delta_inputs(2)["state"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["conv_state", "state_slots"], "a step with conv_state also needs conv_x"),
        (["conv_state", "conv_x"], "a step with conv_state also needs state_slots"),
        (["state_slots"], "a step with state_slots also needs conv_state or delta_state"),
        (["conv_state", "conv_x", "state_slots"], r"accepted_path .* should be \[B=3, N=7\]"),
    ],
)
def test_a_step_refuses_states_that_it_could_not_commit(given, message):
    conv, zeros = conv_inputs(1), np.zeros(3, np.int32)
    arrays = {"conv_state": conv["conv_state"], "conv_x": conv["x"], "state_slots": zeros}
    arguments = {"depth": 2, "budget": 4, "vocabulary": 9} | {name: arrays[name] for name in given}
    with pytest.raises(InputError, match=message):
        ReferenceStep(np.zeros((1, 3, 8)), zeros[:, None], zeros, zeros, **arguments)
