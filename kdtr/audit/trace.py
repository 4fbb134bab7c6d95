"""Reading a trace: JSON Lines in, checked records without their padding out."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kdtr.audit.rounding import Precision
from kdtr.errors import FormatError
from kdtr.files import StrPath

RequestId = int | float | str | None
Table = tuple[NDArray[np.int64], NDArray[np.float64]]

DTYPES = ("float64", "float32", "float16", "bfloat16")
_DTYPES_BY_KEY = {
    "dtype": DTYPES,
    **dict.fromkeys(("kv_cache_dtype", "linear_dtype"), (*DTYPES, "float8_e4m3fn", "float8_e5m2")),
}
_SHORT_DTYPES = {
    **{"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16"},
    **{"bf16": "bfloat16", "fp8_e5m2": "float8_e5m2"},
    **dict.fromkeys(("fp8", "fp8_e4m3", "float8_e4m3fnuz"), "float8_e4m3fn"),
}
_RANGES = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-9, math.inf),
    "frequency_penalty": (-1e9, 1e9),
    "presence_penalty": (-1e9, 1e9),
}
_REQUEST_KEYS = {"prompt", "penalize_prompt", *_DTYPES_BY_KEY, *_RANGES}
_STEP_KEYS = {
    *("committed", "tokens", "parents", "prefix_len", "positions", "target_predict"),
    *("target_token_ids", "target_log_probs", "top_token_ids", "top_log_probs"),
}
_KEYS = {"request", "rank"} | _REQUEST_KEYS | _STEP_KEYS


@dataclass(eq=False, slots=True)
class Request:
    id: RequestId
    rank: int
    run: int  # how many earlier files began a request with this id and rank
    prompt: list[int]  # only ranks other than 0 may leave it out
    dtype: str = "bfloat16"  # one of DTYPES
    kv_cache_dtype: str | None = None
    linear_dtype: str | None = None
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalize_prompt: bool = False

    @property
    def precision(self) -> Precision:
        dtype = self.dtype
        return Precision(dtype, self.kv_cache_dtype or dtype, self.linear_dtype or dtype)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def penalized(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


@dataclass(eq=False, slots=True)
class Step:
    """Each list has one entry for each node. Unused places of a table hold -1 and -inf.

    Without `tokens`, the keys that start with `target_` have one row: the last token's so far.
    """

    request: Request
    index: int  # among the steps of its request and rank, from 0
    start: int  # the length of the text so far, prompt and root included
    committed: list[int]
    tokens: list[int] | None = None
    parents: list[int] | None = None  # given whenever `tokens` is
    is_chain: bool = False  # the record had no `parents`
    prefix_len: int | None = None
    positions: list[int] | None = None
    target_predict: list[int] | None = None
    target_token_ids: NDArray[np.int64] | None = None
    target_log_probs: NDArray[np.float64] | None = None
    top_token_ids: NDArray[np.int64] | None = None
    top_log_probs: NDArray[np.float64] | None = None

    @property
    def depths(self) -> list[int] | None:
        """None unless the nodes form a tree in which parents come before their children."""
        if not self.parents or self.parents[0] != -1:
            return None
        depths = [0]
        for node, parent in enumerate(self.parents[1:], 1):
            if not 0 <= parent < node:
                return None
            depths.append(depths[parent] + 1)
        return depths


@dataclass
class History:
    """One request whole. `text[:step.start]` is the text before a step."""

    request: Request
    text: list[int]  # the prompt, and all that was committed
    steps: list[Step] = field(default_factory=list)


@dataclass
class _Progress:
    request: Request
    file: int
    length: int
    steps: int = 0


class Trace:
    """The records of some files, read one at a time on each iteration.

    Without `keep_prompts`, a request's prompt is emptied once the next record is asked for.
    """

    def __init__(self, paths: Iterable[StrPath], *, keep_prompts: bool = True) -> None:
        self.paths, self._keep_prompts = list(paths), keep_prompts
        self.unknown_keys: set[str] = set()
        self.cut_short: set[str] = set()  # the files whose last line is incomplete

    def __iter__(self) -> Iterator[Request | Step]:
        begun: dict[tuple[RequestId, int], _Progress] = {}
        runs: Counter[tuple[RequestId, int]] = Counter()
        for file, path in enumerate(self.paths):
            for number, record in self._lines(path):
                try:
                    yield from self._records(record, file, begun, runs)
                except (FormatError, OverflowError) as error:
                    raise FormatError(f"{path}, line {number}: {error}") from None

    def _lines(self, path: StrPath) -> Iterator[tuple[int, Any]]:
        with open(path, encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError) as error:
                    unclosed = line.lstrip().startswith("{") and not line.rstrip().endswith("}")
                    if not unclosed or not all(map(str.isspace, lines)):
                        raise FormatError(
                            f"{path}, line {number}: a trace has one JSON object on each line, in "
                            f"UTF-8 (not UTF-16) and uncompressed, but this line starts "
                            f"{line[:30]!r} and is not one ({error})"
                        ) from None
                    self.cut_short.add(str(path))

    def _records(
        self,
        record: Any,
        file: int,
        begun: dict[tuple[RequestId, int], _Progress],
        runs: Counter[tuple[RequestId, int]],
    ) -> Iterator[Request | Step]:
        if not isinstance(record, dict):
            raise FormatError("a record must be a JSON object")
        record = {key: value for key, value in record.items() if value is not None}
        self.unknown_keys |= record.keys() - _KEYS
        name, rank = record.get("request"), _integer(record, "rank") or 0
        if isinstance(name, list | dict | bool):
            raise FormatError("`request` must be a number or a string")
        who = "the request without an id" if name is None else f"request {name!r}"
        key = name, rank
        if "prompt" in record:
            if key in begun and begun[key].file == file:
                raise FormatError(
                    f"{who} has a second prompt. Give each its own `request` or `rank`"
                )
            request = _request(record, name, rank, runs[key])
            runs[key] += 1
            begun[key] = _Progress(request, file, len(request.prompt))
            yield request
            if not self._keep_prompts:
                request.prompt = []
            if not record.keys() & _STEP_KEYS:
                return
        elif key not in begun:
            if rank == 0:
                raise FormatError(f"{who} has no `prompt` yet. Its first record must have one")
            begun[key] = _Progress(Request(name, rank, 0, []), file, 0)
        progress = begun[key]
        if "prompt" not in record and (late := record.keys() & _REQUEST_KEYS):
            again = _request({**record, "prompt": [0]}, name, rank, 0)
            if any(getattr(again, each) != getattr(progress.request, each) for each in late):
                raise FormatError(f"`{min(late)}` belongs in the record that has the `prompt`")
        step = _step(record, progress)
        progress.steps += 1
        progress.length += len(step.committed)
        yield step


def histories(records: Iterable[Request | Step]) -> list[History]:
    """Rank 0's requests in the order in which they began, each with all its steps."""
    whole: dict[Request, History] = {}
    for record in records:
        if isinstance(record, Request):
            if record.rank == 0:
                whole[record] = History(record, list(record.prompt))
        elif record.request in whole:
            whole[record.request].steps.append(record)
            whole[record.request].text += record.committed
    return list(whole.values())


