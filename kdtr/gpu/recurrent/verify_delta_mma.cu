// The gated delta rule over a tree, in closed form on tensor cores, for 16-bit inputs and keys of
// up to 128. With S the stored state, G_i the sum of g from the root to i, and j an ancestor of i:
//
//   u_i      = beta_i (v_i - exp(G_i) S k_i - sum over j of exp(G_i - G_j) (k_j . k_i) u_j)
//   output_i = scale (exp(G_i) S q_i + sum over j, and i, of exp(G_i - G_j) (k_j . q_i) u_j)
//
// The grid is [request and value head, range of value channels]. Value channels are independent, so
// a warp takes 16 of them as the rows of its mma.sync, and holds their rows of S, and their u, in
// registers. Nodes are the columns, in tiles of 8, so that N = 17 or 65 wastes little. First the
// warps share out the 8 x 8 blocks of the sums' coefficients. Then each substitutes forward through
// the tiles alone. Summing powers of the triangular matrix instead would cancel catastrophically.
//
// q and k enter the products as they came, and are normalized afterwards. Every float32 operand is
// split into a high and a low 16-bit part, so nothing is rounded to 16 bits but the output.
// Defined by the launcher: TILES, the most tiles of nodes; PANEL_BLOCKS, the blocks of coefficients
// that shared memory holds at once; CHANNEL_WARPS, those that take channels, while the rest only
// help with the coefficients; KEY_SIZE; CTAS_PER_SM; SHARED_BYTES; and those of delta.cuh.

#include "recurrent/delta.cuh"

constexpr int kTile = 8, kNodes = TILES * kTile, kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kParts = KEY_SIZE / 32;  // a lane holds 8 neighbouring channels of each part
constexpr int kRun = 4;  // tiles with no branch between them, so that their mma can overlap

// A lane's place in an accumulator: rows `lane_row()` and 8 further, columns `lane_column()` and 1
// further.
__device__ inline int lane_row() { return lane_index() / 4; }
__device__ inline int lane_column() { return lane_index() % 4 * 2; }

// Two neighbouring float32 values, each the sum of two 16-bit ones.
struct Split {
  u32 high, low;
};

// The coefficients of one tile's nodes (rows) for another's (columns), as an mma's B operand.
struct alignas(16) Coefficients {
  Split update, output;
};

// A tile of keys or queries, in the order in which lanes read it. A dot product may take the
// channels in any order, so a lane's operands are one 16-byte load and need no ldmatrix.
using Tile = uint4[kParts][kWarpSize];

struct Shared {
  Tile keys[TILES], queries[TILES];
  Coefficients blocks[PANEL_BLOCKS][kWarpSize];
  // g and G, in base 2. In float32, a strong decay would swamp the differences of G below it.
  double g[kNodes], path_decay[kNodes];
  float beta[kNodes];
  float key_scale[kNodes], query_scale[kNodes];  // normalize, and for queries apply `scale`
  float decay[kNodes];  // exp(G). It multiplies last, since its product with a scale may underflow
  int parents[kNodes];
  u32 ancestors[kNodes][(kNodes + 31) / 32];  // a bit for each, and for the node itself
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline void copy_row(Tile& to, const T* row) {
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    cp_async(shared_address(&to[part][lane_index()]), row + 32 * part + 4 * lane_column(), true);
}

template <typename Half>
__device__ inline float unpack(u32 pair, int which) {
  return to_float(Half{u16(pair >> 16 * which)});
}

template <typename Half>
__device__ inline Split split(float first, float second) {
  const u32 high = pack(Half{}, first, second);
  return {high, pack(Half{}, first - unpack<Half>(high, 0), second - unpack<Half>(high, 1))};
}

// A warp's [16 channels x 8 nodes] as an A operand: the high parts, then the low ones. These are
// bfloat16 whatever the inputs are, for its range.
struct SplitTile {
  u32 at[4];

  __device__ void set(const float (&values)[4]) {
    const Split top = split<bfloat16>(values[0], values[1]);
    const Split bottom = split<bfloat16>(values[2], values[3]);
    at[0] = top.high, at[1] = bottom.high, at[2] = top.low, at[3] = bottom.low;
  }
};

// Two accumulators, for an operand's high and low parts, so that their mma don't wait for each
// other.
struct Sum {
  float high[4] = {}, low[4] = {};

