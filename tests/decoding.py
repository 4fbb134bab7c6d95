"""Random models, a stand-in drafter and the checks that the decode tests share."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from model_extra import require_packages

require_packages()

import torch  # noqa: E402
import transformers  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

import kdtr  # noqa: E402
from kdtr import decode  # noqa: E402
from kdtr.decode import backends, loop, target  # noqa: E402
from kdtr.fixtures.op import keywords  # noqa: E402
from kdtr.spec.masks import pack_mask  # noqa: E402

__all__ = ["decode", "torch", "transformers"]

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hardware])]
VOCABULARY = 499
SHARPNESS = 2
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
FAMILY_SETTINGS = {
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gemma": {"head_dim": 32},
    # Of transformers' own implementations, only the eager one applies the cap on every device.
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 6,
        "attn_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "gemma3_text": {"head_dim": 32, "sliding_window": 6, "sliding_window_pattern": 2},
    "gpt_oss": {
        "head_dim": 64,
        "sliding_window": 5,
        "intermediate_size": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
    "mistral": {"sliding_window": 3},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 16, "sliding_window": 9},
    "phi3": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 128},
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID | EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layer_interval": 2},
}


def random_model(family, device="cpu", dtype="float32", **settings):
    """Matrices keep their input's size, and queries are larger, so that a few keys stand out.

    With even attention, a model would all but ignore its context, or repeat a token for ever.
    """
    if device == "cuda":
        require_gpu()
    settings = SMALL | FAMILY_SETTINGS.get(family, {}) | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    # Plain torch, which is the same on every device and in every type.
    is_batched = "deepseek" in family or EXPERTS.keys() <= settings.keys()
    experts = {"experts_implementation": "batched_mm"} if is_batched else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **experts)
    seed_weights(model)
    return model.to(device, getattr(torch, dtype)).eval()


def seed_weights(model, seed=0):
    rng = np.random.default_rng(seed)
    for name, weight in sorted(model.named_parameters()):
        if name.endswith("sinks"):  # from a small share of the mass to most of it
            weight.data.copy_(torch.linspace(2, 8, len(weight)))
        if weight.ndim > 1:
            size = 1 if "embed_tokens" in name else weight.shape[-1] ** -0.5
            weight.data.copy_(torch.from_numpy(rng.normal(0, size, weight.shape)))
        if name.endswith(("q_proj.weight", "q_b_proj.weight", "q_norm.weight")):
            weight.data *= SHARPNESS
        if name.endswith("A_log"):  # heads that remember from about 100 tokens down to one
            weight.data.copy_(torch.linspace(-5, 0, len(weight)))


def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    assert torch.get_float32_matmul_precision() == "highest", "TF32 would change float32 tokens"


def random_prompts(*lengths):
    rng = np.random.default_rng(1)
    return [rng.integers(VOCABULARY, size=length).tolist() for length in lengths]


def own_generate(model, prompts, limits):
    """The model's own greedy continuations, each cut at its limit and after a stop token."""
    width = max(map(len, prompts))
    tokens = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = tokens.new_tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN would make a new plan for every length
        output = model.generate(
            tokens, attention_mask=mask, max_new_tokens=max(limits), do_sample=False
        )
    stops = np.ravel(model.generation_config.eos_token_id).tolist()
    rows = [row[:limit] for row, limit in zip(output[:, width:].tolist(), limits, strict=True)]
    return [
        next((row[: i + 1] for i, each in enumerate(row) if each in stops), row) for row in rows
    ]


