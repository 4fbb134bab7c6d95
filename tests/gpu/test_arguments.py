"""`out=`, and the errors that come before any launch."""

import numpy as np
import pytest
from device import assert_exact, fetch, golden

from kdtr import InputError, gpu
from kdtr.bench.workload import upload

pytestmark = pytest.mark.gpu


@pytest.fixture
def step():
    return golden("greedy_step/batch16")


def test_a_mapping_may_give_some_buffers_and_an_int32_mask(cupy, step):
    mask = cupy.empty(step.outputs["visibility"].shape, "int32")
    result = gpu.greedy_step(**upload(step.inputs), out={"visibility": mask})
    assert result.visibility is mask
    assert_exact(step, fetch(result) | {"visibility": mask.get().view(np.uint32)})


def test_an_empty_batch_gives_empty_outputs(step):
    inputs = {name: value[:0] if value.ndim else value for name, value in step.inputs.items()}
    assert gpu.greedy_step(**upload(inputs)).tokens.shape == (0, inputs["budget"] + 1)


def table(cupy, depth, width):
    shape = (16, depth, width)
    return {"top_log_probs": cupy.empty(shape, "f4"), "top_token_ids": cupy.empty(shape, "i4")}


def misaligned(cupy):
    if hasattr(cupy.cuda, "MemoryPointer"):
        return cupy.ndarray((16,), "int32", cupy.empty(17, "int32").data + 2)
    return cupy.empty(66, "uint8")[2:].view("int32")


REFUSALS = {
    "has type int16, but should be int32": lambda c, a: {"root_token": c.empty(16, "int16")},
    r"root_token has shape \[3\], but should be \[B=16\]": lambda c, a: {
        "root_token": a["root_token"][:3]
    },
    "target_predict has shape": lambda c, a: {"target_predict": c.empty((16, 2), "int32")},
    "root_token must be contiguous": lambda c, a: {"root_token": c.empty(32, "int32")[::2]},
    "root_token must be aligned to 4": lambda c, a: {"root_token": misaligned(c)},
    "root_token is in host memory": lambda c, a: {"root_token": np.zeros(16, np.int32)},
    "must be a CuPy array.*not list": lambda c, a: {"root_token": [0] * 16},
    "root_token must not be None": lambda c, a: {"root_token": None},
    "swapped": lambda c, a: {
        "top_log_probs": a["top_token_ids"],
        "top_token_ids": a["top_log_probs"],
    },
    "from 0 to 1024, not 1025": lambda c, a: {"budget": 1025},
    "budget.*must be an integer": lambda c, a: {"budget": 4.0},
    "depth D must be from 0 to 64": lambda c, a: table(c, 65, 1),
    "width K must be from 0 to 1024": lambda c, a: table(c, 1, 1025),
    "min_score must not be NaN": lambda c, a: {"min_score": float("nan")},
    "pad_token must be from": lambda c, a: {"pad_token": 2**31},
    "stream must be": lambda c, a: {"stream": "default"},
    "out must be": lambda c, a: {"out": [a["root_token"]]},
    "out names token, but": lambda c, a: {"out": {"token": c.empty(16, "int32")}},
    r"out\['commit_len'\] has type": lambda c, a: {"out": {"commit_len": c.empty(16, "f4")}},
    r"out\['proposed'\] overlaps target_predict": lambda c, a: {
        "out": {"proposed": a["target_predict"]}
    },
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_call_launches_nothing(cupy, step, message):
    arguments = upload(step.inputs)
    witness = cupy.asarray(np.full(16, -9, np.int32))
    arguments |= {"out": {}} | REFUSALS[message](cupy, arguments)
    if isinstance(arguments["out"], dict):
        arguments["out"]["num_nodes"] = witness
    with pytest.raises(InputError, match=message):
        gpu.greedy_step(**arguments)
    assert (witness.get() == -9).all()


def test_accept_refuses_too_many_nodes(cupy):
    nodes, count = cupy.empty((1, 1026), "int32"), cupy.empty(1, "int32")
    with pytest.raises(InputError, match="from 1 to 1025, not 1026"):
        gpu.tree_accept(nodes, nodes, nodes, count, nodes)
