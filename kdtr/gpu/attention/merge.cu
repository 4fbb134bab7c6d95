// The split-KV reduction: merges the partial results of work units that several CTA groups shared
// (see stream_k.cuh), weighting each by its lse.
//
// The grid is [rank in a CTA group, split boundary, slice]. A unit that n boundaries cut has n + 1
// parts, and each boundary's CTAs merge one n-th of its rows, so all CTAs read about the same
// amount. The kernel is latency-bound, so a thread takes only 16 bytes of a row, and loads them
// from several parts at once. With more parts, several lanes share a vector and reduce by shuffles.
// Defined by the launcher: THREADS.

#include "attention/stream_k.cuh"

constexpr int kVectorSize = kPieceChannels;
constexpr int kRowVectors = VALUE_SIZE / kVectorSize;
constexpr int kPartsAtOnce = 6;

struct MergedRow {
  float row_max = -infinity(), row_sum = 0.0f, acc[kVectorSize] = {};

  __device__ void raise_max(float new_max) {
    const float rescale = fast_exp2(row_max - softmax_shift(new_max));
    row_max = new_max;
    row_sum *= rescale;
#pragma unroll
    for (float& each : acc) each *= rescale;
  }

  __device__ void add(const float (&lse)[kPartsAtOnce], const OutputPiece (&parts)[kPartsAtOnce]) {
    float new_max = row_max;
#pragma unroll
    for (float each : lse) new_max = max(new_max, each);
    raise_max(new_max);
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float weight = fast_exp2(lse[i] - softmax_shift(row_max));
      row_sum += weight;
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c)
        acc[c] += weight * to_float(Element{u16(parts[i].pairs[c / 2] >> c % 2 * 16)});
    }
  }

  // Reduces over the lanes whose indices differ by a multiple of `distance`.
  __device__ void combine(int distance) {
    const auto other = [](float value, int step) {
      return __shfl_xor_sync(kAllLanes, value, step);
    };
    float new_max = row_max;
    for (int step = distance; step < kWarpSize; step *= 2)
      new_max = max(new_max, other(new_max, step));
    raise_max(new_max);
    for (int step = distance; step < kWarpSize; step *= 2) {
      row_sum += other(row_sum, step);
#pragma unroll
      for (float& each : acc) each += other(each, step);
    }
  }

  __device__ OutputPiece output() const {
    const float factor = reciprocal_or_zero(row_sum);
    OutputPiece piece;
#pragma unroll
    for (int c = 0; c < kVectorSize; c += 2)
      piece.pairs[c / 2] = pack(Element{}, acc[c] * factor, acc[c + 1] * factor);
    return piece;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    attention_merge(const AttentionParams p, const StreamK sk) {
  const int cta_rank = blockIdx.x, cta_group = blockIdx.y + 1, lane = lane_index();
  pdl_wait();
  const SplitBoundary boundary = sk.boundaries[cta_group];
  const int cuts = boundary.last_group - boundary.first_group;
  if (cuts == 0) return;

  const int first_row = sk.first_row(boundary.unit, cta_rank);
  const int vectors = clamp(p.rows() - first_row, 0, TILE_ROWS) * kRowVectors;
  const int share = ceil_div(vectors, 2 * cuts) * 2;  // whole 32-byte sectors
  const int begin = (cta_group - boundary.first_group - 1) * share,
            end = min(begin + share, vectors);
  const int log2_sharers = min(32 - __clz(cuts / kPartsAtOnce), 4);
  const int warp_vectors = kWarpSize >> log2_sharers, sharer = lane >> (5 - log2_sharers);

  const int warp = (blockIdx.z * THREADS + threadIdx.x) / kWarpSize,
            warps = gridDim.z * THREADS / kWarpSize;
  for (int start = begin + warp * warp_vectors; start < end; start += warps * warp_vectors) {
    const int vector = start + (lane & (warp_vectors - 1));
    const int tile_row = vector / kRowVectors, column = vector % kRowVectors;
    MergedRow merged;
    for (int first = sharer; first <= cuts && vector < end; first += kPartsAtOnce << log2_sharers) {
      float lse[kPartsAtOnce];
      OutputPiece parts[kPartsAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const int part = first + (i << log2_sharers);
        lse[i] = -infinity();
        if (part > cuts) continue;
        const int row = sk.partial_row(boundary.first_group + part, part == 0, cta_rank, tile_row);
        lse[i] = sk.partial_lse[row];
        parts[i] =
            reinterpret_cast<const OutputPiece*>(sk.partial_output)[row * kRowVectors + column];
      }
      merged.add(lse, parts);
    }
    merged.combine(warp_vectors);
    if (sharer > 0 || vector >= end) continue;
    const i64 row = p.output_row(boundary.request, sk.kv_head(boundary.unit), first_row + tile_row);
    reinterpret_cast<OutputPiece*>(p.output)[row * kRowVectors + column] = merged.output();
    if (column == 0) p.lse[row] = (merged.row_max + log2f(merged.row_sum)) * kLn2;
  }
}
