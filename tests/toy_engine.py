"""A small tree decoder on a transformers model, with faults to plant. It uses none of kdtr."""

import json

import numpy as np
from decoding import torch, transformers

from kdtr.audit.replay import replay
from kdtr.audit.trace import Trace, histories

PARENTS = [-1, 0, 0, 1, 1, 2, 0, 3, 5, 4, 5, 8]
PATHS = []
for node, parent in enumerate(PARENTS):
    PATHS.append([*(PATHS[parent] if node else ()), node])
SIZE = len(PARENTS)


def in_fp8(values, scale=1.0, dtype=torch.float8_e4m3fn):
    return (values.float() / scale).to(dtype).to(values.dtype) * scale


def fp8_attention(module, q, k, v, mask, *, scaling, **unused):
    """As FlashAttention-3 computes: all four factors are in fp8, each with a scale."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = (in_fp8(q, 0.3) @ in_fp8(k, 0.7).mT).float() * scaling + mask
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    output = in_fp8(weights, 1 / 256) @ in_fp8(v, 1.3).float() / weights.sum(-1, keepdim=True)
    return output.to(q.dtype).transpose(1, 2), None


transformers.AttentionInterface.register("fp8", fp8_attention)
transformers.AttentionMaskInterface.register("fp8", transformers.AttentionMaskInterface()["eager"])


def quantize(model, key):
    """Makes the model compute in fp8 what this key of a trace stands for."""

    def by_rows(values):
        return in_fp8(values, values.abs().amax(-1, keepdim=True) / 400)

    if key == "kv_cache_dtype":
        model.config._attn_implementation = "fp8"
    for module in model.base_model.modules():
        if key == "linear_dtype" and isinstance(module, torch.nn.Linear):
            module.weight.data = by_rows(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: by_rows(inputs[0]))


def replayed(folder, records, **flags):
    (path := folder / "trace.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return replay(histories(Trace([path])), **{name: str(each) for name, each in flags.items()})


def plain(model, text):
    return model(torch.tensor([text]), use_cache=False).logits[0, -1]


def verify(model, cache, root, tokens, fault):
    held = cache.get_seq_length()
    visible = torch.ones(SIZE, held + SIZE, dtype=torch.bool)
    for node, path in enumerate(PATHS):
        seen = {"causal": range(node + 1), "no-root": path[1:] or path}.get(fault, path)
        visible[node, held:] = torch.tensor([each in seen for each in range(SIZE)])
    visible[:, :8] = fault != "far-keys"
    offsets = range(SIZE) if fault == "slot" else [len(path) - 1 for path in PATHS]
    mask = torch.where(visible, 0, torch.finfo(model.dtype).min).to(model.dtype)[None, None]
    positions = torch.tensor([[root + offset for offset in offsets]])
    factor, layers = 20 if fault == "key-scale" else 1, model.base_model.layers
    for layer in layers:
        layer.self_attn.scaling *= factor
    logits = model(torch.tensor([tokens]), mask, positions, cache).logits[0]
    for layer in layers:
        layer.self_attn.scaling /= factor
    return logits


def commit(model, cache, path, bonus, fault):
    held = cache.get_seq_length() - SIZE
    wrong = {"rejected": range(SIZE), "uncompacted": range(len(path))}
    kept = [*range(held), *(held + node for node in wrong.get(fault, path))]
    for layer in cache.layers:
        keys, values = layer.keys[:, :, kept], layer.values[:, :, kept]
        values[:, :, held:] *= fault != "zeroed"
        layer.keys, layer.values = keys, values
    if fault == "twice":
        model(torch.tensor([[bonus]]), None, None, cache)


def chosen(logits, prompt, output, settings, rng):
    logits, processors = logits.float()[None].clone(), transformers.LogitsProcessorList()
    if factor := settings.get("repetition_penalty"):
        counted = prompt * settings.get("penalize_prompt", False) + output
        penalty = transformers.RepetitionPenaltyLogitsProcessor(factor)
        logits = penalty(torch.tensor([counted]), logits) if counted else logits
    for token in set(output):
        logits[0, token] -= settings.get("frequency_penalty", 0) * output.count(token)
        logits[0, token] -= settings.get("presence_penalty", 0)
    if not settings.get("temperature"):
        return logits.argmax().item()
    for name in ("Temperature", "TopK", "TopP", "MinP"):
        key = {"TopK": "top_k", "TopP": "top_p", "MinP": "min_p"}.get(name, "temperature")
        if key in settings:
            processors.append(getattr(transformers, f"{name}LogitsWarper")(settings[key]))
    if isinstance(rng, float):  # a number that other picks use too
        return int((processors(None, logits)[0].softmax(0).cumsum(0) < rng).sum())
    return int((processors(None, logits)[0].numpy() + rng.gumbel(size=logits.shape[1])).argmax())


@torch.no_grad()
def run(
    model,
    planted=None,
    shows="logs",
    steps=12,
    seed=0,
    by_paths=False,
    used=None,
    sound=0,
    **settings,
):
    """One request's records. From most to least, they show `logs`, `picks`, `trees` or `output`.

    `by_paths` runs each node as a plain sequence. `used` are settings other than the logged ones.
    The fault spares the first `sound` trees.
    """
    rng, vocabulary = np.random.default_rng(seed), model.config.get_text_config().vocab_size
    prompt, used = rng.integers(vocabulary, size=20).tolist(), settings if used is None else used
    cache = transformers.DynamicCache()
    first = (
        plain(model, prompt)
        if by_paths
        else model(torch.tensor([prompt]), None, None, cache).logits[0, -1]
    )
    output = [chosen(first, prompt, [], used, rng)]
    dtype = str(model.dtype).removeprefix("torch.")
    records = [{"prompt": prompt, "dtype": dtype} | settings, {"committed": [*output]}]
    for fault in ([None] * sound + [planted] * steps)[:steps]:
        tokens = [output[-1], *rng.permutation(vocabulary)[: SIZE - 1].tolist()]
        lucky = PATHS[rng.integers(SIZE)]
        for depth, node in enumerate(lucky[1:], 1):  # a drafter that is right along one path
            text = prompt + output + [tokens[each] for each in lucky[1:depth]]
            best = plain(model, text).argmax().item()
            tokens[1:] = [tokens[node] if each == best else each for each in tokens[1:]]
            tokens[node] = best
        outputs = [output + [tokens[each] for each in path[1:]] for path in PATHS]
        if by_paths:
            causal = [output + tokens[1 : node + 1] for node in range(SIZE)]
            texts = causal if fault == "sequence" else outputs
            logits = torch.stack([plain(model, prompt + each) for each in texts])
        else:
            root = cache.get_seq_length() if fault == "twice" else len(prompt + output) - 1
            logits = verify(model, cache, root, tokens, fault)
        rows = logits.roll(1, 0) if fault == "row" else logits
        outputs = [output] * SIZE if fault == "stale-penalty" else outputs
        source = rng.random() if fault == "one-uniform" else rng
        picks = [
            chosen(row, prompt, each, used, source) for row, each in zip(rows, outputs, strict=True)
        ]
        path = [0]
        for node, parent in enumerate(PARENTS):
            path += [node] * (parent == path[-1] and tokens[node] == picks[parent])
        output = output + (committed := [picks[node] for node in path])
        if not by_paths:
            commit(model, cache, path, committed[-1], fault)
        values, ids = logits.float().log_softmax(-1).topk(3)
        keys = {
            "output": {"committed": committed},
            "trees": {"tokens": tokens, "parents": PARENTS},
            "picks": {"target_predict": picks},
            "logs": {"target_token_ids": ids.tolist(), "target_log_probs": values.tolist()},
        }
        shown = list(keys.values())[: list(keys).index(shows) + 1]
        records.append({key: value for each in shown for key, value in each.items()})
    return [record | {"request": seed} for record in records]
