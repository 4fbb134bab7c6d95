"""Times the kernels on workloads like an engine's."""

__all__: list[str] = []
