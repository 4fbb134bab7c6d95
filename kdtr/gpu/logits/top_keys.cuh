// Ranks a row's logits in one CTA's shared memory. A key is a logit and then its token, so no two
// are equal, and some threshold passes exactly k of them however many logits tie.
//
// A histogram of the distance from the row max usually finds a threshold, or sorts, in one pass.
// Where too many keys share a bucket, a radix select finds the threshold instead.
// Defined by the launcher: THREADS.
#pragma once

#include "runtime/warp.cuh"

constexpr int kTokenBits = 24;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;
constexpr int kKeyBits = 32 + kTokenBits;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kBuckets = 1024, kFiniteBuckets = 896;
constexpr u32 kSignBit = 1u << 31;

// Bits that sort as an unsigned integer, as the logit does. NaN ranks as -inf, and -0.0 as 0.0.
__device__ inline u32 to_ordered(float logit) {
  const u32 bits = __float_as_uint(logit == logit ? logit : -infinity());
  return bits & kSignBit ? 0 - bits : bits | kSignBit;
}

__device__ inline float from_ordered(u32 order) {
  return __uint_as_float(order & kSignBit ? order ^ kSignBit : 0 - order);
}

__device__ inline u64 make_key(float logit, int token) {
  return u64(to_ordered(logit)) << kTokenBits | (kTokenMask - token);
}

__device__ inline int key_token(u64 key) { return kTokenMask - (key & kTokenMask); }
__device__ inline float key_logit(u64 key) { return from_ordered(key >> kTokenBits); }

// Buckets widen with the distance from the row max: there are 128 to each doubling.
__device__ inline int finite_bucket(float logit, float row_max) {
  const u32 distance = __float_as_uint(row_max - logit + 1.0f) - __float_as_uint(1.0f);
  return min(distance >> 16, u32(kFiniteBuckets - 1));
}

// A better key never has a later bucket. A masked token must be one of the first 1,024.
__device__ inline int bucket_of(u64 key, float row_max) {
  const float logit = key_logit(key);
  return logit > -infinity() ? finite_bucket(logit, row_max) : kFiniteBuckets + key_token(key) / 8;
}

// Returns a threshold that between `min_count` and `max_count` of the keys reach; there must be at
// least `min_count` keys. Each pass fixes one digit, from the most significant. `logits(visit)`
// must call `visit(logit, token)` with this thread's share. Called by the whole CTA.
template <typename Logits>
__device__ inline u64 radix_select(Logits logits, int min_count, int max_count) {
  constexpr int kLaneDigits = kDigits / kWarpSize;
  __shared__ int histogram[kDigits];
  __shared__ int chosen_digit, above, reaching;
  u64 threshold = 0;
  int already_above = 0;
  for (int shift = kKeyBits - kDigitBits;; shift -= kDigitBits) {
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
    logits([&](float logit, int token) {
      const u64 digit = (make_key(logit, token) ^ threshold) >> shift;
      if (digit < kDigits) atomicAdd(&histogram[kDigits - 1 - digit], 1);
    });
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      int counts[kLaneDigits], sum = 0;
#pragma unroll
      for (int i = 0; i < kLaneDigits; ++i)
        sum += counts[i] = histogram[threadIdx.x * kLaneDigits + i];
      int before = already_above + warp_inclusive_sum(sum) - sum;
#pragma unroll
      for (int i = 0; i < kLaneDigits; before += counts[i++]) {
        if (before < min_count && before + counts[i] >= min_count) {
          chosen_digit = kDigits - 1 - (threadIdx.x * kLaneDigits + i);
          above = before;
          reaching = before + counts[i];
        }
      }
    }
    __syncthreads();
    threshold |= u64(chosen_digit) << shift;
    already_above = above;
    if (reaching <= max_count || shift == 0) return threshold;
  }
}

// Each thread looks after one bucket.
struct Histogram {
  static_assert(THREADS == kBuckets);

  int buckets[kBuckets];
  int warp_counts[THREADS / kWarpSize];
  int last_bucket, reaching;  // the k-th key's bucket, or the last; the keys up to its end

  __device__ void clear() { buckets[threadIdx.x] = 0; }

  // Counts one more key, or after `accumulate` gives it a place in sorted order.
  __device__ int add(int bucket) { return atomicAdd(&buckets[bucket], 1); }

  // Turns the counts into the buckets' starts. Called by the whole CTA, after a __syncthreads.
  __device__ void accumulate(int k) {
    const int warp = threadIdx.x / kWarpSize, count = buckets[threadIdx.x];
    const int in_warp = warp_inclusive_sum(count);
    if (lane_index() == kWarpSize - 1) warp_counts[warp] = in_warp;
    __syncthreads();
    const int earlier = lane_index() < warp ? warp_counts[lane_index()] : 0;
    const int end = __reduce_add_sync(kAllLanes, earlier) + in_warp;
    buckets[threadIdx.x] = end - count;
    if (end - count < k && (end >= k || threadIdx.x == kBuckets - 1))
      last_bucket = threadIdx.x, reaching = end;
    __syncthreads();
  }
};
