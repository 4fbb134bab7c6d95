// Conversions, comparisons and exp2, where CUDA C++ would not give the exact instruction.
// Included through ptx.cuh.

// CuPy compiles with -ftz=true, under which casts, comparisons and fmaxf flush subnormals to zero.
// The next three functions keep subnormals, so that their results match numpy's.
__device__ inline double to_double(float value) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
  return wide;
}

// If one argument is NaN, returns the other.
__device__ inline float max_no_ftz(float a, float b) {
  float larger;
  asm("max.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ inline bool ge_no_ftz(float a, float b) {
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

// Rounds two values to the type of the unnamed argument and packs them, `low` in the low half.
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

// Each of the selector's four nibbles picks a byte of the two words, or with its top bit that
// byte's sign.
__device__ inline u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// For sm_89 and later.
__device__ inline u32 e4m3_pair_to_float16(u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

// Multiplies two pairs of the unnamed argument's type. Adding -0 changes nothing, and sm_80 has
// only the fused instruction for bfloat16.
__device__ inline u32 multiply_pairs(bfloat16, u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

__device__ inline u32 multiply_pairs(float16, u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline float fast_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}
