// The second half of top-k, a block to a row. The k best logits all lie in the k groups with the
// highest maxima, so only those are read again, and the few of their logits that reach the lowest
// of those maxima are sorted.
//
// Everything is compared by a key that holds the logit and then the token, so no two keys are
// equal. That makes the result exact for any distribution: however many logits tie, a threshold
// exists that lets just k of them through. Defined by the launcher: THREADS.

#include "logits/rows.cuh"

constexpr int kTokenBits = 24;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;
constexpr int kKeyBits = 32 + kTokenBits;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kCapacity = 2048;  // above the largest k and its slack
constexpr u32 kSignBit = 1u << 31;

// Higher is better, and never 0. NaN ranks as -inf, and -0.0 as 0.0.
__device__ inline u64 make_key(float logit, int token) {
  const u32 bits = __float_as_uint(logit == logit ? logit : -infinity());
  return u64(bits & kSignBit ? 0 - bits : bits | kSignBit) << kTokenBits | (kTokenMask - token);
}

__device__ inline int key_token(u64 key) { return kTokenMask - (key & kTokenMask); }

__device__ inline float key_logit(u64 key) {
  const u32 order = key >> kTokenBits;
  return __uint_as_float(order & kSignBit ? order ^ kSignBit : 0 - order);
}

struct List {
  u64 keys[kCapacity];
  int count;  // may pass the capacity, and then keys were lost
};

// `Keys` calls its argument with each of this thread's share of some keys. All of these functions
// are called by the whole block.
template <typename Keys>
__device__ inline void collect(Keys keys, u64 least, List& list) {
  __syncthreads();
  if (threadIdx.x == 0) list.count = 0;
  __syncthreads();
  keys([&](u64 key) {
    if (key < least) return;
    const int at = atomicAdd(&list.count, 1);
    if (at < kCapacity) list.keys[at] = key;
  });
  __syncthreads();
}

// A threshold that from `fewest` to `most` of the keys reach; there must be at least `fewest`.
// It is found a digit at a time from the top, and seldom needs more than two.
template <typename Keys>
__device__ inline u64 find_threshold(Keys keys, int fewest, int most) {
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
      int before = already_above + warp_running_sum(sum) - sum;
#pragma unroll
      for (int i = 0; i < kLaneDigits; before += counts[i++]) {
        if (before < fewest && before + counts[i] >= fewest) {
          chosen_digit = kDigits - 1 - (threadIdx.x * kLaneDigits + i);
          above = before;
          reaching = before + counts[i];
        }
      }
    }
    __syncthreads();
    threshold |= u64(chosen_digit) << shift;
    already_above = above;
    if (reaching <= most || shift == 0) return threshold;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    logits_topk_select(const Logits logits, const Summary* __restrict__ summaries,
                       const float* __restrict__ group_tops, int k,
                       float* __restrict__ top_log_probs, int* __restrict__ top_token_ids) {
  static_assert(THREADS >= kDigits);
  constexpr int kGroupRuns = kGroupSize / kRunSize;
  __shared__ List groups, tokens;
  __shared__ Summary whole;

  const i64 index = blockIdx.x;
  const Row row(logits, index);
  if (threadIdx.x >= THREADS - kWarpSize) {
    const Summary combined = combine(summaries + index * logits.spans, logits.spans, kLog2E);
    if (lane_index() == 0) whole = combined;
  }

  // A group's key names its last place, so that its best logit's key is at least as high.
  const int group_count = divide_up(row.vocabulary + row.shift, kGroupSize);
  const float* tops = group_tops + index * logits.spans * (kSpanSize / kGroupSize);
  const auto group_keys = [&](auto visit) {
    constexpr int kAtOnce = Vector<float>::kSize;
    for (int first = threadIdx.x * kAtOnce; first < group_count; first += THREADS * kAtOnce) {
      const Vector<float> some = load_vector(tops + first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < group_count)
          visit(make_key(some.at[i], (first + i + 1) * kGroupSize - 1 - row.shift));
      }
    }
  };
  const int most = k + k / 2;  // some slack usually spares the digits that split ties
  const u64 least = group_count >= k ? find_threshold(group_keys, k, most) : 0;
  collect(group_keys, least, groups);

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
  collect(token_keys, least, tokens);
  if (tokens.count > min(4 * k, kCapacity))
    collect(token_keys, find_threshold(token_keys, k, most), tokens);

  // Not logit - lse, which would round away small differences between large logits.
  const float log_weight = logf(whole.weight);
  for (int i = threadIdx.x; i < tokens.count; i += THREADS) {
    const u64 key = tokens.keys[i];
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < tokens.count; ++other) rank += tokens.keys[other] > key;
    if (rank >= k) continue;
    top_log_probs[index * k + rank] = (key_logit(key) - whole.top) - log_weight;
    top_token_ids[index * k + rank] = key_token(key);
  }
}
