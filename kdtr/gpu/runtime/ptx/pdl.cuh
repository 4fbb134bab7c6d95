// Programmatic dependent launch (PDL). A kernel launched with PDL may start before the stream's
// previous kernel has ended, so it must call this before it touches global memory. Its inputs
// must not be `const __restrict__`, which would let their loads move above the call. Without PDL,
// this does nothing.
// Included through ptx.cuh.

__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it uses PDL. Its `pdl_wait` still waits for this one to end.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
