"""Makes ops out of functions that handle one request, as the DDTree authors' do.

The wrappers only rearrange what a function returns. What it lacks goes unchecked or is skipped,
rather than being computed here and credited to it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kdtr.check.targets.base import Fault, TargetError
from kdtr.errors import InputError
from kdtr.reference.tree.accept import children_from_links
from kdtr.spec.values import to_numpy

Function = Callable[..., Any]
Outputs = dict[str, Any]
ChildMaps = Sequence[Mapping[int, int]]

_AUTHORS = "node_token_ids", "node_depths", "parents", "child_maps", "visibility"
_WITH_ROOT = "scores", "next_token", "next_sibling"
_TREE = "num_nodes", "tokens", "parents"
_OPTIONS = {"k", "min_score"}
_WALK = "accepted_path", "accept_len", "proposed"
_FOR_LOGITS = "for one that takes logits, write draft_tree = wrap_draft(...)"
_FOR_TABLES = "for one that takes tables, write tree_build = wrap_build(...)"


def wrap_draft(build: Function) -> Function:
    """`draft_tree` from `build(logits, budget)`, whose logits are [D, V].

    `build` returns what `wrap_build`'s does.
    """
    builder = _Builder(build)

    def draft_tree(
        logits: Any,
        root_token: Any,
        budget: int,
        pad_token: int = -1,
        k: int | None = None,
        min_score: float | None = None,
    ) -> Outputs:
        trees = [
            builder.tree(root, {"logits": rows, "budget": budget}, k=k, min_score=min_score)[0]
            for rows, root in zip(logits, root_token, strict=True)
        ]
        return _batched(trees, _TREE)

    return builder.advertise(draft_tree)


def wrap_build(build: Function) -> Function:
    """`tree_build` from `build(top_log_probs, top_token_ids, budget)`, whose tables are [D, K].

    `build` returns `(node_token_ids, node_depths, parents, child_maps, visibility)`, or an object
    or mapping with those names.
    """
    builder = _Builder(build)

    def tree_build(
        top_log_probs: Any,
        top_token_ids: Any,
        root_token: Any,
        budget: int,
        pad_token: int = -1,  # of no effect, since nothing is padded
        min_score: float | None = None,
    ) -> Outputs:
        requests = zip(top_log_probs, top_token_ids, root_token, strict=True)
        trees = [builder.from_table(*request, budget, min_score)[0] for request in requests]
        return _batched(trees, _TREE)

    return builder.advertise(tree_build)


def wrap_walk(walk: Function) -> Function:
    """`tree_accept` from `walk(child_maps, posterior)`, whose posterior is [N].

    `walk` returns `(accepted_indices, bonus_token)`, and the indices start with the root's 0.
    """

    def tree_accept(
        tokens: Any, next_token: Any, next_sibling: Any, num_nodes: Any, target_predict: Any
    ) -> Outputs:
        walks = []
        for b, count in enumerate(num_nodes.tolist()):
            if count == 0:
                walks.append({"accepted_path": [], "accept_len": 0, "proposed": []})
                continue
            token, *links = (x[b, :count].tolist() for x in (tokens, next_token, next_sibling))
            children = children_from_links(links[0], links[1], b)
            child_maps = [{token[child]: child for child in sorted(each)} for each in children]
            walks.append(_walked(walk, child_maps, token, target_predict[b]))
        return _batched(walks, _WALK)

    return tree_accept


def wrap_step(build: Function, walk: Function) -> Function:
    """`greedy_step` from the same two functions: `walk` gets the `child_maps` of `build`."""
    builder = _Builder(build)

    def greedy_step(
        top_log_probs: Any,
        top_token_ids: Any,
        root_token: Any,
        budget: int,
        target_predict: Any,
        pad_token: int = -1,
        min_score: float | None = None,
    ) -> Outputs:
        steps = []
        for b, request in enumerate(zip(top_log_probs, top_token_ids, root_token, strict=True)):
            tree, child_maps = builder.from_table(*request, budget, min_score)
            if child_maps is None:
                raise TargetError("the builder returned no child_maps for the walk")
            steps.append(tree | _walked(walk, child_maps, tree["tokens"], target_predict[b]))
        return _batched(steps, (*_TREE, *_WALK))

    return builder.advertise(greedy_step)


class _Builder:
    def __init__(self, build: Function) -> None:
        if not callable(build):
            raise InputError(f"the builder must be a function, not {type(build).__name__}")
        self._build = build
        try:
            self._signature = inspect.signature(build)
        except ValueError:  # compiled functions may have no signature
            self._signature = inspect.Signature()
        parameters = self._signature.parameters.values()
        self._keywords = {each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY}
        kinds = [each.kind for each in parameters]
        if inspect.Parameter.VAR_KEYWORD in kinds:
            self._keywords |= _OPTIONS
        self._by_name_only = kinds == [inspect.Parameter.VAR_KEYWORD]

    def advertise(self, op: Any) -> Function:
        """Have cases with `k` or `min_score` skipped, unless the builder takes it."""
        signature = inspect.signature(op)
        hidden = _OPTIONS - self._keywords
        kept = [each for each in signature.parameters.values() if each.name not in hidden]
        op.__signature__ = signature.replace(parameters=kept)
        return op  # type: ignore[no-any-return]

    def from_table(
        self, log_probs: Any, token_ids: Any, root: Any, budget: int, min_score: float | None
    ) -> tuple[Outputs, ChildMaps | None]:
        arguments = {"top_log_probs": log_probs, "top_token_ids": token_ids, "budget": budget}
        return self.tree(root, arguments, min_score=min_score)

    def tree(
        self, root: Any, arguments: dict[str, Any], **options: Any
    ) -> tuple[Outputs, ChildMaps | None]:
        options = {name: value for name, value in options.items() if value is not None}
        # By name where possible, because ports disagree on the order of the two tables.
        if self._by_name_only or self._keywords.issuperset(arguments):
            result = self._build(**arguments, **options)
        else:
            self._check_arity(arguments, options)
            result = self._build(*arguments.values(), **options)
        parts = _parts(result)
        tree = _rooted(parts, int(root))
        if "child_maps" in parts:
            _check_child_maps(parts["child_maps"], tree["tokens"], tree["parents"])
        return tree, parts.get("child_maps")

    def _check_arity(self, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        """A builder that cannot take the arguments most likely needs the other wrapper."""
        try:
            if self._signature.parameters:
                self._signature.bind(*arguments, **options)
        except TypeError:
            takes = ", ".join(self._signature.parameters)
            other = _FOR_TABLES if "logits" in arguments else _FOR_LOGITS
            raise TargetError(
                f"the builder takes ({takes}), but is given ({', '.join(arguments)}); {other}"
            ) from None


def _parts(result: Any) -> Outputs:
    names = *_AUTHORS, *_WITH_ROOT
    if isinstance(result, Mapping):
        parts = {name: result.get(name) for name in names}
    elif isinstance(result, tuple | list) and not hasattr(result, "parents"):
        parts = dict(zip(_AUTHORS, result, strict=False))  # the authors' ends with timings
    else:
        parts = {name: getattr(result, name, None) for name in names}
    parts = {name: value for name, value in parts.items() if value is not None}
    if not {"node_token_ids", "parents"} <= parts.keys():
        raise TargetError(
            f"the builder returned {type(result).__name__} without node_token_ids or parents, but "
            f"should return ({', '.join(_AUTHORS)}), or an object with those names"
        )
    return parts


def _rooted(parts: Outputs, root: int) -> Outputs:
    """The op's outputs for one request. They are copies, since a builder may reuse its buffers."""
    arrays = {name: to_numpy(name, parts[name]).copy() for name in parts if name != "child_maps"}
    count = arrays["parents"].size
    for name, array in arrays.items():
        rootless = name.startswith("node_")
        shape = [count - rootless] * (2 if name == "visibility" else 1)
        if list(array.shape) != shape:
            raise TargetError(
                f"{name} has shape {list(array.shape)}, but should be {shape}: parents has {count} "
                "entries, and only node_token_ids and node_depths leave the root out"
            )
    tree: Outputs = {"num_nodes": count, "parents": arrays.pop("parents").tolist()}
    tree["tokens"] = [root, *arrays.pop("node_token_ids").tolist()]
    if "node_depths" in arrays:
        tree["depths"] = [0, *arrays.pop("node_depths").tolist()]
    if "visibility" in arrays:
        if not np.isin(arrays["visibility"], (0, 1)).all():
            raise TargetError(
                "visibility should hold booleans; for an additive mask, give mask == 0"
            )
        tree["visibility"] = arrays.pop("visibility") != 0
    return tree | arrays


