// The Tensor Memory Accelerator (TMA): one thread starts the copy of a whole box of a tensor.
// Included through async_ptx.cuh.

// The dynamic shared memory, aligned to 1,024 bytes as the 128-byte swizzle of TMA and wgmma needs.
__device__ inline char* aligned_shared() {
  extern __shared__ __align__(1024) char aligned_memory[];
  return aligned_memory;
}

// sm_120 makes a function call of a copy to the cluster's memory. Compilers older than that card
// know no other kind.
#if __CUDA_ARCH__ > 900
#define TMA_SPACE "shared::cta"
#else
#define TMA_SPACE "shared::cluster"
#endif

// Starts a TMA copy of the box at these coordinates to shared memory. Its bytes count towards the
// mbarrier's `mbarrier_expect_tx`.
__device__ inline void tma_load(u32 to, const TensorMap& map, int channel, int head, int slot,
                                int page, u32 mbarrier) {
  asm volatile("cp.async.bulk.tensor.4d." TMA_SPACE
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
               "l"(&map), "r"(channel), "r"(head), "r"(slot), "r"(page), "r"(mbarrier)
               : "memory");
}

__device__ inline void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Orders ordinary accesses to shared memory before later ones by wgmma and TMA, which go through
// the async proxy.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
