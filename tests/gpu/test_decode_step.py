"""`DecodeStep` against the chain of references, over several steps."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from kdtr import InputError, gpu, reference
from kdtr.bench.workload import upload
from kdtr.reference.step import ReferenceStep
from kdtr.spec.values import to_numpy

pytestmark = pytest.mark.gpu

BATCH, DEPTH, BUDGET, VOCABULARY, STEPS = 3, 4, 12, 50, 4
SIZES = {"depth": DEPTH, "budget": BUDGET, "vocabulary": VOCABULARY}


def fresh_state():
    rng = np.random.default_rng(0)
    return {
        "cache": rng.integers(0, 2**15, (2, 30, 4, 8)).astype(np.int16),
        "page_table": rng.permutation(30).astype(np.int32).reshape(BATCH, -1),
        "prefix_len": np.int32([0, 5, 2]),
        "root_token": np.int32([7, 8, 9]),
        "max_commit": np.int32([99, 2, 0]),
        "stop_tokens": np.int32([3]),
        "temperature": np.float32([0, 0.5, 0]),
        "uniform": np.full((BATCH, BUDGET + 1), 0.5, np.float32),
    }


def host(array):
    return to_numpy("array", array)


def check_steps(state, draft_half, commit_half):
    """Each half takes host logits. The target favours each node's last child."""
    rng, want = np.random.default_rng(1), SimpleNamespace(**fresh_state())
    for _ in range(STEPS):
        logits = 3 * rng.standard_normal((BATCH, DEPTH, VOCABULARY), np.float32)
        draft = {name: host(value) for name, value in vars(draft_half(logits)).items()}
        assert (draft["top_token_ids"] == reference.draft_topk(logits, BUDGET).top_token_ids).all()
        table = draft["top_log_probs"], draft["top_token_ids"]
        tree = reference.tree_build(*table, want.root_token, BUDGET, pad_token=0)
        tree.num_nodes[2] = 0
        for name, value in vars(tree).items():
            np.testing.assert_array_equal(draft[name], value, name)
        assert (draft["positions"][:2] == (want.prefix_len[:, None] + tree.depths)[:2]).all()

        logits = np.zeros((BATCH, BUDGET + 1, VOCABULARY), np.float32)
        logits[..., 11] = 20
        for node in range(1, BUDGET + 1):
            logits[range(BATCH), tree.parents[:, node], tree.tokens[:, node]] = 40 + 20 * node
        picks = reference.target_pick(logits, num_nodes=tree.num_nodes).target_predict
        links = tree.tokens, tree.next_token, tree.next_sibling, tree.num_nodes
        limits = {"stop_tokens": want.stop_tokens, "max_commit": want.max_commit}
        walk = reference.tree_accept(*links, picks, **limits)
        reference.kv_compact(
            want.cache, want.page_table, want.prefix_len, walk.accepted_path, walk.commit_len
        )
        want.prefix_len += walk.commit_len
        want.root_token[:2] = walk.proposed[[0, 1], walk.commit_len[:2] - 1]

        commit = commit_half(logits)
        for name, value in vars(walk).items():
            np.testing.assert_array_equal(host(getattr(commit, name)), value, name)
        assert (commit.prefix_len is state["prefix_len"], want.prefix_len[2]) == (True, 2)
        for name, value in vars(want).items():
            np.testing.assert_array_equal(host(state[name]), value, name)
    assert (want.cache != fresh_state()["cache"]).any()


def test_logits_that_move_and_change_type(cupy):
    state = upload(fresh_state())
    step = gpu.DecodeStep(**state, **SIZES)
    types = iter([np.float32, np.float16] * STEPS)

    def commit(logits):
        padded = np.pad(logits, ((0, 0), (1, 0), (0, 3))).astype(next(types))
        return step.commit(cupy.asarray(padded)[:, 1:, :-3])

    check_steps(state, lambda logits: step.draft(cupy.asarray(logits)), commit)


