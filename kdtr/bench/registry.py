"""Every workload that `kdtr bench` times."""

from kdtr.bench import attention, cache, logits, recurrent, sample, tree
from kdtr.bench.workload import Workload

WORKLOADS: list[Workload] = [
    *tree.WORKLOADS,
    *attention.WORKLOADS,
    *logits.WORKLOADS,
    *sample.WORKLOADS,
    *cache.WORKLOADS,
    *recurrent.WORKLOADS,
]
