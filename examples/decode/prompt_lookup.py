"""Decodes with SmolLM2 through kdtr, and compares with the model's own `generate`.

    python examples/decode/prompt_lookup.py [FOLDER to record a step in]

It uses the kernels if torch finds a GPU, and otherwise the references.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kdtr import decode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Repeat this sentence: the cache keeps the path that the model agrees with."
DEPTH = 4
NEW_TOKENS = 24


def prompt_lookup(sequences, vocabulary):
    """A stand-in for a trained drafter: it bets on what followed the last token before."""
    logits = torch.zeros(len(sequences), DEPTH, vocabulary)
    for rows, tokens in zip(logits, sequences, strict=True):
        for at, token in enumerate(tokens[:-1]):
            if token == tokens[-1]:
                for row, follower in zip(rows, tokens[at + 1 :], strict=False):
                    row[follower] = 15
    return logits


def main(folder=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    ).to(device)

    result = decode.generate(
        model,
        chat.input_ids,
        lambda sequences: prompt_lookup(sequences, model.config.vocab_size),
        max_new_tokens=NEW_TOKENS,
        budget=8,
        record=decode.Recording(folder) if folder else None,
    )
    own = model.generate(**chat, max_new_tokens=NEW_TOKENS, do_sample=False)
    same = result.tokens[0] == own[0, chat.input_ids.shape[1] :].tolist()
    print(tokenizer.decode(result.tokens[0], skip_special_tokens=True))
    print(f"{len(result.tokens[0])} tokens in {len(result.paths[0])} steps")
    print("the same as generate" if same else "NOT the same as generate")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