def dtype_name(name: object) -> str:
    """torch's name for a type, from an engine's."""
    short = str(name).lower().removeprefix("torch.")
    return _SHORT_DTYPES.get(short, short)


def _request(record: dict[str, Any], name: RequestId, rank: int, run: int) -> Request:
    request = Request(name, rank, run, _token_ids(record, "prompt"))
    if not request.prompt:
        raise FormatError("`prompt` is empty")
    for key, known in _DTYPES_BY_KEY.items():
        if key in record:
            if (dtype := dtype_name(record[key])) not in known:
                raise FormatError(f"`{key}` is {record[key]!r}, and not one of {', '.join(known)}")
            setattr(request, key, dtype)
    for key, (least, most) in _RANGES.items():
        value = record.get(key, getattr(request, key))
        if type(value) not in (int, float) or not least <= value <= most or math.isinf(value):
            raise FormatError(f"`{key}` is {value!r}, and not a number from {least} to {most}")
        setattr(request, key, value)
    request.top_k = max(_integer(record, "top_k") or 0, 0)
    if record.get("penalize_prompt", False) not in (True, False):
        raise FormatError("`penalize_prompt` must be true or false")
    request.penalize_prompt = bool(record.get("penalize_prompt"))
    return request


def _step(record: dict[str, Any], progress: _Progress) -> Step:
    if "committed" not in record:
        raise FormatError("a record needs `prompt` or `committed`")
    step = Step(progress.request, progress.steps, progress.length, _token_ids(record, "committed"))
    size = padded = 1
    if "tokens" in record:
        tokens = _integers(record, "tokens")
        size = padded = len(tokens)
        parents = _integers(record, "parents") if "parents" in record else [*range(-1, size - 1)]
        if not tokens:
            raise FormatError("`tokens` is empty. It starts with the root, or is left out")
        while size > 1 and (
            tokens[size - 1] < 0
            or (size <= len(parents) and parents[size - 1] < 0 and tokens[size - 1] == tokens[-1])
        ):
            size -= 1
        step.tokens, step.prefix_len = tokens[:size], _integer(record, "prefix_len")
        step.is_chain = "parents" not in record
        step.parents = _for_nodes("parents", parents, size, padded)
        if "positions" in record:
            step.positions = _for_nodes("positions", _integers(record, "positions"), size, padded)
    elif "parents" in record:
        raise FormatError("`parents` needs `tokens`")
    if "target_predict" in record:
        picks = _for_nodes("target_predict", _integers(record, "target_predict"), size, padded)
        step.target_predict = picks if max(picks) >= 0 else None
    if table := _table(record, "target"):
        rows = len(_for_nodes("target_token_ids", table[0].max(1).tolist(), size, padded))
        step.target_token_ids, step.target_log_probs = table[0][:rows], table[1][:rows]
    if table := _table(record, "top"):
        step.top_token_ids, step.top_log_probs = table
    return step


