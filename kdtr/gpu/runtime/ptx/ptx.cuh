// Instructions that CUDA C++ has no name for. A host build names a header with its own versions.
#pragma once

#include "runtime/common.cuh"

#ifdef __CUDACC__

// CuPy compiles with -ftz=true, under which a plain cast would flush subnormals to zero.
// So would comparisons, which is why there are exact ones.
__device__ inline double widen(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

// A NaN loses to any number.
__device__ inline float exact_max(float a, float b) {
  float larger;
  asm("max.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ inline bool exactly_at_least(float a, float b) {
  u32 holds;
  asm("{ .reg .pred p; setp.ge.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(holds)
      : "f"(a), "f"(b));
  return holds;
}

__device__ inline float to_float(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Two values rounded to the type of the unnamed argument, `low` at the lower address.
__device__ inline u32 pack(bfloat16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline u32 pack(float16, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float fast_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}

// A kernel that is marked `starts_early` may begin before the stream's earlier ones have ended, and
// must call this before it touches global memory. In any other, it does nothing.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts a copy of 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros.
__device__ inline void copy_async(u32 to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values; each lane gives the address of one row.
__device__ inline void load_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

__device__ inline void load_transposed_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// sum [16 x 8] += a [16 x 16] b [16 x 8], in the type of the unnamed argument.
#define DEFINE_MMA(Type, name)                                                          \
  __device__ inline void mma(Type, float (&sum)[4], const u32(&a)[4], u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                          \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                \
  }
DEFINE_MMA(bfloat16, "bf16")
DEFINE_MMA(float16, "f16")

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
