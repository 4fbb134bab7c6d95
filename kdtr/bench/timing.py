"""Device time by CUDA-graph replay, which leaves out the host's share of a launch."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kdtr.gpu.runtime.device import load_cupy

MIN_CALLS_IN_A_GRAPH = 48  # so that starting the graph is a negligible part of its time
REPLAYS = 15
REPLAYS_PER_WARM_UP = 5
MOST_EAGER_SECONDS = 1
LEAST_ROUNDS, MOST_ROUNDS, ROUNDS_SECONDS = 5, 15, 0.2

Timer = Callable[[], float]
"""Measures the microseconds of a call, once."""


def repeated(calls: Sequence[Callable[[], object]], least: int = 0) -> list[Callable[[], object]]:
    """`calls`, repeated until there are `least`, or by default enough for one graph."""
    return list(calls) * -(-(least or MIN_CALLS_IN_A_GRAPH) // len(calls))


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


def graph_timer(calls: Sequence[Callable[[], object]], least: int = 0) -> Timer:
    """Times one replay, after another that leaves the caches as these calls do."""
    calls = repeated(calls, least)
    with load_cupy().cuda.Stream() as stream:
        graph = captured(calls, stream)

    def timer() -> float:
        with stream:
            return replay_microseconds(graph.launch, 1) / len(calls)

    return timer


def in_turn(timers: Mapping[str, Timer], seconds: float = ROUNDS_SECONDS) -> dict[str, float]:
    """Each timer's median over rounds, which stop early once they have taken `seconds`.

    A GPU slows down as it draws power, so each round runs every timer, in a new order.
    """
    times: dict[str, list[float]] = {name: [] for name in timers}
    order, end = random.Random(0), time.perf_counter() + seconds
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and time.perf_counter() > end:
            break
        for name in order.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(each) for name, each in times.items()}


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
