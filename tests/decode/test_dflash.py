"""`DFlashDrafter` against the `dflash` package's own loop, on seeded weights."""

import runpy
from unittest.mock import patch

import pytest
from click.testing import CliRunner
from decoding import (
    DEVICES,
    assert_trees_mattered,
    decode,
    own_generate,
    recorded,
    torch,
    transformers,
)
from drafting import random_drafter, small_target
from shipped import ship

from kdtr import InputError, reference
from kdtr.decode.dflash import BlockDrafter

PROMPTS, LIMITS = [[3, 1, 4, 1, 5, 2, 6], [7]], [24, 11]
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}


def ours(target, draft, **options):
    """The result, and by request and prefix length what the drafter proposed."""
    proposals, propose = [{} for _ in PROMPTS], BlockDrafter.propose

    def spy(self, state):
        proposal = propose(self, state)
        for b in state.max_commit.nonzero()[:, 0].tolist():
            row = {name: each[b].clone() for name, each in proposal.items()}
            proposals[b][state.prefix_len[b].item()] = row
        return proposal

    options = {"max_new_tokens": LIMITS, "budget": 30, "page_size": 4, "graph": False} | options
    with patch.object(BlockDrafter, "propose", spy):
        return decode.generate(target, PROMPTS, decode.DFlashDrafter(draft), **options), proposals


def theirs(target, draft, prompt, limit):
    """The tokens of the package's loop, and by prefix length its draft's hidden states."""
    hidden = {}

    def spy(module, arguments, keywords, output):
        hidden[keywords["position_ids"][0, -output.shape[1]].item()] = output[:, 1:]

    with draft.register_forward_hook(spy, with_kwargs=True):
        # It shortens its last blocks, so it is sent further.
        tokens = torch.tensor([prompt], device=target.device)
        tokens = draft.spec_generate(target, tokens, limit + draft.block_size, None)
    return tokens[0].tolist(), hidden


