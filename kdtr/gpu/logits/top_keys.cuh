// Finds the highest keys of a row, in one CTA's shared memory. A key is a logit and then its token,
// so no two are equal, and some threshold passes exactly k of them however many logits tie.
//
// A counting sort by distance from the row max usually does it in two passes over the keys. Where
// too many share the last bucket, a radix select finds a threshold within it first.
// Defined by the launcher: THREADS.
#pragma once

#include "runtime/warp.cuh"

constexpr int kTokenBits = 24;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;
constexpr int kKeyBits = 32 + kTokenBits;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kCapacity = 2048;  // twice the largest k
constexpr int kFiniteBuckets = 1024, kBuckets = 2 * kFiniteBuckets;
constexpr u32 kSignBit = 1u << 31;

// A key that sorts as an unsigned integer, higher being better. NaN ranks as -inf, and -0.0 as 0.0.
__device__ inline u64 make_key(float logit, int token) {
  const u32 bits = __float_as_uint(logit == logit ? logit : -infinity());
  return u64(bits & kSignBit ? 0 - bits : bits | kSignBit) << kTokenBits | (kTokenMask - token);
}

__device__ inline int key_token(u64 key) { return kTokenMask - (key & kTokenMask); }

__device__ inline float key_logit(u64 key) {
  const u32 order = key >> kTokenBits;
  return __uint_as_float(order & kSignBit ? order ^ kSignBit : 0 - order);
}

// A better key never has a later bucket. The finite buckets widen with the distance from the row
// max, 128 to each doubling. Masked tokens follow them in order, 64 to a bucket.
__device__ inline int bucket_of(float logit, int token, float row_max) {
  if (!(logit > -infinity())) return min(kFiniteBuckets + token / 64, kBuckets - 1);
  const u32 distance = __float_as_uint(row_max - logit + 1.0f) - __float_as_uint(1.0f);
  return min(distance >> 16, u32(kFiniteBuckets - 1));
}

// The keys that are still in question.
struct Cut {
  float row_max;
  int last_bucket = kBuckets - 1;
  u64 least_key = 0;

  // Calls `visit(key, bucket)` for them. `logits(f)` calls `f(logit, token)` for a thread's share.
  template <typename Logits, typename Visit>
  __device__ void for_each(Logits logits, Visit visit) const {
    logits([&](float logit, int token) {
      const int bucket = bucket_of(logit, token, row_max);
      if (bucket > last_bucket) return;
      const u64 key = make_key(logit, token);
      if (key >= least_key) visit(key, bucket);
    });
  }
};

// Returns a threshold that between `min_count` and `max_count` of the keys reach; there must be at
// least `min_count` keys. Each pass fixes one digit, from the most significant.
template <typename Logits>
__device__ inline u64 radix_select(Logits logits, Cut cut, int min_count, int max_count) {
  static_assert(THREADS >= kDigits);
  constexpr int kLaneDigits = kDigits / kWarpSize;
  __shared__ int histogram[kDigits];
  __shared__ int chosen_digit, above, reaching;
  u64 threshold = 0;
  int already_above = 0;
  for (int shift = kKeyBits - kDigitBits;; shift -= kDigitBits) {
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
    cut.for_each(logits, [&](u64 key, int) {
      const u64 digit = (key ^ threshold) >> shift;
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

// Every method is called by the whole CTA.
struct TopKeys {
  static constexpr int kThreadBuckets = kBuckets / THREADS;

  u64 keys[kCapacity];  // in order of their buckets
  int ends[kBuckets];   // of each bucket in `keys`
  int warp_counts[THREADS / kWarpSize];
  int count, last_bucket;

  // Must precede `select`, with a __syncthreads between.
  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kThreadBuckets; ++i) ends[threadIdx.x * kThreadBuckets + i] = 0;
  }

  // Lists the best `k` of the keys that `cut` passes, and perhaps more. Narrows `cut` to the list.
  template <typename Logits>
  __device__ void select(Logits logits, int k, Cut& cut) {
    for (const int most = min(2 * k + 128, kCapacity);;) {
      cut.for_each(logits, [&](u64, int bucket) { atomicAdd(&ends[bucket], 1); });
      find_starts(k);
      cut.last_bucket = last_bucket;
      if (count <= most) break;
      clear();
      cut.least_key = max(cut.least_key, radix_select(logits, cut, k, k + k / 2));
    }
    cut.for_each(logits, [&](u64 key, int bucket) { keys[atomicAdd(&ends[bucket], 1)] = key; });
    __syncthreads();
  }

  // How many listed keys are better than this one.
  __device__ int rank(u64 key, float row_max) const {
    const int bucket = bucket_of(key_logit(key), key_token(key), row_max);
    const int start = bucket ? ends[bucket - 1] : 0, end = ends[bucket];
    int better = start;
#pragma unroll 8
    for (int i = start; i < end; ++i) better += keys[i] > key;
    return better;
  }

 private:
  // Turns the buckets' counts into their starts, and finds the bucket of the k-th key.
  __device__ void find_starts(int k) {
    const int warp = threadIdx.x / kWarpSize, first = threadIdx.x * kThreadBuckets;
    int counts[kThreadBuckets], sum = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kThreadBuckets; ++i) sum += counts[i] = ends[first + i];
    const int in_warp = warp_inclusive_sum(sum);
    if (lane_index() == kWarpSize - 1) warp_counts[warp] = in_warp;
    __syncthreads();
    const int earlier = lane_index() < warp ? warp_counts[lane_index()] : 0;
    int start = __reduce_add_sync(kAllLanes, earlier) + in_warp - sum;
#pragma unroll
    for (int i = 0; i < kThreadBuckets; start += counts[i++]) {
      ends[first + i] = start;
      if (start < k && start + counts[i] >= k) last_bucket = first + i, count = start + counts[i];
    }
    __syncthreads();
  }
};
