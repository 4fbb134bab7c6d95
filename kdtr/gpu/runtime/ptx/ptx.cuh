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

// sm_80 has no fp8 instructions, so both types go through float16. e5m2 is its upper byte. e4m3
// fits one bit lower, with an exponent bias that is 8 less; its NaN becomes 480.
__device__ inline float to_float(float8_e5m2 value) {
  return to_float(float16{u16(value.bits << 8)});
}
__device__ inline float to_float(float8_e4m3fn value) {
  return to_float(float16{u16((value.bits & 0x80) << 8 | (value.bits & 0x7f) << 7)}) * 256.0f;
}

template <typename T>
__device__ inline T from_float(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    return {u16(pack(T{}, value, 0.0f))};
  }
}
