"""Device time by CUDA-graph replay, which leaves out the host's share of a launch."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kdtr.gpu.runtime.device import load_cupy

MIN_CALLS_IN_A_GRAPH = 48  # so that starting the graph is a negligible part of its time
REPLAYS = 15
REPLAYS_PER_WARM_UP = 5
MOST_EAGER_SECONDS = 1


def repeated(calls: Sequence[Callable[[], object]]) -> list[Callable[[], object]]:
    """`calls`, repeated until there are enough for one graph."""
    return list(calls) * -(-MIN_CALLS_IN_A_GRAPH // len(calls))


def replay_microseconds(replay: Callable[[], object], replays: int = REPLAYS) -> float:
    """The median device time of `replay`, which must run on CuPy's current stream."""
    cuda = load_cupy().cuda
    events = [cuda.Event() for _ in range(replays + 1)]
    for _ in range(-(-replays // REPLAYS_PER_WARM_UP)):
        replay()
    events[0].record()
    for event in events[1:]:
        replay()
        event.record()
    events[-1].synchronize()
    return 1000 * float(statistics.median(map(cuda.get_elapsed_time, events, events[1:])))


def captured(calls: Sequence[Callable[[], object]], stream: Any) -> Any:
    """A graph of the calls, which must run on `stream`."""
    stream.begin_capture()
    try:
        for call in calls:
            call()
    except BaseException:
        with suppress(RuntimeError):  # the call's own error says more
            stream.end_capture()
        raise
    return stream.end_capture()


def graph_microseconds(calls: Sequence[Callable[[], object]], stream: Any = None) -> float:
    """The time of one call, in a graph that runs them in turn on CuPy's current stream."""
    calls = repeated(calls)
    with stream or load_cupy().cuda.Stream() as current:
        return replay_microseconds(captured(calls, current).launch) / len(calls)


def eager_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The time of one call by the wall clock, which sees the host's work and every stream's."""
    calls, device, seconds = repeated(calls), load_cupy().cuda.Device(), list[float]()
    while len(seconds) < REPLAYS and sum(seconds) < MOST_EAGER_SECONDS:
        device.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        device.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds) / len(calls)
