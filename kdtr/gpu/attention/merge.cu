// Combines the partial results of units that several teams shared (see schedule.cuh).
//
// The grid is [member, border between two teams, slice]. A unit that n borders cut has n + 1 parts,
// and each border merges an n-th of its rows, so every block has about the same amount to read.
// A thread merges sixteen bytes of one row.

#include "attention/schedule.cuh"

constexpr int kRowVectors = VALUE_SIZE / Vector<Element>::kSize;
constexpr int kPartsAtOnce = 8;  // loads in flight for each thread

struct Merged {
  float top = -infinity(), weight = 0.0f, sum[Vector<Element>::kSize] = {};

  __device__ void add(const float (&lse)[kPartsAtOnce],
                      const Vector<Element> (&part)[kPartsAtOnce]) {
    float new_top = top;
#pragma unroll
    for (float each : lse) new_top = max(new_top, each);
    const float shift = softmax_shift(new_top), kept = fast_exp2(top - shift);
    top = new_top;
    weight *= kept;
#pragma unroll
    for (float& each : sum) each *= kept;
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const float share = fast_exp2(lse[i] - shift);
      weight += share;
#pragma unroll
      for (int c = 0; c < Vector<Element>::kSize; ++c) sum[c] += share * to_float(part[i].at[c]);
    }
  }

  __device__ Vector<u32> output() const {
    const float factor = reciprocal_or_zero(weight);
    Vector<u32> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs.at[i] = pack(Element{}, sum[2 * i] * factor, sum[2 * i + 1] * factor);
    }
    return pairs;
  }
};

extern "C" __global__ void attention_merge(const Problem p, const Teams teams) {
  const int member = blockIdx.x, border = blockIdx.y + 1;
  const Line line(p, teams);
  const int position = border * line.stretch;
  if (position >= line.length) return;
  const Unit unit = unit_at(p, teams, position);
  if (position == unit.start || position >= unit.start + unit.tiles) return;

  const int first_team = unit.start / line.stretch;
  const int last_team = (unit.start + unit.tiles - 1) / line.stretch;
  const int first_row = unit.first_row(teams, member);
  const int vectors = clamp(p.rows() - first_row, 0, TILE_ROWS) * kRowVectors;
  const int share = divide_up(vectors, last_team - first_team);
  const int begin = (border - first_team - 1) * share, end = min(begin + share, vectors);

  const auto* partials = reinterpret_cast<const Vector<Element>*>(teams.partial_output);
  for (int i = begin + blockIdx.z * blockDim.x + threadIdx.x; i < end;
       i += gridDim.z * blockDim.x) {
    const int tile_row = i / kRowVectors, column = i % kRowVectors;
    Merged merged;
    for (int first = first_team; first <= last_team; first += kPartsAtOnce) {
      float lse[kPartsAtOnce];
      Vector<Element> part[kPartsAtOnce] = {};
#pragma unroll
      for (int j = 0; j < kPartsAtOnce; ++j) {
        const int team = first + j;
        const int row = teams.partial_row(team, team == first_team, member, tile_row);
        lse[j] = team <= last_team ? teams.partial_lse[row] : -infinity();
        if (team <= last_team) part[j] = partials[row * kRowVectors + column];
      }
      merged.add(lse, part);
    }
    const i64 row = p.output_row(unit.request.index, unit.kv_head(teams), first_row + tile_row);
    reinterpret_cast<Vector<u32>*>(p.output)[row * kRowVectors + column] = merged.output();
    if (column == 0) p.lse[row] = (merged.top + log2f(merged.weight)) * kLn2;
  }
}
