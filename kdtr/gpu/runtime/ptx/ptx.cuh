// The PTX wrappers for sm_80 and later. Kernels include this file rather than its parts, so that a
// host build can replace them all with the header that HOST_PTX names.
#pragma once

#include "runtime/common.cuh"

#ifdef __CUDACC__
#include "runtime/ptx/cp_async.cuh"
#include "runtime/ptx/math.cuh"
#include "runtime/ptx/mma.cuh"
#include "runtime/ptx/pdl.cuh"
#else
#include HOST_PTX
#endif

__device__ inline float to_float(bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ inline float to_float(float value) { return value; }

template <typename T>
__device__ inline T from_float(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    return {u16(pack(T{}, value, 0.0f))};
  }
}
