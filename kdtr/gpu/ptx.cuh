// Instructions that CUDA C++ has no name for. A host build supplies its own versions.
#pragma once

#include "common.cuh"

#ifdef __CUDACC__

// CuPy compiles with -ftz=true, under which a plain cast would flush subnormals to zero.
__device__ inline double widen(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

#endif