def _integer(record: dict[str, Any], key: str) -> int | None:
    return _integers({key: [record[key]]}, key)[0] if key in record else None


def _integers(record: dict[str, Any], key: str) -> list[int]:
    values = record[key]
    if not isinstance(values, list):
        raise FormatError(f"`{key}` must be a list of integers, not {values!r:.40}")
    if set(map(type, values)) <= {int} and max(map(abs, values), default=0) < 2**63:
        return values
    for value in values:
        if type(value) not in (int, float) or value % 1 or abs(value) >= 2**63:
            raise FormatError(f"`{key}` has {value!r:.40}, which is not an integer of 64 bits")
    return [int(value) for value in values]


def _token_ids(record: dict[str, Any], key: str) -> list[int]:
    values = _integers(record, key)
    used = [place for place, value in enumerate(values) if value >= 0]
    if used and used[-1] - used[0] >= len(used):
        raise FormatError(f"`{key}` has a negative id between tokens. Padding goes at the end")
    return values[used[0] : used[-1] + 1] if used else []


def _for_nodes(key: str, values: list[int], size: int, padded: int) -> list[int]:
    if len(values) < size or max(values[padded:], default=-1) >= 0:
        raise FormatError(f"`{key}` has {len(values)} entries, but `tokens` gives {size} nodes")
    return values[:size]


def _table(record: dict[str, Any], prefix: str) -> Table | None:
    keys = f"{prefix}_token_ids", f"{prefix}_log_probs"
    ids, log_probs = (record.get(key, []) for key in keys)
    if not ids and not log_probs:
        return None
    try:
        widths = list(map(len, ids))
        if widths != list(map(len, log_probs)):
            raise ValueError
        if min(widths) < (width := max(*widths, 1)):
            ids = [row + [-1] * (width - len(row)) for row in ids]
            log_probs = [row + [0] * (width - len(row)) for row in log_probs]
        given, values = np.array(ids), np.array(log_probs)
        if values.dtype == object:  # JSON has no infinity, so many libraries write null
            values = np.where(values == None, -np.inf, values)  # noqa: E711
        with np.errstate(invalid="ignore"):
            whole = given.astype(np.int64, copy=False)
        if given.ndim != 2 or values.ndim != 2 or (whole != given).any():
            raise ValueError
        values = values.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        raise FormatError(
            f"`{keys[0]}` and `{keys[1]}` must be rows of integers and of numbers, of one shape"
        ) from None
    unused = whole < 0
    values[unused] = -np.inf
    return np.where(unused, -1, whole), values
