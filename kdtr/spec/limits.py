"""The sizes that the references and the kernels accept."""

MAX_REFERENCE_BUDGET = 4096
MAX_GPU_BUDGET = 1024
MAX_DEPTH = 64
MAX_WIDTH = 1024
MAX_LATTICE_WIDTH = 64
MAX_VOCABULARY = 2**20
MAX_GPU_POSITIONS = 2**29  # so that sums of positions and windows fit int32

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1
INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1
