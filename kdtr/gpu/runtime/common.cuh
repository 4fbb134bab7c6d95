// Types and constants for every kernel. NVRTC has no standard headers, and none is needed.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

[[maybe_unused]] constexpr int kWarpSize = 32;
[[maybe_unused]] constexpr u32 kAllLanes = 0xffffffffu;

[[maybe_unused]] constexpr int kIntMax = 0x7fffffff;
[[maybe_unused]] constexpr float kLog2E = 1.4426950408889634f;
[[maybe_unused]] constexpr float kLn2 = 0.6931471805599453f;

// The narrow floating-point types, stored as raw bits. ptx/ptx.cuh has their conversions.
template <typename Bits, int kExponentBits>
struct Narrow {
  static constexpr int kMantissaBits = 8 * sizeof(Bits) - 1 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  Bits bits;
};
using bfloat16 = Narrow<u16, 8>;
using float16 = Narrow<u16, 5>;
using float8_e4m3fn = Narrow<unsigned char, 4>;
using float8_e5m2 = Narrow<unsigned char, 5>;
using float32 = float;

// Sixteen bytes: the widest load or store that one instruction makes.
template <typename T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

// Loads as a uint4, because the compiler would split a copy of 16-bit members into several loads.
template <typename T>
__device__ inline Vector<T> load_vector(const T* from) {
  const uint4 bits = *reinterpret_cast<const uint4*>(from);
  Vector<T> vector;
  memcpy(&vector, &bits, sizeof bits);
  return vector;
}

// An element of `Ints` as it was loaded. Nothing waits for the load until it is taken as an int, so
// a kernel can start several loads together, or read ahead. An int64 outside int32's range counts
// as the nearest value inside it.
template <typename Int>
struct LoadedInt {
  Int value;

  __device__ operator int() const {
    return value == int(value) ? int(value) : value < 0 ? -kIntMax - 1 : kIntMax;
  }
};

// An argument's integers. They are null if it was left out.
template <typename Int>
struct Ints {
  using Loaded = LoadedInt<Int>;
  Int* data;

  __device__ explicit operator bool() const { return data; }
  __device__ Ints operator+(i64 count) const { return {data + count}; }
  __device__ int operator[](i64 index) const { return load(index); }
  __device__ Loaded load(i64 index) const { return {data[index]}; }
  __device__ Loaded load(i64 index, int otherwise) const {
    return {data ? data[index] : otherwise};
  }
};

template <bool kFirst, typename First, typename Second>
struct Choice {
  using Type = First;
};
template <typename First, typename Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, typename First, typename Second>
using Choose = typename Choice<kFirst, First, Second>::Type;

// Declares the integers of the argument `name`: int32, or int64 if the launcher defines
// INT64_<name> as 1. Choosing at run time would cost the small kernels up to a fifth of their time.
#define INTS(name) Ints<Choose<sizeof EXPANDED_TEXT(INT64_##name) == sizeof "1", i64, int>> name
#define EXPANDED_TEXT(macro) TEXT(macro)
#define TEXT(tokens) #tokens

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline double minus_infinity() { return __longlong_as_double(0xfff0000000000000ull); }

__device__ constexpr int ceil_div(int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
__device__ inline T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

// Whether 0 <= index < count.
__device__ inline bool in_range(int index, int count) { return u32(index) < u32(count); }
