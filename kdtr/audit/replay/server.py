"""A running SGLang server as the target. Each leaf is a request for the log-probs of its input."""

import json
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from importlib.util import find_spec
from typing import Any

import numpy as np

from kdtr.audit.replay.target import LIKELY, Floats, Path, Scores, leaves, names_experts
from kdtr.audit.rounding import BITS, Precision
from kdtr.audit.trace import dtype_name
from kdtr.errors import InputError

SHOWN = 64  # of a row's best tokens
PROBED = 64  # tokens on which the server's own rounding is measured
TIMEOUT = 600
# A server hides its routers, so flipped experts get a fixed allowance. Sizes are shares of a row's
# range. A flip moves its own row far, and through the cache every later row a little.
FLIPPED_ROWS, OWN_FLIP, EARLIER_FLIP = 1 / 8, 1 / 4, 1 / 64


def _known(setting: object, default: str) -> str:
    return name if (name := dtype_name(setting)) in BITS else default


def _is_dense(model_type: str | None) -> bool:
    """Whether transformers knows the type, and gives it no experts and no model inside it."""
    if not find_spec("transformers"):
        return False
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING or (kind := CONFIG_MAPPING[model_type]).sub_configs:
        return False
    return not names_experts(kind().to_dict())


class Server:
    vocabulary = 2**31  # the server refuses a token that its model lacks
    has_experts = True  # or at least its noise is known too roughly for one row to be proof
    takes_masks = False

    def __init__(self, url: str, longest: list[int]) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._shown = min(SHOWN, max(longest) + 1)  # which cannot exceed the vocabulary
        self._random = np.random.default_rng(0)
        with self._talking():
            facts = self._ask("/server_info")
            dtype = _known(facts["dtype"], "bfloat16")  # the coarsest that "auto" may mean
            others = (_known(facts.get(key), dtype) for key in ("kv_cache_dtype", "quantization"))
            self._bits = Precision(dtype, *others).bits
            self._is_dense = _is_dense(self._ask("/model_info").get("model_type"))
            self._spread, self._noises = self._probe(longest)

    def exact(self, prefix: list[int], paths: Sequence[Path], wanted: set[int]) -> Scores:
        found = leaves(paths)
        with self._talking():
            replies = self._prefill([[*prefix, *leaf] for leaf in found], len(prefix), wanted)
            rows = {
                index: reply[len(paths[index]) - 1]
                for reply, indices in zip(replies, found.values(), strict=True)
                for index in indices
            }
        log_probs = np.full((len(paths), max(map(max, rows.values())) + 1), -np.inf, np.float32)
        for index, row in rows.items():
            log_probs[index, list(row)] = list(row.values())
        floors = [sorted(rows[index].values())[-self._shown] for index in range(len(paths))]
        return Scores(log_probs, None, np.array(floors, np.float32))

    def rounded(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, precision: Precision
    ) -> Floats:
        """The server's own noise at the coarser of the two types, and at least a logit's."""
        bits = min(self._bits, precision.bits)
        noises = np.maximum(self._noises * 2.0 ** (self._bits - bits), self._spread * 2.0**-bits)
        rows, tokens = np.nonzero(exact.log_probs > -np.inf)
        log_probs = exact.log_probs.copy()
        by_row = self._random.choice(noises, len(paths))
        if self._may_flip(precision):
            by_row[self._random.random(len(paths)) < FLIPPED_ROWS] += OWN_FLIP * self._spread
        log_probs[rows, tokens] += by_row[rows] * self._random.uniform(-1, 1, len(rows))
        return log_probs

    def flipped(
        self, prefix: list[int], paths: Sequence[Path], exact: Scores, precision: Precision
    ) -> Floats:
        return exact.log_probs + EARLIER_FLIP * self._spread * self._may_flip(precision)

    def _may_flip(self, precision: Precision) -> bool:
        return not self._is_dense and min(self._bits, precision.bits) < BITS["float32"]

    def masked(
        self, prefix: list[int], tokens: list[int], positions: list[int], seen: list[list[int]]
    ) -> Scores:
        raise NotImplementedError("a server takes no mask")

    def _probe(self, text: list[int]) -> tuple[float, Floats]:
        """How far arbitrary tokens lie below the best, and how one pass differs from many."""
        start = max(len(text) - 1 - PROBED, 0)
        arbitrary = set(np.linspace(0, max(text), 16).astype(int).tolist())
        [whole] = self._prefill([text[:-1] or text], start, arbitrary, cache_salt=uuid.uuid4().hex)
        salt, noises, spreads = uuid.uuid4().hex, [], []
        for end, ours in enumerate(whole, start + 1):
            best = sorted(ours, key=ours.__getitem__)[-LIKELY:]
            [[theirs]] = self._prefill([text[:end]], end - 1, set(best), cache_salt=salt)
            noises.append(max(abs(ours[token] - theirs[token]) for token in best))
            spreads += [ours[best[-1]] - ours[token] for token in arbitrary]
        return float(np.quantile(spreads, 0.9)), np.array(noises)

    def _prefill(
        self, texts: list[list[int]], start: int, wanted: set[int], **more: str
    ) -> list[list[dict[int, float]]]:
        """For each text, the log-probs after each of its tokens from `start` on."""
        body = {
            "input_ids": [[*text, text[-1]] for text in texts],  # a row comes with the next token
            "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
            "return_logprob": True,
            "logprob_start_len": start,
            "top_logprobs_num": self._shown,
            "token_ids_logprob": [sorted(wanted)] * len(texts),
        }
        facts = (reply["meta_info"] for reply in self._ask("/generate", body | more))
        keys = "input_top_logprobs", "input_token_ids_logprobs"
        return [
            [
                {token: float(value) for value, token, _ in likely + asked}
                for likely, asked in zip(*(each[key][1:] for key in keys), strict=True)
            ]
            for each in facts
        ]

    def _ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url + path, data, headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT) as reply:
            return json.load(reply)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            reason = error.read(400).decode(errors="replace")
            raise InputError(f"--server {self._url} refused a request: {error}: {reason}") from None
        except (OSError, HTTPException) as error:
            raise InputError(f"--server {self._url} does not answer: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"--server {self._url} does not answer as SGLang: {error!r}") from None
