// Warpgroup instructions: wgmma, the asynchronous tensor-core product, and setmaxnreg. The four
// warps of a warpgroup must execute each together.
// Included through hopper_ptx.cuh.

// Under warp specialization, these move registers from one warpgroup to another: each sets the
// caller's registers per thread to `kCount`.
template <int kCount>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The reverse of ldmatrix, by which a warp puts an operand of a wgmma in shared memory.
__device__ inline void stmatrix(u32 row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// A group of wgmmas is issued between `wgmma_fence` and `wgmma_commit`, and runs asynchronously.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most this many of the most recently committed groups are still running.
template <int kPendingGroups>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// Keeps the compiler from moving a use of the accumulator across a wgmma's issue or its wait.
template <int kFragments>
__device__ inline void wgmma_fence_operand(float (&acc)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kFragments; ++i) asm volatile("" : "+f"(acc[i / 4][i % 4])::"memory");
}

#define TYPES_bfloat16 ".f32.bf16.bf16 "
#define TYPES_float16 ".f32.f16.f16 "
#define PASTE(a, b) a##b
#define TYPES(element) PASTE(TYPES_, element)
#define WGMMA(columns, add)                                                                  \
  "{ .reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" columns \
  "k16" TYPES(ELEMENT)
#define ACC_0_TO_31                                                                  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ACC_0_TO_63                                                                         \
  ACC_0_TO_31                                                                               \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define ACC_0_TO_127                                                                        \
  ACC_0_TO_63                                                                               \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, " \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, "   \
  "%98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "      \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, "    \
  "%126, %127"
#define FRAGMENT(f) "+f"((f)[0][0]), "+f"((f)[0][1]), "+f"((f)[0][2]), "+f"((f)[0][3])
#define FRAGMENTS_4(f) FRAGMENT(f), FRAGMENT(f + 1), FRAGMENT(f + 2), FRAGMENT(f + 3)
#define FRAGMENTS_8(f) FRAGMENTS_4(f), FRAGMENTS_4(f + 4)

// For one warpgroup: acc [64 x kColumns] = a [64 x 16] b [16 x kColumns], plus the old acc if
// `add`. `a` is in registers, and `b` is a shared-memory descriptor. B is stored K-major, as
// keys are in Q K^T, or with `kTransB` N-major, as values are in P V.
template <int kColumns, bool kTransB>
__device__ inline void wgmma(float (*acc)[4], const u32 (&a)[4], u64 b, bool add) {
  if constexpr (kColumns == 64) {
    asm volatile(
        WGMMA("64", "%37") "{" ACC_0_TO_31 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
        : FRAGMENTS_8(acc)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(kTransB)));
  } else {
    static_assert(kColumns == 128);
    asm volatile(
        WGMMA("128", "%69") "{" ACC_0_TO_63 "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70; }"
        : FRAGMENTS_8(acc), FRAGMENTS_8(acc + 8)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(kTransB)));
  }
}

// The same, with `a` as a shared-memory descriptor too.
template <int kColumns, bool kTransB>
__device__ inline void wgmma(float (*acc)[4], u64 a, u64 b, bool add) {
  if constexpr (kColumns == 64) {
    asm volatile(WGMMA("64", "%34") "{" ACC_0_TO_31 "}, %32, %33, add, 1, 1, 0, %35; }"
                 : FRAGMENTS_8(acc)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransB)));
  } else if constexpr (kColumns == 256) {
    asm volatile(WGMMA("256", "%130") "{" ACC_0_TO_127 "}, %128, %129, add, 1, 1, 0, %131; }"
                 : FRAGMENTS_8(acc), FRAGMENTS_8(acc + 8), FRAGMENTS_8(acc + 16),
                   FRAGMENTS_8(acc + 24)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransB)));
  } else {
    static_assert(kColumns == 128);
    asm volatile(WGMMA("128", "%66") "{" ACC_0_TO_63 "}, %64, %65, add, 1, 1, 0, %67; }"
                 : FRAGMENTS_8(acc), FRAGMENTS_8(acc + 8)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransB)));
  }
}

// The same for 8 columns, with `b` K-major. With `kTransA`, `a` is stored M-major.
template <bool kTransA>
__device__ inline void narrow_wgmma(float (&acc)[4], u64 a, u64 b, bool add) {
  asm volatile(WGMMA("8", "%6") "{%0, %1, %2, %3}, %4, %5, add, 1, 1, %7, 0; }"
               : FRAGMENT(&acc)
               : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransA)));
}
