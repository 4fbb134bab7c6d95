// Shared memory, and cp.async: asynchronous copies into it that bypass the registers.
// Included through ptx.cuh.

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// atomicAdd(first + index * kStride, amount) in shared memory, with the offset in bytes taken
// modulo 2^32. The address takes one instruction here, and three in C++.
template <int kStride>
__device__ inline void shared_add(u32* first, u32 index, u32 amount) {
  asm volatile("{ .reg .u32 at; mad.lo.u32 at, %1, %2, %0; red.shared.add.u32 [at], %3; }" ::"r"(
                   shared_address(first)),
               "r"(index), "n"(4 * kStride), "r"(amount)
               : "memory");
}

// Starts a copy of 16 or 8 bytes from global to shared memory. If not `valid`, it reads nothing and
// writes zeros.
template <int kBytes = 16>
__device__ inline void cp_async(u32 to, const void* from, bool valid) {
  const int bytes = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  }
}

__device__ inline void prefetch_l2(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest `kPending`.
template <int kPending>
__device__ inline void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A barrier among `threads` of the CTA's threads, in whole warps. __syncthreads is barrier 0.
__device__ inline void named_barrier(int index, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(index), "r"(threads) : "memory");
}

// Counts towards that barrier without waiting. It must complete before this thread arrives again.
__device__ inline void named_barrier_arrive(int index, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(index), "r"(threads) : "memory");
}

// Waits at that barrier, and returns whether any thread voted true.
__device__ inline bool named_barrier_any(int index, int threads, bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(index), "r"(threads), "r"(u32(vote))
      : "memory");
  return any;
}
