"""Compiles the kernels of many calls at once. NVRTC releases the GIL, so threads are enough."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

from kdtr.gpu.runtime import repeat
from kdtr.gpu.runtime.kernel import Kernel, loaded


class Compiler(ThreadPoolExecutor):
    """A `with` block ends once all is compiled. Errors are left for the real call to raise."""

    def __init__(self) -> None:
        super().__init__(os.cpu_count())
        self.kernels: set[Kernel] = set()

    def add(self, call: Callable[[], object]) -> list[str]:
        """Plans a call of `kdtr.gpu` without launching, and gives the paths of its kernels."""
        paths = []

        def bind(launches, device):
            for kernel in (launch.kernel for launch in launches):
                paths.append(kernel.path)
                if kernel not in self.kernels:
                    self.kernels.add(kernel)
                    self.submit(loaded, kernel, device)
            return []

        with patch.object(repeat, "bind", bind), suppress(Exception):
            call()
        return paths
