// Warp-level tensor-core instructions: ldmatrix and mma.sync.
// Included through ptx.cuh.

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Each lane gives one row's address.
__device__ inline void ldmatrix(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

__device__ inline void ldmatrix_trans(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// The same for two matrices, whose addresses the first 16 lanes give.
__device__ inline void ldmatrix(u32 (&to)[2], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row));
}

__device__ inline void ldmatrix_trans(u32 (&to)[2], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row));
}

// For one warp: acc [16 x 8] += a [16 x k] b [k x 8], where k values take 32 bytes. The unnamed
// argument selects the input type. float8 needs sm_89.
#define DEFINE_MMA(Type, k, name)                                                       \
  __device__ inline void mma(Type, float (&acc)[4], const u32(&a)[4], u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k" k ".row.col.f32." name "." name                       \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                \
  }
DEFINE_MMA(bfloat16, "16", "bf16")
DEFINE_MMA(float16, "16", "f16")
DEFINE_MMA(float8_e4m3fn, "32", "e4m3")