@pytest.mark.parametrize("mode", ["host", "gpu", pytest.param("graph", marks=pytest.mark.hardware)])
def test_each_step_reads_max_nodes_anew(cupy, mode):
    place, array = (dict, np.asarray) if mode == "host" else (upload, cupy.asarray)
    state = place(fresh_state() | {"max_commit": np.int32([9] * 3), "max_nodes": np.int32([1] * 3)})
    step = (ReferenceStep if mode == "host" else gpu.DecodeStep)(**state, **SIZES)
    logits = array(3 * np.random.default_rng(0).standard_normal((BATCH, DEPTH, VOCABULARY), "f4"))
    draft = step.draft(logits)
    if mode == "graph":
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            step.draft()
            graph = stream.end_capture()
    for limits in [13, 1, 5], [2, 13, 12]:
        state["max_nodes"][...] = array(np.int32(limits))
        if mode == "graph":
            graph.launch()
        else:
            draft = step.draft(logits)
        table = host(draft.top_log_probs), host(draft.top_token_ids), host(state["root_token"])
        for b, limit in enumerate(limits):
            tree = reference.tree_build(*table, limit - 1)
            assert host(draft.num_nodes)[b] == limit
            assert host(draft.tokens)[b].tolist() == [*tree.tokens[b], *[0] * (BUDGET + 1 - limit)]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_filters_and_a_mask_that_is_filled_after_the_draft_reach_the_pick(cupy, on_gpu):
    place, array = (upload, cupy.asarray) if on_gpu else (dict, np.asarray)
    filters = {
        "temperature": np.float32([0, 1, 0]),
        "allowed": np.zeros((BATCH, BUDGET + 1, 2), np.uint32),
        "top_k": np.int32([0, 3, 0]),
        "top_p": np.float32([1, 0.75, 1]),
        "min_p": np.float32([0, 0.1, 0]),
        "uniform": np.full((BATCH, BUDGET + 1), 0.95, np.float32),
    }
    logits = np.full((BATCH, BUDGET + 1, VOCABULARY), 9, np.float32)
    logits[..., 40:44] = np.log([0.4, 0.3, 0.2, 0.1])
    for joint, token in (False, 41), (True, 42):
        state = place(fresh_state() | filters)
        step = (gpu.DecodeStep if on_gpu else ReferenceStep)(**state, **SIZES, joint_filters=joint)
        step.draft(array(logits[:, :DEPTH]))
        state["allowed"][..., 1] = 0b1111 << 8
        assert host(step.commit(array(logits)).target_predict)[:2, 0].tolist() == [40, token]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_cache_group_is_compacted_through_its_own_table(cupy, on_gpu):
    def group(page_size):
        rng, pages = np.random.default_rng(page_size), 42 // page_size * BATCH
        table = rng.permutation(pages).astype(np.int32).reshape(BATCH, -1)
        table[1, : 5 // page_size] = -1  # freed, as they have left the window
        return {"cache": rng.random((1, pages, page_size, 3), np.float32), "page_table": table}

    place, array = (upload, cupy.asarray) if on_gpu else (dict, np.asarray)
    state, wanted = place(fresh_state()), [group(1), group(3)]
    groups = [tuple(place(group(size)).values()) for size in (1, 3)]
    step = (gpu.DecodeStep if on_gpu else ReferenceStep)(**state, **SIZES, cache_groups=groups)

    def commit(logits):
        prefix_len = host(state["prefix_len"]).copy()
        done = step.commit(array(logits))
        for want, (cache, _) in zip(wanted, groups, strict=True):
            paths = host(done.accepted_path), host(done.commit_len)
            reference.kv_compact(*want.values(), prefix_len, *paths)
            np.testing.assert_array_equal(host(cache), want["cache"])
        return done

    check_steps(state, lambda logits: step.draft(array(logits)), commit)
    assert (wanted[1]["cache"] != group(3)["cache"]).any()


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_step_drafts_from_what_its_lattice_holds_now(cupy, on_gpu):
    rng, start = np.random.default_rng(0), fresh_state()
    ids = rng.permutation(BATCH * DEPTH * 3).astype(np.int32).reshape(BATCH, DEPTH, 3)
    lattice = {"edge_log_probs": np.zeros((*ids.shape, 3), np.float32), "top_token_ids": ids}
    place, make = (upload, gpu.DecodeStep) if on_gpu else (dict, ReferenceStep)
    state = place(start | lattice)
    step = make(**state, **SIZES)
    for _ in range(2):
        edges = -rng.standard_exponential((*ids.shape, 3), np.float32)
        state["edge_log_probs"][...] = place({"edges": edges})["edges"]
        draft = step.draft()
        tree = reference.tree_build_lattice(edges, ids, start["root_token"], BUDGET, pad_token=0)
        tree.num_nodes[2] = 0
        for name, value in vars(tree).items():
            np.testing.assert_array_equal(host(getattr(draft, name)), value, name)
        assert (host(draft.positions)[1] == 5 + tree.depths[1]).all()
    with pytest.raises(InputError, match="takes no draft_logits"):
        step.draft(state["edge_log_probs"][:, :, 0])
    with pytest.raises(InputError, match="top_token_ids must not be None"):
        make(**state | {"top_token_ids": None}, **SIZES)
    with pytest.raises(InputError, match=r"edge_log_probs has shape .* D=5"):
        make(**state, **SIZES | {"depth": 5})


def test_refusals(cupy):
    state = upload(fresh_state())
    step = gpu.DecodeStep(**state, **SIZES)
    for message, call in {
        "no draft_logits yet": step.draft,
        r"target_logits has shape \[3, 4, 50\], but should be \[B=3, N=13, V=50\]": lambda: (
            step.commit(cupy.empty((BATCH, DEPTH, VOCABULARY), "f4"))
        ),
        "draft_logits is in host memory": lambda: step.bind(draft_logits=np.zeros(3)),
        "needs uniform": lambda: gpu.DecodeStep(**state | {"uniform": None}, **SIZES),
        "cache_groups must be a sequence of": lambda: gpu.DecodeStep(
            **state, **SIZES, cache_groups=(state["cache"], state["page_table"])
        ),
        "from 0 to 1024": lambda: gpu.DecodeStep(**state, **SIZES | {"budget": 1025}),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def bound(step, empty, fill, repeatable):
    """Halves that fill bound logits, and then call what `repeatable` made of the half."""
    logits = [empty((BATCH, rows, VOCABULARY)) for rows in (DEPTH, BUDGET + 1)]
    step.bind(draft_logits=logits[0], target_logits=logits[1])

    def half(array, call):
        return lambda values: (fill(array, values), call())[1]

    return map(half, logits, map(repeatable, (step.draft, step.commit)))


@pytest.mark.hardware
def test_cupy_graphs_and_no_allocation(cupy):
    state = upload(fresh_state())
    step = gpu.DecodeStep(**state, **SIZES)

    def captured(half):
        def refuse(size):
            pytest.fail(f"allocated {size} bytes")

        stream.begin_capture()
        with cupy.cuda.using_allocator(refuse):
            result = half()
        graph = stream.end_capture()
        return lambda: (graph.launch(stream), result)[1]

    with cupy.cuda.Stream() as stream:
        check_steps(state, *bound(step, lambda s: cupy.empty(s, "f4"), cupy.ndarray.set, captured))


@pytest.mark.hardware
@pytest.mark.parametrize("how", ["directly", "in a graph", "on a new thread"])
def test_torch_tensors(torch, how):
    state = {name: torch.from_numpy(value).cuda() for name, value in fresh_state().items()}
    step = gpu.DecodeStep(**state, **SIZES)

    def repeatable(half):
        if how == "on a new thread":
            return lambda: ThreadPoolExecutor(1).submit(half).result()
        if how == "directly":
            return half
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = half()
        assert all(isinstance(value, torch.Tensor) for value in vars(result).values())
        return lambda: (graph.replay(), result)[1]

    def fill(tensor, values):
        tensor.copy_(torch.from_numpy(values))

    check_steps(state, *bound(step, lambda s: torch.empty(s, device="cuda"), fill, repeatable))


def test_commit_also_commits_recurrent_states(cupy):
    rng, nodes = np.random.default_rng(2), (2, BATCH, BUDGET + 1)
    shapes = {
        "conv_state": (2, 4, 24, 3),
        "conv_x": (*nodes, 24),
        "delta_state": (2, 4, 2, 5, 12),
        "delta_k": (*nodes, 1, 12),
        "delta_v": (*nodes, 2, 5),
        "delta_g": (*nodes, 2),
        "delta_beta": (*nodes, 2),
    }
    want = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    want |= {"delta_g": -want["delta_g"], "state_slots": np.int32([3, 0, -1])}
    before, got, state = want["delta_state"].copy(), upload(want), upload(fresh_state())
    step, twin = (
        gpu.DecodeStep(**state, **got, **SIZES),
        ReferenceStep(**fresh_state(), **want, **SIZES),
    )

    def both(name):
        def half(logits):
            getattr(twin, name)(logits)
            return getattr(step, name)(cupy.asarray(logits))

        return half

    check_steps(state, both("draft"), both("commit"))
    np.testing.assert_array_equal(host(got["conv_state"]), want["conv_state"])
    np.testing.assert_allclose(host(got["delta_state"]), want["delta_state"], atol=1e-6)
    assert (want["delta_state"] != before).any(axis=(0, 2, 3, 4)).tolist() == [1, 0, 0, 1]
