// Warpgroup instructions: wgmma, the asynchronous tensor-core product, and setmaxnreg. The four
// warps of a warpgroup must execute each together.
// Included through async_ptx.cuh.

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

__device__ inline void wgmma_fence_operand(u32 (&a)[4]) {
  asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

// A wgmma sums over 32 bytes of each operand.
#define TYPES_bfloat16 "k16.f32.bf16.bf16 "
#define TYPES_float16 "k16.f32.f16.f16 "
#define TYPES_float8_e4m3fn "k32.f32.e4m3.e4m3 "
#define PASTE(a, b) a##b
#define WGMMA_TEXT(columns, add, type)                                                       \
  "{ .reg .pred add; setp.ne.b32 add, " add ", 0; wgmma.mma_async.sync.aligned.m64n" columns \
  PASTE(TYPES_, type)
// The registers of an accumulator with this many columns.
#define COLUMNS_8 "%0, %1, %2, %3"
#define COLUMNS_16 COLUMNS_8 ", %4, %5, %6, %7"
#define COLUMNS_24 COLUMNS_16 ", %8, %9, %10, %11"
#define COLUMNS_32 COLUMNS_24 ", %12, %13, %14, %15"
#define COLUMNS_40 COLUMNS_32 ", %16, %17, %18, %19"
#define COLUMNS_48 COLUMNS_40 ", %20, %21, %22, %23"
#define COLUMNS_56 COLUMNS_48 ", %24, %25, %26, %27"
#define COLUMNS_64 COLUMNS_56 ", %28, %29, %30, %31"
#define COLUMNS_72 COLUMNS_64 ", %32, %33, %34, %35"
#define COLUMNS_80 COLUMNS_72 ", %36, %37, %38, %39"
#define COLUMNS_88 COLUMNS_80 ", %40, %41, %42, %43"
#define COLUMNS_96 COLUMNS_88 ", %44, %45, %46, %47"
#define COLUMNS_104 COLUMNS_96 ", %48, %49, %50, %51"
#define COLUMNS_112 COLUMNS_104 ", %52, %53, %54, %55"
#define COLUMNS_120 COLUMNS_112 ", %56, %57, %58, %59"
#define COLUMNS_128 COLUMNS_120 ", %60, %61, %62, %63"
#define COLUMNS_136 COLUMNS_128 ", %64, %65, %66, %67"
#define COLUMNS_256                                                                            \
  COLUMNS_136                                                                                  \
  ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, "    \
  "%85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, "    \
  "%102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, " \
  "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FRAGMENT(f) "+f"((f)[0][0]), "+f"((f)[0][1]), "+f"((f)[0][2]), "+f"((f)[0][3])
#define FRAGMENTS_4(f) FRAGMENT(f), FRAGMENT(f + 1), FRAGMENT(f + 2), FRAGMENT(f + 3)
#define FRAGMENTS_8(f) FRAGMENTS_4(f), FRAGMENTS_4(f + 4)

// For one warpgroup: acc [64 x columns] = a [64 x k] b [k x columns], plus the old acc if `add`.
// `a` is in registers or a shared-memory descriptor, and `b` is a descriptor. B is stored K-major,
// as keys are in Q K^T, or with `kTransB` N-major, as values are in P V.
//
// These have WGMMA_COLUMNS columns, up to 136, and the unnamed argument selects the input type. An
// asm statement has a fixed number of operands, so spare accumulators fill up the list, and the
// instruction names only the real ones.
#define COLUMNS(count) PASTE(COLUMNS_, count)
#define DEFINE_WGMMA(Type, Left, left_text, transposes, ...)                                 \
  template <bool kTransB, int kFragments>                                                    \
  __device__ inline void wgmma(Type, float (&acc)[kFragments][4], Left a, u64 b, bool add) { \
    static_assert(8 * kFragments == WGMMA_COLUMNS);                                          \
    float all[17][4] = {};                                                                   \
    memcpy(all, acc, sizeof acc);                                                            \
    asm volatile(WGMMA_TEXT(EXPANDED_TEXT(WGMMA_COLUMNS), "%69", Type) "{" COLUMNS(          \
                     WGMMA_COLUMNS) "}, " left_text ", %68, add, 1, 1" transposes "; }"      \
                 : FRAGMENTS_8(all), FRAGMENTS_8(all + 8), FRAGMENT(all + 16)                \
                 : "l"(b), "r"(int(add)), "n"(int(kTransB)), __VA_ARGS__);                   \
    memcpy(acc, all, sizeof acc);                                                            \
  }
#define DEFINE_WGMMAS(Type, trans_a, trans_b)                                                      \
  DEFINE_WGMMA(Type, u64, "%71", trans_a trans_b, "l"(a))                                          \
  DEFINE_WGMMA(Type, const u32*, "{%71, %72, %73, %74}", trans_b, "r"(a[0]), "r"(a[1]), "r"(a[2]), \
               "r"(a[3]))
#ifdef WGMMA_COLUMNS
DEFINE_WGMMAS(bfloat16, ", 0", ", %70")
DEFINE_WGMMAS(float16, ", 0", ", %70")
DEFINE_WGMMAS(float8_e4m3fn, "", "")
#endif

// The same for P V, with ELEMENT as the type: P in registers and 64 or 128 channels.
template <int kColumns>
__device__ inline void wgmma_values(float (*acc)[4], const u32 (&a)[4], u64 b) {
  if constexpr (kColumns == 64) {
    asm volatile(WGMMA_TEXT("64", "1", ELEMENT) "{" COLUMNS_64
                                                "}, {%32, %33, %34, %35}, %36, add, 1, 1, 1; }"
                 : FRAGMENTS_8(acc)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  } else {
    static_assert(kColumns == 128);
    asm volatile(WGMMA_TEXT("128", "1", ELEMENT) "{" COLUMNS_128
                                                 "}, {%64, %65, %66, %67}, %68, add, 1, 1, 1; }"
                 : FRAGMENTS_8(acc), FRAGMENTS_8(acc + 8)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  }
}

// Or P in shared memory and 256 channels.
template <int kColumns>
__device__ inline void wgmma_values(float (*acc)[4], u64 a, u64 b) {
  static_assert(kColumns == 256);
  asm volatile(WGMMA_TEXT("256", "1", ELEMENT) "{" COLUMNS_256 "}, %128, %129, add, 1, 1, 0, 1; }"
               : FRAGMENTS_8(acc), FRAGMENTS_8(acc + 8), FRAGMENTS_8(acc + 16),
                 FRAGMENTS_8(acc + 24)
               : "l"(a), "l"(b));
}

// A wgmma of 8 columns, with `b` K-major. With `kTransA`, `a` is stored M-major.
template <typename T, bool kTransA>
__device__ inline void narrow_wgmma(float (&acc)[4], u64 a, u64 b, bool add) {
  if constexpr (sizeof(T) == 1) {
    asm volatile(WGMMA_TEXT("8", "%6", float8_e4m3fn) "{" COLUMNS_8 "}, %4, %5, add, 1, 1; }"
                 : FRAGMENT(&acc)
                 : "l"(a), "l"(b), "r"(int(add)));
  } else {
    asm volatile(WGMMA_TEXT("8", "%6", ELEMENT) "{" COLUMNS_8 "}, %4, %5, add, 1, 1, %7, 0; }"
                 : FRAGMENT(&acc)
                 : "l"(a), "l"(b), "r"(int(add)), "n"(int(kTransA)));
  }
}
