// mbarrier: a barrier in shared memory, given by its address, on which arriving and waiting are
// separate steps. It synchronises producer and consumer warps.
// Included through async_ptx.cuh.

// A phase completes after `count` arrivals, and then the next one begins.
__device__ inline void mbarrier_init(u32 mbarrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(mbarrier), "r"(count) : "memory");
}

__device__ inline void mbarrier_arrive(u32 mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

// Keeps the current phase open until all of this thread's earlier cp.async copies have completed.
__device__ inline void cp_async_mbarrier_arrive(u32 mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(mbarrier) : "memory");
}

// Keeps the current phase open until TMA has delivered this many more bytes.
__device__ inline void mbarrier_expect_tx(u32 mbarrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(mbarrier), "r"(bytes)
               : "memory");
}

// Whether the phase with this parity has completed.
__device__ inline bool mbarrier_test(u32 mbarrier, u32 parity) {
  u32 done;
  asm volatile(
      "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
      "selp.u32 %0, 1, 0, done; }"
      : "=r"(done)
      : "r"(mbarrier), "r"(parity)
      : "memory");
  return done;
}

// Blocks until the phase with this parity has completed. Before sm_90, that takes polling.
__device__ inline void mbarrier_wait(u32 mbarrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(mbarrier),
      "r"(parity)
      : "memory");
#else
  while (!mbarrier_test(mbarrier, parity)) __nanosleep(20);
#endif
}
