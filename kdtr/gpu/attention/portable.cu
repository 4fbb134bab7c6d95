// Tree attention with mma.sync, for sm_80 and later, within 99 KB of shared memory.
//
// A persistent CTA takes TILE_ROWS rows through its range of the keys (see stream_k.cuh). Rows come
// in blocks of 16, the height of one mma. With values of up to 256, a warp takes one block from the
// scores to the output, and keeps the probabilities in registers.
//
// A WIDE block, with values of 512, is too large for one warp's registers. So two warps each take
// half of its queries' channels, and one of them adds up the scores and runs the softmax. The
// probabilities pass through shared memory, and every warp takes some columns of several blocks'
// output. Each ldmatrix of the values then feeds several mma instructions.
//
// An SM holds only one wide CTA, so nothing else would use its tensor cores during the softmax.
// With PING_PONG, its warps and rows form two groups that meet once for each tile, out of step:
//
//   first group:   | softmax, P V, next Q K^T | softmax, P V, next Q K^T | ...
//   second group:  | Q K^T, softmax, P V      | Q K^T, softmax, P V      | ...
//
// Just after they meet the older buffer is free, and the first group's warps that run no softmax
// load it.
// Defined by the launcher: WIDE; PING_PONG; SHARED_QUERY_PANELS, the queries' last panels, which
// have no room in registers; MIN_BLOCKS, the CTAs that should fit one SM.

#include "attention/portable_loader.cuh"
#include "attention/softmax.cuh"

constexpr int kBlocks = TILE_ROWS / kWarpRows;
constexpr int kGroupWarps = PING_PONG ? kWarps / 2 : kWarps;
constexpr int kKeyParts = WIDE ? 2 : 1, kValueParts = WIDE ? kGroupWarps : 1;
constexpr int kOutputBlocks = kBlocks * kValueParts / kWarps;  // for each warp, as are the next two
constexpr int kKeySteps = KEY_SIZE / kKeyParts / 16;
constexpr int kValueSteps = VALUE_SIZE / kValueParts / 16;
constexpr int kTileSteps = TILE_KEYS / 16, kFragments = TILE_KEYS / 8;
constexpr float kLeastScale = 1e-30f;
static_assert(kWarps == kBlocks * kKeyParts);

using Operand = u32[4];
using Scores = Fragment[kFragments];
using OutputAcc = Fragment[kOutputBlocks][(kValueSteps + 1) / 2 * 4];  // as `store_rows` needs

// The queries' panels that go to registers pass through the end of the pipeline's buffers.
using QueryTile = Swizzled<TILE_ROWS, KEY_SIZE>;
constexpr int kRegisterPanels = QueryTile::kPanels - SHARED_QUERY_PANELS;
constexpr int kQueryOffset = 2 * Tile::kBytes - kRegisterPanels * QueryTile::kPanelBytes;
static_assert(kQueryOffset >= 0);

// A factor for each of a lane's two rows in a block.
struct alignas(8) RowFactors {
  float of_half[2];
};

// What the warps pass to each other about a wide block. A lane's values go to the same lane.
struct Exchange {
  Vector<float> scores[kFragments][kWarpSize];
  Vector<u32> probs[kTileSteps][kWarpSize];
  RowFactors rescale[8], normalise[8];
};

__device__ inline Exchange& exchange(int block) {
  return shared_pointer<Exchange>(tile_memory() + kQueryOffset + QueryTile::kBytes)[block];
}

// Which part of the work a warp has.
struct Role {
  static constexpr u32 kGroupBlocks = kGroupWarps / kKeyParts;

  u32 warp = warp_index();
  u32 group = PING_PONG ? warp / kGroupWarps : 0;
  u32 key_part = WIDE ? warp % kGroupWarps / kGroupBlocks : 0;
  u32 score_block = WIDE ? group * kGroupBlocks + warp % kGroupBlocks : warp;
  u32 value_part = warp % kValueParts;
  u32 output_block = warp / kValueParts * kOutputBlocks;

