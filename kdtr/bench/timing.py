"""Device time by CUDA-graph replay, which leaves out the host's share of a launch."""

import statistics
from collections.abc import Callable, Sequence

from kdtr.gpu.runtime.device import load_cupy

MIN_CALLS_IN_A_GRAPH = 48  # so that starting the graph is a negligible part of its time
REPLAYS = 15
REPLAYS_PER_WARM_UP = 5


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


def graph_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The time of one call, in a graph that runs them in turn on CuPy's current stream."""
    calls = repeated(calls)
    with load_cupy().cuda.Stream() as stream:
        stream.begin_capture()
        for call in calls:
            call()
        return replay_microseconds(stream.end_capture().launch) / len(calls)