def compared(target, draft):
    """Our proposal, their hidden states and the root, wherever both loops drafted."""
    result, proposals = ours(target, draft)
    assert result.tokens == own_generate(target, PROMPTS, LIMITS)
    assert_trees_mattered(result, 2)
    after_a_later_sibling = 0
    for b, prompt in enumerate(PROMPTS):
        tokens, hidden = theirs(target, draft, prompt, LIMITS[b])
        for (prefix, proposal), ranks in zip(
            proposals[b].items(), [(), *result.ranks[b]], strict=False
        ):
            if prefix in hidden:
                after_a_later_sibling += any(ranks)
                yield proposal, hidden[prefix], torch.tensor([tokens[prefix]], device=draft.device)
    assert after_a_later_sibling >= 4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {}),
        ("qwen3", MIXED | SCALED),
        ("qwen3", MIXED | {"is_causal": False}),
        ("gemma3_text", {"is_causal": True}),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_the_logits_are_those_of_the_packages_loop(device, family, settings):
    target = small_target(family, device)
    draft = random_drafter(target, **settings)
    for proposal, hidden, _ in compared(target, draft):
        wanted = draft.compute_logits(hidden, target.lm_head)[0]
        torch.testing.assert_close(proposal["draft_logits"], wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_a_lattice_holds_the_distributions_that_dflash_2_draws_from(device):
    target = small_target("qwen3", device)
    draft = random_drafter(target, lattice=True, is_causal=False, **MIXED)
    torch.manual_seed(0)
    for proposal, hidden, root in compared(target, draft):
        path, candidates, chances = (
            each[0] for each in draft.propose(hidden, root, target.lm_head, 1)
        )
        column = 0
        for depth, ids in enumerate(proposal["top_token_ids"].tolist()):
            order = [ids.index(token) for token in candidates[depth].tolist()]
            found = proposal["edge_log_probs"][depth, column, order].exp()
            torch.testing.assert_close(found, chances[depth], atol=2e-4, rtol=0)
            column = ids.index(path[depth])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_prefill_in_several_chunks_leaves_the_same_caches(family, monkeypatch):
    target = small_target(family)
    draft = random_drafter(target)
    whole, proposals = ours(target, draft, max_new_tokens=4)
    assert whole.tokens == own_generate(target, PROMPTS, [4, 4])
    monkeypatch.setattr("kdtr.decode.target.PREFILL_CHUNK", (3, 3))  # a root is alone in the last
    chunked, chunked_proposals = ours(target, draft, max_new_tokens=4)
    assert chunked == whole
    torch.testing.assert_close(chunked_proposals, proposals, atol=2e-4, rtol=0)


def test_a_lattices_step_is_recorded(tmp_path):
    target = small_target()
    recording = decode.Recording(tmp_path, steps=[1])
    ours(target, random_drafter(target, lattice=True), record=recording, max_new_tokens=8)
    tree = reference.tree_build_lattice(**recorded(tmp_path, "tree_build_lattice", "step-1"))
    assert tree.tokens.tolist() == recorded(tmp_path, "tree_accept", "step-1")["tokens"].tolist()


@pytest.mark.parametrize(("block_size", "budget"), [(1, 4), (9, 0), (9, 2)])
@pytest.mark.parametrize("lattice", [False, True])
def test_any_block_and_budget_give_the_same_tokens(lattice, block_size, budget):
    target = small_target()
    draft = random_drafter(target, lattice=lattice, block_size=block_size)
    before = [set(vars(module)) for module in draft.modules()]
    result, _ = ours(target, draft, budget=budget, max_new_tokens=3, page_size=1)
    assert result.tokens == own_generate(target, PROMPTS, [3, 3])
    assert [set(vars(module)) for module in draft.modules()] == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda target: target, "DFlash2DraftModel of the dflash package, not Qwen3ForCausalLM"),
        (lambda target: random_drafter(target, block_size=66), "block_size must be from 1 to 65"),
        (lambda target: random_drafter(target, hidden_size=64), "hidden size 64, not 128"),
        (lambda target: random_drafter(target, num_target_layers=9), "layer count 9, not 2"),
        (lambda target: random_drafter(target).half(), "type torch.float16, not torch.float32"),
        (lambda target: random_drafter(target, mask_token_id=None), "mask_token_id must be an"),
        (lambda target: random_drafter(target, target_layer_ids=[2]), "must be from 0 to 1"),
    ],
)
def test_an_unfit_draft_model_is_refused(make, message):
    target = small_target()
    with pytest.raises(InputError, match=message):
        ours(target, make(target))


def test_a_bare_draft_model_is_refused():
    target = small_target()
    with pytest.raises(InputError, match="bare DFlashDraftModel: wrap it in DFlashDrafter"):
        decode.generate(target, PROMPTS, random_drafter(target), max_new_tokens=1)


@pytest.mark.parametrize(("lattice", "model_type"), [(False, "kimi_k2"), (True, "kimi_k25")])
def test_the_example_takes_two_saved_models(
    tmp_path, pytestconfig, monkeypatch, lattice, model_type
):
    import tokenizers

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folders = [str(tmp_path / name) for name in ("target", "draft")]
    target = ship(tmp_path / "target", model_type, vocab_size=8)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip("abcdefgh", range(8), strict=True)))
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folders[0])
    draft = random_drafter(target, lattice=lattice)
    draft.save_pretrained(folders[1])
    result = decode.generate(
        target, [[3, 1]], decode.DFlashDrafter(draft), max_new_tokens=9, budget=64
    )
    steps = len(result.paths[0])

    main = runpy.run_path(pytestconfig.rootpath / "examples" / "decode" / "ddtree.py")["main"]
    done = CliRunner().invoke(main, [*folders, "d b", "--max-new-tokens", "9"])
    assert done.stdout.splitlines() == [
        " ".join("abcdefgh"[token] for token in result.tokens[0]),
        f"9 tokens in {steps} steps, {9 / steps:.2f} a step",
        f"{9 - steps} drafted tokens were accepted",
    ]
    swapped = CliRunner().invoke(main, [folders[0], folders[0], "d b"])
    assert "Error: cannot load" in swapped.stderr