  __device__ bool runs_softmax() const { return key_part == kKeyParts - 1; }
  __device__ bool loads() const { return LOADER_WARPS == kWarps || warp < LOADER_WARPS; }

  // A barrier for this warp's group, or for both groups if it is `meeting_group`.
  __device__ void sync(int meeting_group = -1) const {
    if (!PING_PONG) return __syncthreads();
    const bool both = int(group) == meeting_group;
    named_barrier(both ? 1 : 2 + group, both ? THREADS : THREADS / 2);
  }
};

__device__ inline void copy_queries(const AttentionParams& p, const Segment& segment) {
  constexpr int kPassRows = THREADS / kLineVectors;
  const int column = threadIdx.x % kLineVectors;
#pragma unroll
  for (int pass = 0; pass < TILE_ROWS / kPassRows; ++pass) {
    const int tile_row = pass * kPassRows + threadIdx.x / kLineVectors;
    const bool real = segment.first_row + tile_row < segment.request.nodes * p.group;
    const int request = segment.request.index, row = real ? segment.first_row + tile_row : 0;
    const Element *query = p.query(p.q, request, segment.kv_head, row) + 8 * column,
                  *rope = p.query(p.q_rope, request, segment.kv_head, row) + 8 * column;
    const u32 to = tile_memory() + kQueryOffset + QueryTile::offset(tile_row, column);
#pragma unroll
    for (int c = 0; c < KEY_SIZE; c += 64) {
      const Element* from = VALUES_IN_KEYS && c == VALUE_SIZE ? rope : query + c;
      if (c + 8 * column < KEY_SIZE) cp_async(QueryTile::move(to, 0, c / 8), from, real);
    }
  }
  cp_async_commit();
}

// A warp's queries. Of the steps of 16 channels, it has every kKeyParts-th.
class Queries {
  u32 address;
  Operand steps[kKeySteps];

  __device__ static bool in_registers(int step) { return step * kKeyParts / 4 < kRegisterPanels; }

  __device__ void load(int step, Operand& a) const {
    ldmatrix(a, QueryTile::move(address, 0, 2 * kKeyParts * step));
  }

 public:
  __device__ Queries(Role role) {
    const int row = role.score_block * kWarpRows + lane_index() % 16;
    const int vector = 2 * role.key_part + lane_index() / 16;
    address = tile_memory() + kQueryOffset + QueryTile::offset(row, vector);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      if (in_registers(step)) load(step, steps[step]);
    }
  }

  __device__ void get(int step, Operand& a) const {
    if (!in_registers(step)) return load(step, a);
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = steps[step][i];
  }
};

__device__ inline void multiply_qk(const Queries& queries, u32 keys, Role role, Scores& scores) {
  const int lane = lane_index();
  keys += Tile::offset(lane % 8 + lane / 16 * 8, 2 * role.key_part + lane / 8 % 2);
#pragma unroll
  for (int c = 0; c < kKeySteps; ++c) {
    Operand a, b;
    queries.get(c, a);
#pragma unroll
    for (int k = 0; k < kTileSteps; ++k) {
      ldmatrix(b, Tile::move(keys, 16 * k, 2 * kKeyParts * c));
      mma(Element{}, scores[2 * k], a, b[0], b[1]);
      mma(Element{}, scores[2 * k + 1], a, b[2], b[3]);
    }
  }
}

// `probs(block, k)` gives the probabilities of the k-th 16 keys, for one of the warp's blocks.
template <typename Probs>
__device__ inline void multiply_pv(Probs probs, u32 values, Role role, OutputAcc& acc) {
  const int lane = lane_index();
  values += Tile::offset(lane % 16, 2 * kValueSteps * role.value_part + lane / 16);
#pragma unroll
  for (int k = 0; k < kTileSteps; ++k) {
    Vector<u32> a[kOutputBlocks];
#pragma unroll
    for (int block = 0; block < kOutputBlocks; ++block) a[block] = probs(block, k);
#pragma unroll
    for (int c = 0; c < kValueSteps; ++c) {
      Operand b;
      ldmatrix_trans(b, Tile::move(values, 16 * k, 2 * c));
#pragma unroll
      for (int block = 0; block < kOutputBlocks; ++block) {
        mma(Element{}, acc[block][2 * c], a[block].at, b[0], b[1]);
        mma(Element{}, acc[block][2 * c + 1], a[block].at, b[2], b[3]);
      }
    }
  }
}

