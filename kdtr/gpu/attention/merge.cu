// Combines the partial results of units that several teams shared (see schedule.cuh).
//
// The grid is [member, border between two teams, slice]. A unit that n borders cut has n + 1 parts,
// and each border merges an n-th of its rows, so every block has about the same amount to read.
// The time is all latency, so a thread reads just four parts of sixteen bytes of a row, at once.
// Where there are more parts, several lanes share them and combine their results.
// Defined by the launcher: THREADS.

#include "attention/schedule.cuh"

constexpr int kVectorSize = Vector<Element>::kSize;
constexpr int kRowVectors = VALUE_SIZE / kVectorSize;
constexpr int kPartsAtOnce = 4;

struct Merged {
  float top = -infinity(), weight = 0.0f, sum[kVectorSize] = {};

  __device__ void raise_top(float new_top) {
    const float kept = fast_exp2(top - softmax_shift(new_top));
    top = new_top;
    weight *= kept;
#pragma unroll
    for (float& each : sum) each *= kept;
  }

  __device__ void add(const float (&lse)[kPartsAtOnce], const Vector<u32> (&parts)[kPartsAtOnce]) {
    raise_top(max(max(top, max(lse[0], lse[1])), max(lse[2], lse[3])));
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float share = fast_exp2(lse[i] - softmax_shift(top));
      weight += share;
#pragma unroll
      for (int c = 0; c < kVectorSize; ++c) {
        sum[c] += share * to_float(Element{u16(parts[i].at[c / 2] >> c % 2 * 16)});
      }
    }
  }

  // With the lanes that are a multiple of `distance` away.
  __device__ void combine(int distance) {
    const auto other = [](float value, int step) {
      return __shfl_xor_sync(kAllLanes, value, step);
    };
    float new_top = top;
    for (int step = distance; step < kWarpSize; step *= 2)
      new_top = max(new_top, other(new_top, step));
    raise_top(new_top);
    for (int step = distance; step < kWarpSize; step *= 2) {
      weight += other(weight, step);
#pragma unroll
      for (float& each : sum) each += other(each, step);
    }
  }

  __device__ uint4 output() const {
    const float factor = reciprocal_or_zero(weight);
    const auto pair = [&](int i) { return pack(Element{}, sum[i] * factor, sum[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    attention_merge(const Problem p, const Teams teams) {
  const int member = blockIdx.x, team = blockIdx.y + 1, lane = lane_index();
  wait_for_earlier_kernels();
  const Border border = teams.borders[team];
  const int cuts = border.last_team - border.first_team;
  if (cuts == 0) return;

  const int first_row = teams.first_row(border.unit, member);
  const int vectors = clamp(p.rows() - first_row, 0, TILE_ROWS) * kRowVectors;
  const int share = divide_up(vectors, 2 * cuts) * 2;  // whole 32-byte sectors
  const int begin = (team - border.first_team - 1) * share, end = min(begin + share, vectors);
  const int sharers_log = min(32 - __clz(cuts / kPartsAtOnce), 4);
  const int warp_vectors = kWarpSize >> sharers_log, sharer = lane >> (5 - sharers_log);

  const int warp = (blockIdx.z * THREADS + threadIdx.x) / kWarpSize,
            warps = gridDim.z * THREADS / kWarpSize;
  for (int start = begin + warp * warp_vectors; start < end; start += warps * warp_vectors) {
    const int vector = start + (lane & (warp_vectors - 1));
    const int tile_row = vector / kRowVectors, column = vector % kRowVectors;
    Merged merged;
    for (int first = sharer * kPartsAtOnce; first <= cuts && vector < end;
         first += kPartsAtOnce << sharers_log) {
      float lse[kPartsAtOnce];
      Vector<u32> parts[kPartsAtOnce];
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        const int part = min(first + i, cuts);  // past the end, the last is read again but weighs 0
        const int row = teams.partial_row(border.first_team + part, part == 0, member, tile_row);
        lse[i] = teams.partial_lse[row] - (first + i > cuts ? infinity() : 0.0f);
        parts[i] = load_vector(reinterpret_cast<const u32*>(
            teams.partial_output + row * VALUE_SIZE + column * kVectorSize));
      }
      merged.add(lse, parts);
    }
    merged.combine(warp_vectors);
    if (sharer > 0 || vector >= end) continue;
    const i64 row = p.output_row(border.request, teams.kv_head(border.unit), first_row + tile_row);
    reinterpret_cast<uint4*>(p.output)[row * kRowVectors + column] = merged.output();
    if (column == 0) p.lse[row] = (merged.top + log2f(merged.weight)) * kLn2;
  }
}