class StandInDrafter:
    """No real drafter, and no speed-up: it looks up the answer, and hides it among decoys.

    Given the model, it asks that again whenever a request has left the answer that it knows.
    """

    DEPTH = 4
    LEVELS = np.array([12, 11.5, 11, 10.5, -1])  # the last is out of any tree's reach
    CHANCES = (0.35, 0.25, 0.1, 0.05, 0.25)  # that the answer gets each level
    LOOKAHEAD = 8

    def __init__(self, prompts, answers, vocabulary=VOCABULARY, model=None):
        self.known = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        self.ends = [len(each) for each in self.known]
        self.vocabulary, self.model, self.rng = vocabulary, model, np.random.default_rng(2)

    def __call__(self, sequences):
        if self.model and any(self._lost(b, each) for b, each in enumerate(sequences)):
            ahead = own_generate(self.model, sequences, [self.LOOKAHEAD] * len(sequences))
            self.known = [each + more for each, more in zip(sequences, ahead, strict=True)]
        logits = np.zeros((len(sequences), self.DEPTH, self.vocabulary), np.float32)
        for b, sequence in enumerate(sequences):
            for row, answer in zip(logits[b], self.known[b][len(sequence) :], strict=False):
                tokens = self.rng.integers(self.vocabulary, size=len(self.LEVELS))
                tokens[self.rng.choice(len(tokens), p=self.CHANCES)] = answer
                row[tokens] = self.LEVELS
        return logits

    def _lost(self, b, sequence):
        known, length = self.known[b], len(sequence)
        return length < self.ends[b] and (known[:length] != sequence or len(known) == length)


def speculate(model, prompts, limits, answers=None, ask=False, **options):
    """`generate` with a stand-in drafter, which knows nothing unless it is given `answers`."""
    answers, asked = answers or [[]] * len(prompts), model if ask else None
    drafter = StandInDrafter(prompts, answers, model.config.get_text_config().vocab_size, asked)
    return decode.generate(model, prompts, drafter, max_new_tokens=limits, **options)


def assert_lossless(model, prompts, limits, least=0, faults=(), **options):
    """Also that the trees mattered in `least` steps, and that each fault changes the output."""
    expected = own_generate(model, prompts, limits)
    result = speculate(model, prompts, limits, expected, **options)
    assert result.tokens == expected
    assert_trees_mattered(result, least)
    for fault in faults:
        with fault():
            broken = speculate(model, prompts, np.minimum(limits, 12), expected, **options).tokens
        assert [tokens[:12] for tokens in expected] != broken, fault
    return result


def recorded(folder, op, name):
    """The arguments in a recording's file."""
    bundle = dict(kdtr.load(folder / op / f"{name}.kdtr"))
    assert bundle.pop("meta/op") == op
    return keywords({key.removeprefix("in/"): np.array(each) for key, each in bundle.items()})


def assert_trees_mattered(result, least):
    """At least `least` steps took a later sibling, and as many kept a moved row below another."""
    ranks = [each for request in result.ranks for each in request]
    paths = [each for request in result.paths for each in request]
    assert sum(any(each) for each in ranks) >= least
    assert sum(any(node != j for j, node in enumerate(path) if j > 1) for path in paths) >= least


def as_chains(name):
    """The target gets a chain's `visibility` or `parents`, as in an engine that drops the tree."""
    logits = target.TargetModel.logits

    def broken(self, trees, *others, **options):
        nodes = trees["parents"].shape[1]
        mask = pack_mask(np.tri(nodes, dtype=bool)).view(np.int32)
        chain = torch.tensor(mask if name == "visibility" else np.arange(nodes) - 1).to(trees[name])
        chains = chain.expand_as(trees[name]).contiguous()
        return logits(self, trees | {name: chains}, *others, **options)

    return patch.object(target.TargetModel, "logits", broken)


def skipped_compaction():
    """The step compacts a copy of the cache, so that no row of the true one moves."""
    tensors = loop.PagedCache.tensors
    return patch.object(loop.PagedCache, "tensors", lambda self: [t.clone() for t in tensors(self)])


def wrong_nodes_committed(op):
    """This commit absorbs the first `commit_len` slots, and not the accepted path."""
    step, name = loop._Loop.step, "conv_state" if op == "commit_conv" else "state"

    def broken(self, *arguments):
        pool = self._recurrent.commits()[op][name]
        before = pool.clone()
        draft, commit = step(self, *arguments)
        pool.copy_(before)
        slots = torch.arange(draft.parents.shape[1]).to(draft.parents).repeat(len(draft.parents), 1)
        paths = {"accepted_path": slots, "commit_len": commit.commit_len}
        backends.run(op, self._recurrent.commits()[op] | paths)
        return draft, commit

    return patch.object(loop._Loop, "step", broken)


FAULTS = partial(as_chains, "visibility"), skipped_compaction
COMMIT_FAULTS = [partial(wrong_nodes_committed, op) for op in ("commit_conv", "commit_delta_rule")]
RECURRENT_FAULTS = partial(as_chains, "parents"), *COMMIT_FAULTS
