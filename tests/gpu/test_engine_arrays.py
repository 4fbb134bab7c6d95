"""int64 arguments, strided page tables and `request_rows`, as engines keep them."""

import numpy as np
import pytest
from device import assert_exact, fetch, golden, run

from kdtr import InputError, gpu
from kdtr.bench.workload import upload
from kdtr.fixtures.registry import OPS
from kdtr.reference.step import ReferenceStep

pytestmark = pytest.mark.gpu

PAGED = [
    "verify_attn_mla/ragged",
    "verify_attn_gqa/ragged",
    "verify_attn_gqa/default",
    "kv_compact/default",
]


def widened(inputs):
    return {
        name: value.astype(np.int64) if value.dtype == np.int32 and value.ndim else value
        for name, value in inputs.items()
    }


def engine_table(table):
    """A table with more rows and columns, the rest of which is out of range, and the rows used."""
    batch, width = table.shape
    rows = np.arange(batch)[::-1] * 2 + 1
    whole = np.full((2 * batch + 1, width + 3), -1, np.int64)
    whole[rows, :width] = table
    return whole, rows


@pytest.mark.parametrize("op", OPS)
def test_every_integer_argument_may_be_int64(op):
    expected = golden(f"{op}/default")
    assert_exact(expected, fetch(getattr(gpu, op)(**upload(widened(expected.inputs)))))


@pytest.mark.parametrize("op", OPS)
def test_an_int64_outside_int32_is_taken_as_the_nearest_inside(op):
    inputs = golden(f"{op}/default").inputs
    if any(field.name == "max_commit" for field in OPS[op].inputs):
        inputs["max_commit"] = np.ones(len(inputs.get("num_nodes", inputs.get("root_token"))), "i4")
    for name in [n for n, a in inputs.items() if a.dtype == np.int32 and a.ndim and n != "seed"]:
        for high in (1, -1, 2**31 - 1):
            far = inputs[name].astype(np.int64)
            far[0] = far[0] & 0xFFFFFFFF | high << 32
            near = far.clip(-(2**31), 2**31 - 1).astype(np.int32)
            found, wanted = run(op, widened(inputs) | {name: far}), run(op, inputs | {name: near})
            assert all(found[n].tobytes() == wanted[n].tobytes() for n in wanted), (name, high)


@pytest.mark.parametrize("case", PAGED)
def test_request_rows_choose_from_a_strided_table(cupy, case, attention_path):
    expected = golden(case)
    whole, rows = engine_table(expected.inputs["page_table"])
    arguments = upload(expected.inputs) | {
        "page_table": cupy.asarray(whole)[:, :-3],
        "request_rows": cupy.asarray(rows),
    }
    assert_exact(expected, fetch(getattr(gpu, expected.op.name)(**arguments)))


def test_a_row_outside_the_table_is_clamped(cupy):
    expected = golden("kv_compact/default")
    batch = len(expected.inputs["prefix_len"])
    found, wanted = (
        gpu.kv_compact(**upload(expected.inputs), request_rows=cupy.asarray(np.full(batch, row)))
        for row in (10**6, batch - 1)
    )
    assert found.cache.get().tobytes() == wanted.cache.get().tobytes()


def test_request_rows_need_one_for_each_request(cupy):
    arguments = upload(golden("kv_compact/default").inputs)
    with pytest.raises(InputError, match=r"request_rows has shape \[99\], but should be \[B="):
        gpu.kv_compact(**arguments, request_rows=cupy.zeros(99, "int32"))


def test_a_step_updates_int64_arrays_in_place(cupy):
    rng = np.random.default_rng(0)
    whole, rows = engine_table(rng.permutation(12).reshape(2, 6))
    host = {
        "cache": rng.standard_normal((2, 12, 4, 3), np.float32),
        "page_table": whole,
        "prefix_len": np.array([5, 2]),
        "root_token": np.array([-1, 3]),
        "request_rows": rows,
    }
    ours, sizes = upload(host), {"depth": 3, "budget": 8, "vocabulary": 3}
    steps = ReferenceStep(**host, **sizes), gpu.DecodeStep(**ours, **sizes)
    for _ in range(2):
        draft, target = (rng.standard_normal((2, n, 3), np.float32) for n in (3, 9))
        for step, place in zip(steps, (np.asarray, cupy.asarray), strict=True):
            step.draft(place(draft))
            step.commit(place(target))
    assert host["prefix_len"].sum() > 5 + 2 + 4, "no draft was accepted"
    for name, array in host.items():
        np.testing.assert_array_equal(ours[name].get(), array, name)