struct Softmax : OnlineSoftmax {
  float scale;  // positive

  // The unnormalised probabilities of the k-th 16 keys, which this adds to the row sums.
  __device__ Vector<u32> probs(const Scores& scores, int k) {
    Vector<u32> operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2;
      const float* pair = scores[2 * k + i / 2] + 2 * half;
      const float shift = softmax_shift(row_max[half]);
      const float low = fast_exp2(fmaf(pair[0], scale, -shift)),
                  high = fast_exp2(fmaf(pair[1], scale, -shift));
      row_sum[half] += low + high;
      operand.at[i] = pack(Element{}, low, high);
    }
    return operand;
  }
};

// Leaves a wide block's whole scores in the warp that runs its softmax. This is a barrier.
__device__ inline void add_partial_scores(Role role, Scores& scores) {
  auto& partial = exchange(role.score_block).scores;
#pragma unroll
  for (int i = 0; i < kFragments && !role.runs_softmax(); ++i)
    partial[i][lane_index()] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
  role.sync(0);
#pragma unroll
  for (int i = 0; i < kFragments && role.runs_softmax(); ++i) {
    const Vector<float> other = partial[i][lane_index()];
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[i][j] += other.at[j];
  }
}

__device__ inline void share_probs(const Scores& scores, Softmax& softmax, Exchange& to) {
  RowFactors rescale;
  softmax.raise_max(scores, softmax.scale, rescale.of_half);
  if (fragment_column() == 0) to.rescale[fragment_row(0)] = rescale;
#pragma unroll
  for (int k = 0; k < kTileSteps; ++k) to.probs[k][lane_index()] = softmax.probs(scores, k);
}

__device__ inline void accumulate_shared_probs(u32 values, Role role, OutputAcc& acc) {
  const Exchange* from = &exchange(role.output_block);
  RowFactors rescale[kOutputBlocks];
  bool moved = false;
#pragma unroll
  for (int block = 0; block < kOutputBlocks; ++block) {
    rescale[block] = from[block].rescale[fragment_row(0)];
    moved |= min(rescale[block].of_half[0], rescale[block].of_half[1]) < 1.0f;
  }
  if (__ballot_sync(kAllLanes, moved)) {
#pragma unroll
    for (int block = 0; block < kOutputBlocks; ++block)
      scale_rows(acc[block], rescale[block].of_half);
  }
  const auto probs = [&](int block, int k) { return from[block].probs[k][lane_index()]; };
  multiply_pv(probs, values, role, acc);
}

// Loads the queries, and starts to load the first keys: at once if their buffer is free.
__device__ inline Queries start_segment(const AttentionParams& p, const Segment& segment, Role role,
                                        Pipeline& pipe) {
  constexpr bool kKeysAtOnce = kQueryOffset >= Tile::kBytes && !PING_PONG;
  copy_queries(p, segment);
  prefetch_mask(p, segment, role.score_block * kWarpRows);
  pipe.start(segment.begin);
  if (kKeysAtOnce) pipe.load<0>(segment.begin);
  cp_async_wait<kKeysAtOnce ? 1 : 0>();
  __syncthreads();
  const Queries queries(role);
  if (!kKeysAtOnce) {
    __syncthreads();
    if (role.loads()) pipe.load<0>(segment.begin);
  }
  return queries;
}