  __device__ float operator[](int i) const { return high[i] + low[i]; }

  __device__ void add(const SplitTile& tile, Split coefficients) {
    mma(bfloat16{}, high, tile.at, coefficients.high, coefficients.high);
    mma(bfloat16{}, low, tile.at, coefficients.low, coefficients.low);
  }
};

// A lane's channels of one row: 8 neighbouring ones of each part.
template <typename Element>
struct Channels {
  static constexpr int kSize = Vector<Element>::kSize;
  Vector<Element> at[8 * kParts / kSize];

  __device__ void load(const Element* row) {
#pragma unroll
    for (int i = 0; i < 8 * kParts; i += kSize)
      at[i / kSize] = load_vector(row + i / 8 * 32 + 4 * lane_column() + i % 8);
  }

  __device__ float operator[](int i) const { return to_float(at[i / kSize].at[i % kSize]); }
};

// A warp's 16 rows of the state, as A operands. A lane holds two neighbouring rows, so that its
// values of v and of the output are pairs in memory.
struct StateRows {
  u32 high[2 * kParts][4], low[2 * kParts][4];
  float unscale[2] = {1, 1};

  __device__ void set(const Channels<State> (&rows)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = fit_range(T{}, rows[row], unscale[row]);
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) {
        const Split parts = split<T>(scale * rows[row][2 * i], scale * rows[row][2 * i + 1]);
        high[i / 2][i % 2 * 2 + row] = parts.high, low[i / 2][i % 2 * 2 + row] = parts.low;
      }
    }
  }

  __device__ Sum times(const Tile& tile) const {
    Sum sum;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint4 b = tile[part][lane_index()];
      mma(T{}, sum.high, high[2 * part], b.x, b.y);
      mma(T{}, sum.low, low[2 * part], b.x, b.y);
      mma(T{}, sum.high, high[2 * part + 1], b.z, b.w);
      mma(T{}, sum.low, low[2 * part + 1], b.z, b.w);
    }
    return sum;
  }

  // The power of two that puts a row's largest entry just under 2^15, the top of float16's range.
  __device__ static float fit_range(float16, const Channels<State>& row, float& undo) {
    float largest = 0x1p-100f;
#pragma unroll
    for (int i = 0; i < 8 * kParts; ++i) largest = fmaxf(largest, fabsf(row[i]));
    const u32 exponent = (__float_as_uint(warp_max<4>(largest)) >> 23) - 14;
    undo = __uint_as_float(exponent << 23);
    return __uint_as_float((254 - exponent) << 23);
  }
  __device__ static float fit_range(bfloat16, const Channels<State>&, float&) { return 1; }
};

// The dot products of a tile's keys (0 and 1) and queries (2 and 3) with the nodes of `columns`.
__device__ inline Sum dot_products(const Shared& shared, int tile, const Tile& columns) {
  Sum sum;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const uint4 k = shared.keys[tile][part][lane_index()], b = columns[part][lane_index()];
    const uint4 q = shared.queries[tile][part][lane_index()];
    mma(T{}, sum.high, {k.x, q.x, k.y, q.y}, b.x, b.y);
    mma(T{}, sum.low, {k.z, q.z, k.w, q.w}, b.z, b.w);
  }
  return sum;
}

__device__ inline void find_norms(Shared& shared, int tile, float scale) {
  const Sum keys = dot_products(shared, tile, shared.keys[tile]);
  const Sum queries = dot_products(shared, tile, shared.queries[tile]);
  const int node = tile * kTile + lane_row(), which = lane_row() - lane_column();
  if (in_range(which, 2)) {
    shared.key_scale[node] = rsqrtf((which ? keys[1] : keys[0]) + kNormEpsilon);
    shared.query_scale[node] = scale * rsqrtf((which ? queries[3] : queries[2]) + kNormEpsilon);
  }
}

// A padding node gets no ancestors, not even itself, so all of its coefficients are zero.
__device__ inline void walk_to_root(Shared& shared, int node, int count) {
  for (u32& word : shared.ancestors[node]) word = 0;
  double sum = 0;
  u32 bits = 0;
  for (int at = node < count ? node : -1; at >= 0;) {
    const int parent = shared.parents[at];
    sum += shared.g[at];
    bits |= 1u << at % 32;
    shared.ancestors[node][at / 32] = bits;
    if ((parent ^ at) >> 5) bits = 0;
    at = parent;
  }
  shared.path_decay[node] = sum;
}

