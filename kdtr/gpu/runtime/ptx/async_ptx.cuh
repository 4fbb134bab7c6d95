// The PTX wrappers for asynchronous pipelines. Kernels include this file rather than its parts, so
// that a host build can replace them all with the header that HOST_ASYNC_PTX names.
#pragma once

#include "runtime/ptx/ptx.cuh"

// A TMA descriptor (CUtensorMap): an array's layout and box size, in the driver's opaque encoding.
struct alignas(64) TensorMap {
  u64 words[16];
};

#ifdef __CUDACC__
#include "runtime/ptx/mbarrier.cuh"
#include "runtime/ptx/tma.cuh"
#include "runtime/ptx/wgmma.cuh"
#else
#include HOST_ASYNC_PTX
#endif