// The main loop, for a segment that has real rows.
__device__ inline void attend(const AttentionParams& p, const Segment& segment, Role role,
                              Softmax& softmax, OutputAcc& acc) {
  const Request request = {warp_uniform(segment.request.index), warp_uniform(segment.request.nodes),
                           warp_uniform(segment.request.prefix),
                           warp_uniform(segment.request.table_row)};
  const int begin = warp_uniform(segment.begin), end = warp_uniform(segment.end);
  const int first_row = warp_uniform(segment.first_row) + role.score_block * kWarpRows;
  Pipeline pipe(p, request, warp_uniform(segment.kv_head), begin, end);
  const Queries queries = start_segment(p, segment, role, pipe);

  // Each of these waits for an item, and starts to load the next one.
  const auto next_keys = [&](int key) {
    const u32 keys = pipe.wait<0>();
    role.sync(1);
    if (!PING_PONG) pipe.load<1>(key);
    return keys;
  };
  const auto next_values = [&](int key, u32 keys) {
    if constexpr (VALUES_IN_KEYS) return keys;
    const u32 values = pipe.wait<1>();
    __syncthreads();
    pipe.load<2>(key);
    return values;
  };
  if (!WIDE && first_row >= request.nodes * p.group) {
    for (int key = begin; key < end; key += TILE_KEYS) next_values(key, next_keys(key));
    return;
  }

  // The row max is taken before the scale, so a scale that is not positive is applied beforehand.
  const bool positive = p.scale >= kLeastScale;
  softmax.scale = positive ? p.scale : 1.0f;
  const int plain_end = positive && request.unmasked(p, begin, request.prefix) ? request.prefix : 0;
  const auto cap_and_mask = [&](int key, Scores& scores) {
    soft_cap(p, scores);
    if (key + TILE_KEYS <= plain_end) return;
    if (!positive) scale_rows(scores, {p.scale, p.scale});
    if (!request.unmasked(p, key, key + TILE_KEYS))
      apply_mask(p, segment.request, first_row, key, scores);
  };

  for (int key = begin; key < end; key += TILE_KEYS) {
    const u32 keys = next_keys(key);
    Scores scores = {};
    multiply_qk(queries, keys, role, scores);
    if constexpr (WIDE) {
      add_partial_scores(role, scores);
      if (role.runs_softmax()) {
        cap_and_mask(key, scores);
        share_probs(scores, softmax, exchange(role.score_block));
      } else if (PING_PONG && role.loads()) {
        pipe.load<1>(key);
      }
      if (VALUES_IN_KEYS) role.sync();
      accumulate_shared_probs(next_values(key, keys), role, acc);
    } else {
      cap_and_mask(key, scores);
      float rescale[2];
      if (softmax.raise_max(scores, softmax.scale, rescale)) scale_rows(acc[0], rescale);
      const auto probs = [&](int, int k) { return softmax.probs(scores, k); };
      multiply_pv(probs, next_values(key, keys), role, acc);
    }
  }
}

__device__ inline void store(const AttentionParams& p, const StreamK& sk, const Segment& segment,
                             Role role, const Softmax& softmax, const OutputAcc& acc) {
  RowFactors factors;
  if (role.runs_softmax()) {
    softmax.finish(p, sk, segment, role.score_block * kWarpRows, factors.of_half);
    if (WIDE && fragment_column() == 0)
      exchange(role.score_block).normalise[fragment_row(0)] = factors;
  }
  if (WIDE) role.sync();
#pragma unroll
  for (int i = 0; i < kOutputBlocks; ++i) {
    const int block = role.output_block + i, column = role.value_part * kValueSteps * 16;
    if (WIDE) factors = exchange(block).normalise[fragment_row(0)];
    store_rows(p, sk, segment, block * kWarpRows, column, acc[i], factors.of_half);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    attention_portable(const AttentionParams p, const StreamK sk) {
  pdl_wait();
  for_each_segment(p, sk, [&](const Segment& segment) {
    const Role role{};
    Softmax softmax;
    OutputAcc acc = {};
    __syncthreads();  // the previous segment no longer uses shared memory
    if (warp_uniform(segment.first_row < segment.request.nodes * p.group))
      attend(p, segment, role, softmax, acc);
    cp_async_wait_all();
    store(p, sk, segment, role, softmax, acc);
  });
}