// Within a tile, u = beta (rest + C u) with C strictly lower triangular. Replaces C by the matrix
// that takes `rest` to u, found by forward substitution.
__device__ inline void solve_tile(float (&coefficients)[2], float beta) {
  float solved[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) solved[i] = lane_column() + i == lane_row() ? beta : 0;
#pragma unroll
  for (int j = 0; j < kTile - 1; ++j) {
    const float factor = beta * __shfl_sync(kAllLanes, coefficients[j % 2], lane_row() * 4 + j / 2);
#pragma unroll
    for (float& each : solved) {
      const float above = __shfl_sync(kAllLanes, each, j * 4 + lane_index() % 4);
      if (j < lane_row()) each += factor * above;
    }
  }
  coefficients[0] = solved[0], coefficients[1] = solved[1];
}

__device__ inline Coefficients find_block(Shared& shared, int tile, int earlier) {
  const int node = tile * kTile + lane_row(), first = earlier * kTile + lane_column();
  const u32 related = shared.ancestors[node][first / 32] >> first % 32 & 3;
  if (!__ballot_sync(kAllLanes, related)) return {};

  const Sum dots = dot_products(shared, tile, shared.keys[earlier]);
  const float key_scale = shared.key_scale[node], query_scale = shared.query_scale[node];
  const double path_decay = shared.path_decay[node];
  float update[2], output[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    // Selected rather than multiplied by the mask: between unrelated nodes the exponential may
    // overflow, and padding may hold anything.
    const float decay = fast_exp2(path_decay - shared.path_decay[first + i]);
    const float earlier_scale = shared.key_scale[first + i];
    update[i] = related >> i & 1 ? -dots[i] * key_scale * earlier_scale * decay : 0;
    output[i] = related >> i & 1 ? dots[2 + i] * query_scale * earlier_scale * decay : 0;
  }
  if (tile == earlier) {
    solve_tile(update, shared.beta[node]);
    if (lane_column() == 0) shared.decay[node] = fast_exp2(path_decay);
  }
  return {split<bfloat16>(update[0], update[1]), split<bfloat16>(output[0], output[1])};
}

// Blocks are stored row by row, and a panel is as many whole rows as fit.
__device__ constexpr int blocks_before(int tile) { return tile * (tile + 1) / 2; }

