// The second kernel of `draft_topk`. One CTA takes a row, so that its radix select can use a
// histogram in shared memory. The k best logits all lie in the k groups with the highest maxima, so
// only those groups are read again. The few of their logits that reach the lowest of those maxima
// are then sorted.
//
// Comparisons use a key made of the logit and then the token, so no two keys are equal. That makes
// the result exact for any distribution: however many logits tie, some threshold passes exactly k.
// Defined by the launcher: THREADS.

#include "logits/rows.cuh"

constexpr int kTokenBits = 24;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;
constexpr int kKeyBits = 32 + kTokenBits;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kCapacity = 2048;  // more than 1.5 times the largest k
constexpr u32 kSignBit = 1u << 31;

// A key that sorts as an unsigned integer, higher being better. It is never 0. NaN ranks as -inf,
// and -0.0 as 0.0.
__device__ inline u64 make_key(float logit, int token) {
  const u32 bits = __float_as_uint(logit == logit ? logit : -infinity());
  return u64(bits & kSignBit ? 0 - bits : bits | kSignBit) << kTokenBits | (kTokenMask - token);
}

__device__ inline int key_token(u64 key) { return kTokenMask - (key & kTokenMask); }

__device__ inline float key_logit(u64 key) {
  const u32 order = key >> kTokenBits;
  return __uint_as_float(order & kSignBit ? order ^ kSignBit : 0 - order);
}

struct KeyList {
  u64 keys[kCapacity];
  int count;  // if it exceeds kCapacity, the keys past that were dropped
};

// Lists the keys that reach `threshold`. `keys(visit)` must call `visit` with each of this thread's
// keys. Called by the whole CTA.
template <typename Keys>
__device__ inline void collect(Keys keys, u64 threshold, KeyList& list) {
  __syncthreads();
  if (threadIdx.x == 0) list.count = 0;
  __syncthreads();
  keys([&](u64 key) {
    if (key < threshold) return;
    const int at = atomicAdd(&list.count, 1);
    if (at < kCapacity) list.keys[at] = key;
  });
  __syncthreads();
}

// Returns a threshold that between `min_count` and `max_count` of the keys reach; there must be at
// least `min_count` keys. Each pass fixes one digit, from the most significant, and two passes are
// usually enough. Called by the whole CTA.
template <typename Keys>
__device__ inline u64 radix_select(Keys keys, int min_count, int max_count) {
  constexpr int kLaneDigits = kDigits / kWarpSize;
  __shared__ int histogram[kDigits];
  __shared__ int chosen_digit, above, reaching;
  u64 threshold = 0;
  int already_above = 0;
  for (int shift = kKeyBits - kDigitBits;; shift -= kDigitBits) {
    if (threadIdx.x < kDigits) histogram[threadIdx.x] = 0;
    __syncthreads();
    keys([&](u64 key) {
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

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    logits_topk_select(const Logits logits, const SoftmaxStats* __restrict__ span_stats,
                       const float* __restrict__ group_maxima, int k,
                       float* __restrict__ top_log_probs, int* __restrict__ top_token_ids) {
  static_assert(THREADS >= kDigits);
  constexpr int kGroupRuns = kGroupSize / kRunSize;
  __shared__ KeyList groups, tokens;
  __shared__ SoftmaxStats row_stats;

  const i64 index = blockIdx.x;
  const LogitRow row(logits, index);
  if (threadIdx.x >= THREADS - kWarpSize) {
    const SoftmaxStats combined = combine(span_stats + index * logits.spans, logits.spans, kLog2E);
    if (lane_index() == 0) row_stats = combined;
  }

  // A group's key uses its last token, so that the key of its best logit is at least as high.
  const int group_count = ceil_div(row.vocabulary + row.shift, kGroupSize);
  const float* maxima = group_maxima + index * logits.spans * (kSpanSize / kGroupSize);
  const auto group_keys = [&](auto visit) {
    constexpr int kAtOnce = Vector<float>::kSize;
    for (int first = threadIdx.x * kAtOnce; first < group_count; first += THREADS * kAtOnce) {
      const Vector<float> some = load_vector(maxima + first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < group_count)
          visit(make_key(some.at[i], (first + i + 1) * kGroupSize - 1 - row.shift));
      }
    }
  };
  const int max_count = k + k / 2;  // the slack usually saves the passes that break ties
  const u64 threshold = group_count >= k ? radix_select(group_keys, k, max_count) : 0;
  collect(group_keys, threshold, groups);

  const auto token_keys = [&](auto visit) {
    for (int i = threadIdx.x; i < groups.count * kGroupRuns; i += THREADS) {
      const int first =
          key_token(groups.keys[i / kGroupRuns]) + 1 - kGroupSize + i % kGroupRuns * kRunSize;
      float run[1][kRunSize];
      row.load(first, 0, run);
#pragma unroll
      for (int j = 0; j < kRunSize; ++j) {
        if (in_range(first + j, row.vocabulary)) visit(make_key(run[0][j], first + j));
      }
    }
  };
  collect(token_keys, threshold, tokens);
  if (tokens.count > min(4 * k, kCapacity))
    collect(token_keys, radix_select(token_keys, k, max_count), tokens);

  // Not logit - lse, which would round away small differences between large logits.
  const float log_sum = logf(row_stats.exp_sum);
  for (int i = threadIdx.x; i < tokens.count; i += THREADS) {
    const u64 key = tokens.keys[i];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < tokens.count; ++other) rank += tokens.keys[other] > key;
    if (rank >= k) continue;
    top_log_probs[index * k + rank] = (key_logit(key) - row_stats.max_logit) - log_sum;
    top_token_ids[index * k + rank] = key_token(key);
  }
}
