"""What each argument and output means. The references and the kernels get their docs from here."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from kdtr.spec.engine import ENGINE_ARRAYS
from kdtr.spec.op import Field, OpSpec, Role

Function = TypeVar("Function", bound=Callable[..., object])

_UNIT_LENGTH = "the op scales each head to unit length"
# By name, or by "op.name" where the name means something else in that op.
MEANINGS = {
    "logits": "a model's scores of the next token",
    "k": "the tokens to keep of each row",
    "draft_tree.k": "the tokens to keep of each row; by default the least of `budget`, V and 1,024",
    "top_log_probs": "the log-probs of each position's best tokens, best first",
    "top_token_ids": "the token of each column",
    "edge_log_probs": "at most 0, in any order. Entry [b, d, p, c] scores column c of row d after "
    "column p of row d - 1. Row 0 reads only p = 0",
    "root_token": "each request's last token so far",
    "budget": "the most drafted nodes in a tree; N is budget + 1",
    "min_score": "the search ends at the first best candidate that scores no more than this",
    "pad_token": "the token of unused nodes",
    "max_nodes": "each request's own limit, from 1 to N, root included",
    "num_nodes": "each tree's nodes, root included. Later slots are padding",
    "tokens": "each node's token",
    "parents": "a parent comes before its children. The root's entry is not read",
    "depths": "0 for the root",
    "scores": "the log-prob of each node's path",
    "next_token": "each node's first child, or -1",
    "next_sibling": "each node's next sibling, or -1",
    "visibility": "the nodes that each node sees, 32 to a word",
    "target_predict": "the target model's next token after each node",
    "stop_tokens": "the commit ends after the first of these",
    "max_commit": "the most tokens to commit",
    "accepted_path": "the nodes that the walk visits, root first",
    "accept_len": "the length of that path",
    "proposed": "the tokens to commit",
    "commit_len": "how much of the path is committed",
    "temperature": "0 picks the argmax",
    "uniform": "the random numbers to draw by, in [0, 1)",
    "seed": "all 64 bits of an int64 count. Give each request a new one at each step",
    "draft_probs": "node i's children were drawn from row i without replacement, in sibling order. "
    "Sampling and walking does not need it",
    "allowed": "a grammar mask: token t is bit t % 32 of word t // 32",
    "top_k": "keep this many of the best tokens; 0 is off",
    "top_p": "keep the fewest best tokens that hold this share of the rest; 1 is off",
    "min_p": "keep the tokens with this share of the best one's probability; 0 is off",
    "joint_filters": "measure top-p before top-k cuts",
    "q": "the queries",
    "q_rope": "the query's last R channels. `q` then has only the first C - R",
    "kv_cache": "all heads share it",
    "k_cache": "the keys",
    "v_cache": "the values",
    "cache": "changed in place",
    "page_table": "each request's pages, in order",
    "request_rows": "each request's row of a `page_table` that has any number of rows",
    "prefix_len": "node i's KV lies at position prefix_len + i",
    "scale": "multiplies the scores",
    "window": "a node at position p sees only positions above p - window",
    "v_dim": "the values' size, by default C",
    "verify_attn_mla.v_dim": "a cached row is the key, and its first `v_dim` elements the value",
    "softcap": "a scaled score z becomes softcap * tanh(z / softcap)",
    "sinks": "one more logit for each head: unscaled, uncapped and with no value",
    "k_scale": "multiplies the keys. A float8 cache needs this or `v_scale`",
    "v_scale": "multiplies the values",
    "q_scale": "multiplies the queries. A float8 `q` needs this, and a cache of its type",
    "output": "each node's result",
    "lse": "the log of the softmax's denominator",
    "x": "each node's input",
    "weight": "oldest tap first. T is from 2 to 4",
    "bias": "added before the SiLU",
    "conv_state": "the T - 1 inputs before the root, oldest first",
    "state": "the state before the root",
    "state_slots": "each request's row of the state",
    "verify_delta_rule.q": _UNIT_LENGTH,
    "verify_delta_rule.k": _UNIT_LENGTH,
    "commit_delta_rule.k": _UNIT_LENGTH,
    "v": "head h uses key head h // (HV / H)",
    "g": "the log of the decay: finite and at most 0",
    "beta": "the strength of the update",
    "channel_g": "at most 0, added to `g` for each key channel",
    "verify_delta_rule.scale": "multiplies the output",
}


def _entry(spec: OpSpec, field: Field) -> str:
    types = " or ".join(field.type_names)
    if field.typed_by and field.typed_by != field.name:
        types = f"in the type of `{field.typed_by}`"
        types += f", or {field.fp8_becomes} if that is float8" * bool(field.fp8_becomes)
    elif field.role is Role.BYTES:
        types = "of any type"
    types += "".join(f" or {np.dtype(each).name}" for each in field.quantized_types)
    types += ", or a sequence of its layers" * field.layered
    form = f"[{', '.join(field.axes.split())}] {types}; " if field.axes else ""
    meaning = MEANINGS.get(f"{spec.name}.{field.name}") or MEANINGS[field.name]
    if field in spec.outputs and any(each.name == field.name for each in spec.inputs):
        meaning = "the argument itself"
    line = f"{field.name}: {form}{meaning}."
    return textwrap.fill(line, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)


def documented(spec: OpSpec) -> Callable[[Function], Function]:
    """Adds the op's arguments and outputs to a function's docstring."""

    def decorate(function: Function) -> Function:
        fields = {field.name: field for field in (*ENGINE_ARRAYS, *spec.inputs)}
        names = (name for name in inspect.signature(function).parameters if name in fields)
        arguments = "\n".join(_entry(spec, fields[name]) for name in names)
        outputs = "\n".join(_entry(spec, field) for field in spec.outputs)
        function.__doc__ = (
            f"{inspect.getdoc(function)}\n\nArgs:\n{arguments}\n\nReturns:\n{outputs}"
        )
        return function

    return decorate