__device__ inline void find_panel(Shared& shared, int first_tile, int tiles) {
  int tile = first_tile, earlier = warp_index();
  for (int block = earlier;; block += kWarps, earlier += kWarps) {
    while (earlier > tile) earlier -= ++tile;
    if (tile >= tiles || blocks_before(tile + 1) - blocks_before(first_tile) > PANEL_BLOCKS) break;
    shared.blocks[block][lane_index()] = find_block(shared, tile, earlier);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM)
    recurrent_verify_delta_mma(const DeltaLayer layer, const DeltaShape shape, const T* q,
                               const INTS(state_slots), const INTS(parents), const INTS(num_nodes),
                               T* __restrict__ output, float scale) {
  static_assert(kNodes <= kThreads);
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const i64 request = blockIdx.x / shape.heads;
  const int head = blockIdx.x % shape.heads, key_head = head / shape.group, last = shape.nodes - 1;
  // The first warps walk the tree, so the other work is dealt out from the last one down.
  const int warp = kWarps - 1 - warp_index();
  const bool has_channels = CHANNEL_WARPS == kWarps || warp < CHANNEL_WARPS;
  const int channel = (blockIdx.y * CHANNEL_WARPS + warp % CHANNEL_WARPS) * 16 + 2 * lane_row();
  if (key_head < 0) return;  // never, but it makes the compiler do the divisions before the wait
  pdl_wait();
  pdl_launch_dependents();

  // Only the state's loads wait for another. The rest include padding nodes, whose values are
  // discarded later.
  const int slot = state_slots[request];
  const auto given_count = num_nodes.load(request);
  const i64 mine = request * shape.nodes + min(int(threadIdx.x), last);
  const auto parent = parents.load(mine);
  const float g = layer.g[mine * shape.heads + head], beta = layer.beta[mine * shape.heads + head];
#pragma unroll 1
  for (int tile = warp; tile < TILES; tile += kWarps) {
    const int node = min(tile * kTile + lane_row(), last);
    copy_row(shared.keys[tile], layer.k + offset(shape.k, request, node, key_head));
    copy_row(shared.queries[tile], q + offset(shape.q, request, node, key_head));
  }

  const int output_stride = shape.heads * shape.value_dim;
  output += request * shape.nodes * output_stride + head * shape.value_dim + channel;
  const auto output_pair = [&](int node) -> u32& {
    return *reinterpret_cast<u32*>(output + i64(node) * output_stride);
  };

  const int count = live_nodes(given_count, shape.nodes, slot, shape.slots);
#pragma unroll 1
  for (int node = count + lane_index() % 4; has_channels && node <= last; node += 4)
    output_pair(node) = 0;
  if (count == 0) return cp_async_wait_all();

  if (threadIdx.x < kNodes) {
    shared.parents[threadIdx.x] = legal_parent(parent, threadIdx.x);
    shared.g[threadIdx.x] = fmaxf(g * kLog2E, -256.0f);  // already a decay to zero
    shared.beta[threadIdx.x] = threadIdx.x < count ? beta : 0;
  }
  __syncthreads();

  Channels<State> rows[2];
  u32 values[TILES][2];
  if (has_channels) {
    const State* const stored = layer.state + offset(shape.state, slot, head, channel);
    rows[0].load(stored), rows[1].load(stored + shape.state[2]);
    // A tile's values are loaded this early at no cost in registers, since its u takes their place.
    const T* const v = layer.v + offset(shape.v, request, 0, head) + channel;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const int node = min(i / 2 * kTile + lane_column() + i % 2, last);
      values[i / 2][i % 2] = *reinterpret_cast<const u32*>(v + node * shape.v[1]);
    }
  }

  const int tiles = ceil_div(count, kTile);
  if (threadIdx.x < kNodes) walk_to_root(shared, threadIdx.x, count);
  cp_async_wait_all();  // a lane reads only what it copied, until the next barrier
#pragma unroll 1
  for (int tile = warp; tile < tiles; tile += kWarps) find_norms(shared, tile, scale);
  __syncthreads();
  find_panel(shared, 0, tiles);

  StateRows state;
  if (has_channels) state.set(rows);
  SplitTile updates[TILES];
#pragma unroll
  for (int tile = 0, panel = 0; tile < TILES; ++tile) {
    // A padding tile that does run reads stale shared memory, but stores nothing.
    if (tile > 1 && (tile - 1) % kRun == 0 && tile >= tiles) return;
    if (blocks_before(tile + 1) - blocks_before(panel) > PANEL_BLOCKS) {
      __syncthreads();
      find_panel(shared, panel = tile, tiles);
    }
    if (!has_channels) continue;
    const auto* const blocks = shared.blocks + blocks_before(tile) - blocks_before(panel);
    const int first = tile * kTile + lane_column();

    const Sum state_keys = state.times(shared.keys[tile]);
    const Sum state_queries = state.times(shared.queries[tile]);
    Sum rest, result, update;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int node = first + i % 2;
      const float unscale = state.unscale[i / 2];
      rest.high[i] = unpack<T>(values[tile][i % 2], i / 2) -
                     state_keys[i] * unscale * shared.key_scale[node] * shared.decay[node];
      result.high[i] = state_queries[i] * unscale * shared.query_scale[node] * shared.decay[node];
    }
#pragma unroll
    for (int earlier = 0; earlier < tile; ++earlier) {
      const Coefficients block = blocks[earlier][lane_index()];
      rest.add(updates[earlier], block.update);
      result.add(updates[earlier], block.output);
    }

    const Coefficients own = blocks[tile][lane_index()];
    const bool live[2] = {first < count, first + 1 < count};
    updates[tile].set({live[0] ? rest[0] : 0, live[1] ? rest[1] : 0, live[0] ? rest[2] : 0,
                       live[1] ? rest[3] : 0});
    update.add(updates[tile], own.update);
    updates[tile].set({update[0], update[1], update[2], update[3]});
    result.add(updates[tile], own.output);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (live[i]) output_pair(first + i) = pack(T{}, result[i], result[2 + i]);
  }
}
