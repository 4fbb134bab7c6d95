"""Launcher of `pick_scan.cu` and `pick_select.cu`."""

from typing import Any

from kdtr.arguments import UNIFORM_NEEDED
from kdtr.errors import InputError
from kdtr.gpu.logits.rows import SUMMARY_BYTES, Rows, given_rows
from kdtr.gpu.runtime.kernel import Kernel, Launch
from kdtr.gpu.runtime.plan import Plan, pointer
from kdtr.results import Pick


def kernels(dtype: str) -> tuple[Kernel, Kernel]:
    defines = (("ELEMENT", dtype),)
    return Kernel("logits/pick_scan", defines), Kernel("logits/pick_select", defines)


def add_target_pick(plan: Plan, rows: Rows) -> None:
    num_nodes = plan.optional("num_nodes", "int32", "B")
    temperature = plan.optional("temperature", "float32", "B")
    uniform = plan.optional("uniform", "float32", "B N")
    if temperature is not None and uniform is None:
        raise InputError(UNIFORM_NEEDED)
    picks = plan.output("target_predict", "int32", "B N")
    summaries = plan.workspace(rows.spans * SUMMARY_BYTES)
    scan, select = kernels(rows.dtype)
    arguments = (rows.packed, *map(pointer, (num_nodes, temperature, uniform, summaries, picks)))
    plan.launches += [
        rows.scan(scan, *map(pointer, (num_nodes, temperature, summaries))),
        Launch(select, (rows.count,), 32, arguments),
    ]


def target_pick(
    logits: Any,
    *,
    num_nodes: Any = None,
    temperature: Any = None,
    uniform: Any = None,
    out: object = None,
    stream: object = None,
    workspace: Any = None,
) -> Pick[Any]:
    """`kdtr.reference.target_pick`, reading the logits once.

    A row that the reference refuses still gets an id in range.
    """
    arrays = {
        "logits": logits,
        "num_nodes": num_nodes,
        "temperature": temperature,
        "uniform": uniform,
        "workspace": workspace,
    }
    plan = Plan(arrays, out, stream)
    add_target_pick(plan, given_rows(plan, "B N V"))
    return plan.run(Pick)
