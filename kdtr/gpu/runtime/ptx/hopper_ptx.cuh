// Instructions of sm_90a. A host build names a header with its own versions.
#pragma once

#include "runtime/ptx/ptx.cuh"

// How an array is laid out and cut into boxes, in the driver's own encoding.
struct alignas(64) TensorMap {
  u64 words[16];
};

#ifdef __CUDACC__

// The dynamic shared memory, aligned as the tensor cores' swizzled layout needs.
__device__ inline char* aligned_shared() {
  extern __shared__ __align__(1024) char aligned_memory[];
  return aligned_memory;
}

// A barrier in shared memory, given by its address. It completes a phase each time `count` arrivals
// have come, and waiting is by the phase's parity.
__device__ inline void barrier_init(u32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

__device__ inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's copies so far have landed.
__device__ inline void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The barrier's phase also lasts until `copy_box` has brought this many more bytes.
__device__ inline void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Has the tensor copy engine copy the box that starts at these coordinates.
__device__ inline void copy_box(u32 to, const TensorMap& map, int channel, int head, int slot,
                                int page, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(channel), "r"(head), "r"(slot), "r"(page), "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Puts ordinary accesses to shared memory before those of the tensor cores and their copy engine.
__device__ inline void fence_for_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kCount>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Products are started between these two, as a batch, and run in the background.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kBatchesLeft>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

// Keeps the compiler from moving a use of these registers across a start or a wait.
template <int kFragments>
__device__ inline void pin(float (&sums)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define TYPES_bfloat16 ".f32.bf16.bf16 "
#define TYPES_float16 ".f32.f16.f16 "
#define PASTE(a, b) a##b
#define TYPES(element) PASTE(TYPES_, element)
#define WGMMA(columns, add)                                                                  \
  "{ .reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" columns \
  "k16" TYPES(ELEMENT)
#define SUMS_0_TO_31                                                                 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_0_TO_63                                                                        \
  SUMS_0_TO_31                                                                              \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FRAGMENT(f) "+f"((f)[0][0]), "+f"((f)[0][1]), "+f"((f)[0][2]), "+f"((f)[0][3])
#define FRAGMENTS_4(f) FRAGMENT(f), FRAGMENT(f + 1), FRAGMENT(f + 2), FRAGMENT(f + 3)
#define FRAGMENTS_8(f) FRAGMENTS_4(f), FRAGMENTS_4(f + 4)

// For four warps together: sums [64 x kColumns] = a [64 x 16] b [16 x kColumns], plus the old sums
// if `add`. `b` describes shared memory, where its columns are rows unless `kByRows`.
template <int kColumns, bool kByRows>
__device__ inline void product(float (*sums)[4], const u32 (&a)[4], u64 b, bool add) {
  if constexpr (kColumns == 64) {
    asm volatile(
        WGMMA("64", "%37") "{" SUMS_0_TO_31 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
        : FRAGMENTS_8(sums)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(kByRows)));
  } else {
    static_assert(kColumns == 128);
    asm volatile(
        WGMMA("128", "%69") "{" SUMS_0_TO_63 "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70; }"
        : FRAGMENTS_8(sums), FRAGMENTS_8(sums + 8)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(kByRows)));
  }
}

// The same, with `a` in shared memory too.
template <int kColumns, bool kByRows>
__device__ inline void product(float (*sums)[4], u64 a, u64 b, bool add) {
  if constexpr (kColumns == 64) {
    asm volatile(WGMMA("64", "%34") "{" SUMS_0_TO_31 "}, %32, %33, add, 1, 1, 0, %35; }"
                 : FRAGMENTS_8(sums)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(kByRows)));
  } else {
    static_assert(kColumns == 128);
    asm volatile(WGMMA("128", "%66") "{" SUMS_0_TO_63 "}, %64, %65, add, 1, 1, 0, %67; }"
                 : FRAGMENTS_8(sums), FRAGMENTS_8(sums + 8)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(kByRows)));
  }
}

#else
#include HOST_HOPPER_PTX
#endif
