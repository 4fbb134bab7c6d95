"""Times the kernels on workloads like an engine's."""
