"""Arguments that let an engine pass its arrays as it keeps them. They change no result."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kdtr.errors import InputError
from kdtr.spec.cache import PAGE_TABLE
from kdtr.spec.call import Call, HostCall
from kdtr.spec.op import Field, Limit, OpSpec
from kdtr.spec.values import refuse

_Q_ROPE = Field("q_rope", np.float32, "B N H R", optional=True, typed_by="q", strided=True)
_REQUEST_ROWS = Field("request_rows", np.int32, "B", optional=True)
ENGINE_ARRAYS = _Q_ROPE, _REQUEST_ROWS


def _parts_add_up(call: Call) -> None:
    first, last, size = (call.sizes[axis] for axis in ("C-R", "R", "C"))
    if first + last != size:
        raise InputError(f"q has {first} channels and q_rope {last}, but kv_cache has {size}")


@functools.cache
def _variant(spec: OpSpec, has_q_rope: bool, has_request_rows: bool) -> OpSpec:
    fields, rules, limits = {f.name: f for f in spec.inputs}, [*spec.rules], dict(spec.limits)
    if has_q_rope:  # the query's last channels, which RoPE has rotated, in an array of their own
        fields["q_rope"] = fields["q"].alike("q_rope", _Q_ROPE.axes)
        fields["q"] = replace(fields["q"], axes="B N H C-R")
        rules.append(_parts_add_up)
    if has_request_rows:  # each request's row of a table that has one for every running request
        fields["page_table"] = replace(fields["page_table"], axes="table_rows max_pages")
        fields["request_rows"] = _REQUEST_ROWS
        limits["table_rows"] = Limit(1, meaning="the page table's row count")
    return replace(spec, inputs=tuple(fields.values()), rules=rules, limits=limits)


def engine_spec(spec: OpSpec, arguments: Mapping[str, Any]) -> OpSpec:
    """`spec`, with `q_rope` and `request_rows` if the arguments have them."""
    has_q_rope = arguments.get("q_rope") is not None
    has_rows = arguments.get("request_rows") is not None and PAGE_TABLE in spec.inputs
    return _variant(spec, has_q_rope, has_rows) if has_q_rope or has_rows else spec


def plain_arguments(spec: OpSpec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `spec` itself that mean the same, for a reference to take."""
    plain = {field.name: arguments.get(field.name, field.default) for field in spec.inputs}
    if (variant := engine_spec(spec, arguments)) is spec:
        return plain
    given = HostCall(variant, arguments).values
    if "q_rope" in given:
        plain["q"] = np.concatenate([given["q"], given["q_rope"]], axis=-1)
    if "request_rows" in given:
        table, rows = given["page_table"], given["request_rows"]
        is_padding = given["commit_len" if "commit_len" in given else "num_nodes"] == 0
        outside = ((rows < 0) | (rows >= len(table))) & ~is_padding
        refuse("request_rows", rows, outside, f"it must be from 0 to {len(table) - 1}")
        plain["page_table"] = table.take(rows, axis=0, mode="clip")
    return plain
