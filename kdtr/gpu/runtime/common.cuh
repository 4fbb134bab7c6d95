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

// An argument's integers, which may be int32 or int64. For int64 the launcher sets the address's
// lowest bit. An element outside int32's range reads as the nearest one inside it.
struct Ints {
  char* tagged;

  __device__ bool wide() const { return reinterpret_cast<u64>(tagged) & 1; }
  __device__ int* address() const { return reinterpret_cast<int*>(tagged - wide()); }
  __device__ explicit operator bool() const { return tagged; }
  __device__ Ints operator+(i64 count) const { return {tagged + count * (4 << wide())}; }

  // An element's low word and its high word, which is 0 for int32. Both loads go out together.
  __device__ int2 words(i64 index) const {
    const int* const at = (*this + index).address();
    return {at[0], wide() ? at[1] : 0};
  }

  __device__ int operator[](i64 index) const {
    const auto [low, high] = words(index);
    return wide() & (high != low >> 31) ? high >> 31 ^ kIntMax : low;
  }

  __device__ void store(i64 index, int value) const {
    int* const at = (*this + index).address();
    at[0] = value;
    if (wide()) at[1] = value >> 31;
  }
};

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline double minus_infinity() { return __longlong_as_double(0xfff0000000000000ull); }

__device__ inline int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

template <typename T>
__device__ inline T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

// Whether 0 <= index < count.
__device__ inline bool in_range(int index, int count) { return u32(index) < u32(count); }
