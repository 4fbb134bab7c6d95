"""Serves port.py over the protocol. Check it with `kdtr check --exec "python server.py"`.

It suits a port in another environment or container, and shows what a server in any language does.
"""

import sys

import numpy as np
import port

from kdtr.container import HEADER_SIZE, decode, encode, framed_size

# Each op, with the optional arguments that it takes.
OPS = {
    "tree_build": "min_score pad_token max_nodes",
    "tree_build_lattice": "min_score pad_token max_nodes",
    "draft_tree": "k min_score pad_token max_nodes",
    "tree_accept": "stop_tokens max_commit",
    "greedy_step": "min_score pad_token stop_tokens max_commit max_nodes",
    "verify_attn_mla": "softcap sinks k_scale v_scale q_scale",
    "verify_attn_gqa": "window v_dim softcap sinks k_scale v_scale q_scale",
    "draft_topk": "",
    "target_pick": "num_nodes temperature uniform allowed top_k top_p min_p joint_filters",
    "tree_sample": "draft_probs allowed top_k top_p min_p joint_filters stop_tokens max_commit",
    "kv_compact": "",
    "verify_conv": "bias",
    "verify_delta_rule": "channel_g state_bfloat16",
    "commit_conv": "",
    "commit_delta_rule": "channel_g state_bfloat16",
}


def answer(request):
    arguments = {
        name.removeprefix("in/"): value.item() if value.ndim == 0 else value.copy()
        for name, value in request.items()
        if name.startswith("in/")
    }
    try:
        outputs = getattr(port, request["meta/op"])(**arguments)
    except Exception as error:
        return {"error": repr(error)}
    return {f"out/{name}": value for name, value in outputs.items()}


def main():
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr  # so that a print cannot land among the bundles

    def send(bundle):
        replies.write(encode(bundle))
        replies.flush()

    send({"protocol": np.int32(1), **{f"ops/{op}": optional for op, optional in OPS.items()}})
    while header := requests.read(HEADER_SIZE):
        send(answer(decode(header + requests.read(framed_size(header) - HEADER_SIZE))))


if __name__ == "__main__":
    main()
