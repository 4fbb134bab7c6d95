// The second kernel of `draft_topk`. One CTA takes a row, so that it can sort in shared memory. The
// k best finite logits all lie in the k groups with the highest maxima, so only those groups are
// read again, and only their logits that reach the lowest of those maxima are sorted. A masked
// token can be among the best only if it is one of the first k.

#include "logits/rows.cuh"
#include "logits/top_keys.cuh"

constexpr int kGroupRuns = kGroupSize<float> / kRunSize;
constexpr int kCapacity = 2048;            // twice the largest k
constexpr u32 kLowestFinite = 0x00800001;  // as `to_ordered` gives it

struct SharedStorage {
  Histogram group_histogram, token_histogram;
  union {
    int group_starts[kCapacity];
    u64 sorted[kCapacity];
  };
  u64 keys[kCapacity];  // if `key_count` exceeds kCapacity, the keys past that were dropped
  int group_count, key_count;
  u32 row_max, least_logit;  // as ordered bits
  float exp_sum;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    logits_topk_select(const Logits logits, const SoftmaxStats* span_stats,
                       const float* group_maxima, int k, float* __restrict__ top_log_probs,
                       int* __restrict__ top_token_ids) {
  __shared__ SharedStorage shared;
  const i64 index = blockIdx.x;
  const LogitRow row(logits, index);
  const int all_groups = logits.spans * kSpanGroups<float>, most = min(2 * k + 128, kCapacity);
  const float* maxima = group_maxima + index * all_groups;
  shared.group_histogram.clear(), shared.token_histogram.clear();
  if (threadIdx.x == 0) {
    shared.group_count = shared.key_count = 0;
    shared.row_max = 0, shared.least_logit = ~0u;
  }
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  // A group's key uses its last token, so that the key of its best logit is at least as high.
  const auto groups = [&](auto visit) {
    constexpr int kAtOnce = Vector<float>::kSize;
    for (int first = threadIdx.x * kAtOnce; first < all_groups; first += THREADS * kAtOnce) {
      const Vector<float> some = load_vector(maxima + first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (some.at[i] > -infinity())
          visit(some.at[i], (first + i + 1) * kGroupSize<float> - 1 - row.shift);
      }
    }
  };
  float best = -infinity();
  groups([&](float logit, int) { best = max_no_ftz(best, logit); });
  const u32 warp_best = __reduce_max_sync(kAllLanes, to_ordered(best));
  if (lane_index() == 0) atomicMax(&shared.row_max, warp_best);
  __syncthreads();
  const float row_max = from_ordered(shared.row_max);

  groups([&](float logit, int) { shared.group_histogram.add(finite_bucket(logit, row_max)); });
  __syncthreads();
  shared.group_histogram.accumulate(k);
  const int last_bucket = shared.group_histogram.last_bucket;
  const bool few_groups = shared.group_histogram.reaching < k;
  u64 threshold = shared.group_histogram.reaching > most ? radix_select(groups, k, k + k / 2) : 0;
  groups([&](float logit, int last_token) {
    if (finite_bucket(logit, row_max) > last_bucket || make_key(logit, last_token) < threshold)
      return;
    shared.group_starts[atomicAdd(&shared.group_count, 1)] = last_token + 1 - kGroupSize<float>;
    atomicMin(&shared.least_logit, to_ordered(logit));
  });
  __syncthreads();

  const float least = from_ordered(few_groups ? kLowestFinite : shared.least_logit);
  const auto tokens = [&](auto visit) {
    for (int i = threadIdx.x; i < shared.group_count * kGroupRuns; i += THREADS) {
      const int first = shared.group_starts[i / kGroupRuns] + i % kGroupRuns * kRunSize;
      float run[1][kRunSize];
      row.load(first, 0, run);
      // Few logits pass, so a loop over just those diverges less than a branch for each.
      u32 passing = 0;
#pragma unroll
      for (int j = 0; j < kRunSize; ++j) passing |= ge_no_ftz(run[0][j], least) << j;
      for (; passing; passing &= passing - 1) {
        const int token = first + __ffs(passing) - 1;
        visit(to_float(row.data[token]), token);
      }
    }
    if (few_groups && threadIdx.x < k && !(row.at(threadIdx.x) > -infinity()))
      visit(-infinity(), threadIdx.x);
  };
  if (threadIdx.x >= THREADS - kWarpSize) {  // the warp that is likeliest to have no run
    const SoftmaxStats combined = combine(span_stats + index * logits.spans, logits.spans, kLog2E);
    if (lane_index() == 0) shared.exp_sum = combined.exp_sum;
  }
  for (;;) {
    tokens([&](float logit, int token) {
      const u64 key = make_key(logit, token);
      if (key < threshold) return;
      const int at = atomicAdd(&shared.key_count, 1);
      if (at < kCapacity) shared.keys[at] = key;
      shared.token_histogram.add(bucket_of(key, row_max));
    });
    __syncthreads();
    if (shared.key_count <= min(2 * most, kCapacity)) break;
    threshold = radix_select(tokens, k, k + k / 2);
    shared.token_histogram.clear();
    if (threadIdx.x == 0) shared.key_count = 0;
    __syncthreads();
  }

  // A counting sort by bucket leaves each key only its own bucket to be compared with.
  Histogram& histogram = shared.token_histogram;
  histogram.accumulate(k);
  for (int i = threadIdx.x; i < shared.key_count; i += THREADS)
    shared.sorted[histogram.add(bucket_of(shared.keys[i], row_max))] = shared.keys[i];
  __syncthreads();
  // Not logit - lse, which would round away small differences between large logits.
  const float log_sum = logf(shared.exp_sum);
  for (int i = threadIdx.x; i < histogram.reaching; i += THREADS) {
    const u64 key = shared.sorted[i];
    const int bucket = bucket_of(key, row_max), end = histogram.buckets[bucket];
    int rank = bucket ? histogram.buckets[bucket - 1] : 0;
#pragma unroll 8
    for (int other = rank; other < end; ++other) rank += shared.sorted[other] > key;
    if (rank >= k) continue;
    top_log_probs[index * k + rank] = (key_logit(key) - row_max) - log_sum;
    top_token_ids[index * k + rank] = key_token(key);
  }
}