def _check_child_maps(child_maps: ChildMaps, tokens: list[int], parents: list[int]) -> None:
    """No op has this output, yet the port's walk depends on it."""
    if len(child_maps) != len(parents):
        raise Fault(f"child_maps has {len(child_maps)} entries, but parents has {len(parents)}")
    children: list[set[tuple[int, int]]] = [set() for _ in parents]
    for node, parent in enumerate(parents[1:], start=1):
        if parent not in range(node):
            return  # the judge reports a bad parent more clearly
        children[int(parent)].add((tokens[node], node))
    for node, (given, pairs) in enumerate(zip(child_maps, children, strict=True)):
        found = {int(token): int(child) for token, child in given.items()}
        # Of siblings with one token, a map can hold only one.
        if not pairs.issuperset(found.items()) or found.keys() != dict(pairs).keys():
            raise Fault(
                f"child_maps[{node}] disagrees with parents and node_token_ids: "
                f"it holds {[*sorted(found.items())]}, but should hold {sorted(pairs)}"
            )


def _walked(walk: Function, child_maps: ChildMaps, tokens: list[int], posterior: Any) -> Outputs:
    result = walk(child_maps, posterior)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TargetError("the walk should return (accepted_indices, bonus_token)")
    path = to_numpy("accepted_indices", result[0]).reshape(-1).tolist()
    if not all(node in range(len(tokens)) for node in path):
        raise Fault(f"the walk accepted {path}, but the tree has {len(tokens)} nodes")
    bonus = to_numpy("bonus_token", result[1]).item()
    proposed = [*(tokens[int(node)] for node in path[1:]), bonus]
    return {"accepted_path": path, "accept_len": len(path), "proposed": proposed}


def _batched(requests: list[Outputs], required: Sequence[str]) -> Outputs:
    """`required` is for a batch of no requests, which says nothing of what a function returns."""
    names = dict.fromkeys([*required, *(name for each in requests for name in each)])
    return {name: [each.get(name, []) for each in requests] for name in names}
