// The second kernel of `draft_topk`. One CTA takes a row, so that it can sort in shared memory. The
// k best logits all lie in the k groups with the highest maxima, so only those groups are read
// again, and only their logits that reach the lowest of those maxima are sorted.

#include "logits/rows.cuh"
#include "logits/top_keys.cuh"

constexpr int kGroupRuns = kGroupSize / kRunSize;

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    logits_topk_select(const Logits logits, const SoftmaxStats* span_stats,
                       const float* group_maxima, int k, float* __restrict__ top_log_probs,
                       int* __restrict__ top_token_ids) {
  __shared__ TopKeys top;
  __shared__ int group_starts[kCapacity];
  __shared__ SoftmaxStats row_stats;

  const i64 index = blockIdx.x;
  const LogitRow row(logits, index);
  const int group_count = ceil_div(row.vocabulary + row.shift, kGroupSize);
  const float* maxima = group_maxima + index * logits.spans * (kSpanSize / kGroupSize);
  constexpr int kAtOnce = Vector<float>::kSize;
  const int first_group = threadIdx.x * kAtOnce;
  top.clear();
  pdl_wait();  // inputs are not __restrict__, because that would let their loads move above this
  pdl_launch_dependents();

  // Loaded first, so that its latency overlaps that of the row max.
  const Vector<float> first_maxima =
      load_vector(maxima + first_group * (first_group < group_count));
  if (threadIdx.x >= THREADS - kWarpSize) {
    const SoftmaxStats combined = combine(span_stats + index * logits.spans, logits.spans, kLog2E);
    if (lane_index() == 0) row_stats = combined;
  }
  __syncthreads();
  Cut cut{row_stats.max_logit};

  // A group's key uses its last token, so that the key of its best logit is at least as high.
  const auto groups = [&](auto visit) {
    for (int first = first_group; first < group_count; first += THREADS * kAtOnce) {
      const Vector<float> some = first == first_group ? first_maxima : load_vector(maxima + first);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < group_count)
          visit(some.at[i], (first + i + 1) * kGroupSize - 1 - row.shift);
      }
    }
  };
  top.select(groups, min(k, group_count), cut);
  if (group_count < k) cut = {cut.row_max};
  const int runs = top.count * kGroupRuns;
  for (int i = threadIdx.x; i < top.count; i += THREADS)
    group_starts[i] = key_token(top.keys[i]) + 1 - kGroupSize;
  top.clear();
  __syncthreads();

  const auto tokens = [&](auto visit) {
    for (int i = threadIdx.x; i < runs; i += THREADS) {
      const int first = group_starts[i / kGroupRuns] + i % kGroupRuns * kRunSize;
      float run[1][kRunSize];
      row.load(first, 0, run);
#pragma unroll
      for (int j = 0; j < kRunSize; ++j) {
        if (in_range(first + j, row.vocabulary)) visit(run[0][j], first + j);
      }
    }
  };
  top.select(tokens, k, cut);

  // Not logit - lse, which would round away small differences between large logits.
  const float log_sum = logf(row_stats.exp_sum);
  for (int i = threadIdx.x; i < top.count; i += THREADS) {
    const u64 key = top.keys[i];
    const int rank = top.rank(key, cut.row_max);
    if (rank >= k) continue;
    top_log_probs[index * k + rank] = (key_logit(key) - cut.row_max) - log_sum;
    top_token_ids[index * k + rank] = key_token(key);
  }
}
