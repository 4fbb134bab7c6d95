// The gated delta rule over a tree, in closed form on tensor cores, for 16-bit inputs and keys of
// up to 128. With S the stored state, G_i the sum of g from the root to i, and j an ancestor of i:
//
//   u_i      = beta_i (v_i - exp(G_i) S k_i - sum over j of exp(G_i - G_j) (k_j . k_i) u_j)
//   output_i = scale (exp(G_i) S q_i + sum over j, and i, of exp(G_i - G_j) (k_j . q_i) u_j)
//
// The grid is [request and value head, range of value channels, share of a large tree]. Value
// channels are independent, so a warp takes 16 of them as the rows of its mma.sync, and holds their
// rows of S, and their u, in registers. Nodes are the columns, in tiles of 8, so that N = 17 or 65
// wastes little. First the warps share out the 8 x 8 blocks of the sums' coefficients. Then each
// substitutes forward through the tiles alone. Summing powers of the triangular matrix instead
// would cancel catastrophically.
//
// q and k enter the products as they came, and are normalized afterwards. Every float32 operand is
// split into a high and a low 16-bit part, so nothing is rounded to 16 bits but the output.
//
// With `channel_g`, exp(G_i - G_j) lies inside the dot products. Factoring it would overflow, but a
// node has few ancestors, so each walks to the root in float32 and decays its key and query as it
// goes. That gives its coefficients, and at the root the operands for S.
// Defined by the launcher: TILES, the most tiles of nodes; PANEL_BLOCKS, the blocks of coefficients
// that shared memory holds at once; CHANNEL_WARPS, those that take channels, while the rest only
// help with the coefficients; CTAS_PER_SM; MAX_NODES; SHARED_BYTES; TABLE_BYTES, the room for
// static shared memory; and those of fragments.cuh.

#include "recurrent/fragments.cuh"
#include "recurrent/pieces.cuh"

constexpr int kTile = 8, kNodes = TILES * kTile, kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kRun = 4;  // tiles with no branch between them, so that their mma can overlap

// The coefficients of one tile's nodes (rows) for another's (columns), as an mma's B operand.
struct alignas(16) Coefficients {
  Split update, output;
};

struct Shared {
  Tile keys[TILES], queries[TILES];
#if CHANNEL_G
  // Each lane's first and last four decays of a part. Later, the low parts of keys and queries.
  Tile decays[TILES][2];
#endif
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

// Blocks are stored row by row, and a panel is as many whole rows as fit.
__device__ constexpr int blocks_before(int tile) { return tile * (tile + 1) / 2; }

#if CHANNEL_G
static_assert(blocks_before(TILES) <= PANEL_BLOCKS);

// Takes the `key` and `query` of a tile's node to the root, and leaves its coefficients in `blocks`
// as float32.
__device__ inline void walk_to_root(Shared& shared, int tile, int count, float scale,
                                    float (&key)[kLaneChannels], float (&query)[kLaneChannels]) {
  auto* const blocks = shared.blocks + blocks_before(tile);
  for (int earlier = 0; earlier <= tile; ++earlier) blocks[earlier][lane_index()] = {};
  const int node = tile * kTile + lane_row(), quarter = lane_index() % 4;
  Channels<T> own[2];
  own[0].read(&shared.keys[tile], lane_index()), own[1].read(&shared.queries[tile], lane_index());
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i)
    key[i] = own[0][i] * shared.key_scale[node], query[i] = own[1][i] * shared.query_scale[node];

  for (int at = node < count ? node : -1; __ballot_sync(kAllLanes, at >= 0);) {
    float update[2] = {}, output[2] = {}, their_scale = 0;  // two chains each, for latency
    int parent = -1;
    if (at >= 0) {
      Channels<T> theirs;
      Channels<float> decays;
      theirs.read(&shared.keys[at / kTile], at % kTile * 4 + quarter);
      decays.read(shared.decays[at / kTile], at % kTile * 4 + quarter);
      parent = shared.parents[at], their_scale = shared.key_scale[at];
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        update[i % 2] += key[i] * theirs[i], output[i % 2] += query[i] * theirs[i];
        key[i] *= decays[i], query[i] *= decays[i];
      }
    }
    const float to_update = -warp_sum<4>(update[0] + update[1]) * their_scale;
    const float to_output = warp_sum<4>(output[0] + output[1]) * their_scale * scale;
    if (at >= 0 && quarter == at % kTile / 2) {
      Coefficients& to = blocks[at / kTile][lane_index()];
      (at % 2 ? to.update.low : to.update.high) = __float_as_uint(to_update);
      (at % 2 ? to.output.low : to.output.high) = __float_as_uint(to_output);
    }
    at = parent;
  }
}

__device__ inline void store_split(Tile& high, Tile& low, const float (&values)[kLaneChannels]) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    Split at[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      at[i] = split<Operand>(values[8 * part + 2 * i], values[8 * part + 2 * i + 1]);
    high[part][lane_index()] = {at[0].high, at[1].high, at[2].high, at[3].high};
    low[part][lane_index()] = {at[0].low, at[1].low, at[2].low, at[3].low};
  }
}

__device__ inline void prepare_nodes(Shared& shared, int count, int warp, float scale) {
  const int tiles = ceil_div(count, kTile);
  cp_async_wait_all();  // a lane reads only what it copied, until the next barrier
#pragma unroll 1
  for (int tile = warp; tile < tiles; tile += kWarps) {
    find_norms(shared, tile, 1);
    const float g = shared.g[tile * kTile + lane_row()];
    const auto decay = [&](u32 log) {
      return __float_as_uint(fast_exp2(g + __uint_as_float(log) * kLog2E));
    };
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      uint4& four = shared.decays[tile][i % 2][i / 2][lane_index()];
      four = {decay(four.x), decay(four.y), decay(four.z), decay(four.w)};
    }
  }
  __syncthreads();
  // The last tiles go first, since a tile's results replace what its descendants read.
#pragma unroll 1
  for (int end = tiles; end > 0; end -= kWarps) {
    const int tile = end - 1 - warp_index(), node = tile * kTile + lane_row();
    float key[kLaneChannels], query[kLaneChannels];
    if (tile >= 0) walk_to_root(shared, tile, count, scale, key, query);
    __syncthreads();
    if (tile < 0) continue;
    store_split(shared.keys[tile], shared.decays[tile][0], key);
    store_split(shared.queries[tile], shared.decays[tile][1], query);
    if (lane_column() == 0)
      shared.key_scale[node] = shared.decay[node] = 1, shared.query_scale[node] = scale;
  }
}

__device__ inline Coefficients find_block(Shared& shared, int tile, int earlier) {
  const Coefficients wide = shared.blocks[blocks_before(tile) + earlier][lane_index()];
  float update[2] = {__uint_as_float(wide.update.high), __uint_as_float(wide.update.low)};
  if (tile == earlier) solve_tile(update, shared.beta[tile * kTile + lane_row()]);
  return {split<bfloat16>(update[0], update[1]),
          split<bfloat16>(__uint_as_float(wide.output.high), __uint_as_float(wide.output.low))};
}
#else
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

__device__ inline void prepare_nodes(Shared& shared, int count, int warp, float scale) {
  if (threadIdx.x < kNodes) walk_to_root(shared, threadIdx.x, count);
  cp_async_wait_all();  // a lane reads only what it copied, until the next barrier
#pragma unroll 1
  for (int tile = warp; tile < ceil_div(count, kTile); tile += kWarps)
    find_norms(shared, tile, scale);
  __syncthreads();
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
#endif

__device__ inline void find_panel(Shared& shared, int first_tile, int tiles) {
  int tile = first_tile, earlier = warp_index();
  for (int block = earlier;; block += kWarps, earlier += kWarps) {
    while (earlier > tile) earlier -= ++tile;
    if (tile >= tiles || blocks_before(tile + 1) - blocks_before(first_tile) > PANEL_BLOCKS) break;
    shared.blocks[block][lane_index()] = find_block(shared, tile, earlier);
  }
  __syncthreads();
}

#if SHARED_TREE
using Piece = TreeShare<kNodes, MAX_NODES, kThreads>;
static_assert(sizeof(Piece::Scratch) <= sizeof(Shared) && sizeof(Piece::Tables) <= TABLE_BYTES);

// The plain recurrence, for the nodes of a deep tree's spine that lie in no piece of the CTA.
__device__ inline void absorb_spine(StateRows& state, const Piece& piece, int first,
                                    const DeltaLayer& layer, const DeltaShape& shape, i64 request,
                                    int head, int channel) {
  struct Node {
    Channels<T> key;
    Channels<float> channel_g;
    u32 values;
    float g, beta;
  } next;
  const auto fetch = [&](int depth) {
    const int node = piece.spine(depth);
    const i64 gate = (request * shape.nodes + node) * shape.heads + head;
    next.key.load(layer.k + offset(shape.k, request, node, head / shape.group));
    if (CHANNEL_G) next.channel_g.load(layer.channel_g + gate * KEY_SIZE);
    next.values =
        *reinterpret_cast<const u32*>(layer.v + offset(shape.v, request, node, head) + channel);
    next.g = layer.g[gate], next.beta = layer.beta[gate];
  };
  fetch(first);
  float rows[2][kLaneChannels];
  state.get(rows);
  for (int depth = first; depth < piece.base; ++depth) {
    const float beta = next.beta;
    float key[kLaneChannels], squares = 0, recalled[2] = {}, values[2];
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const float decay = fast_exp2((CHANNEL_G ? next.g + next.channel_g[i] : next.g) * kLog2E);
      key[i] = next.key[i], squares += key[i] * key[i];
#pragma unroll
      for (int row = 0; row < 2; ++row) recalled[row] += (rows[row][i] *= decay) * key[i];
    }
    values[0] = unpack<T>(next.values, 0), values[1] = unpack<T>(next.values, 1);
    fetch(depth + 1);  // the piece's own first node, at the furthest
    const float scale = rsqrtf(warp_sum<4>(squares) + kNormEpsilon);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float update = beta * (values[row] - scale * warp_sum<4>(recalled[row])) * scale;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) rows[row][i] += update * key[i];
    }
  }
  state.set(rows);
}
#endif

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

  const int slot = state_slots[request];
  const auto given_count = num_nodes.load(request);
#if SHARED_TREE
  __shared__ Piece::Tables tables;
  Piece piece(tables, shape.nodes);
#else
  WholeTree piece{last};
  const auto parent = parents.load(request * shape.nodes + piece.node(threadIdx.x));
#endif

  // These loads include padding nodes, whose values are discarded later.
  float g, beta;
  const auto fetch_nodes = [&] {
    const auto gate = [&](int slot) {
      return (request * shape.nodes + piece.node(slot)) * shape.heads + head;
    };
    g = layer.g[gate(threadIdx.x)], beta = layer.beta[gate(threadIdx.x)];
#pragma unroll 1
    for (int tile = warp; tile < TILES; tile += kWarps) {
      const int mine = tile * kTile + lane_row(), node = piece.node(mine);
      copy_row(shared.keys[tile], layer.k + offset(shape.k, request, node, key_head));
      copy_row(shared.queries[tile], q + offset(shape.q, request, node, key_head));
#if CHANNEL_G
      const float* const logs = layer.channel_g + gate(mine) * KEY_SIZE;
      copy_row(shared.decays[tile][0], logs), copy_row(shared.decays[tile][1], logs + 4);
#endif
    }
  };
  if (!SHARED_TREE) fetch_nodes();  // so that only the state's loads wait for another

  const int output_stride = shape.heads * shape.value_dim;
  output += request * shape.nodes * output_stride + head * shape.value_dim + channel;
  const auto output_pair = [&](int node) -> u32& {
    return *reinterpret_cast<u32*>(output + i64(node) * output_stride);
  };

  const int count = live_nodes(given_count, shape.nodes, slot, shape.slots);
  const bool writes_padding = has_channels && (!SHARED_TREE || blockIdx.z == gridDim.z - 1);
#pragma unroll 1
  for (int node = count + lane_index() % 4; writes_padding && node <= last; node += 4)
    output_pair(node) = 0;
  if (count == 0) return cp_async_wait_all();

  Channels<State> rows[2];
  StateRows state;
  const auto fetch_state = [&] {
    const State* const stored = layer.state + offset(shape.state, slot, head, channel);
    rows[0].load(stored), rows[1].load(stored + shape.state[2]);
  };

  const auto verify_piece = [&](int parent) {
    if (threadIdx.x < kNodes) {
      shared.parents[threadIdx.x] = parent;
      shared.g[threadIdx.x] = fmaxf(g * kLog2E, -256.0f);  // already a decay to zero
      shared.beta[threadIdx.x] = threadIdx.x < piece.size ? beta : 0;
    }
    __syncthreads();

    u32 values[TILES][2];
    if (has_channels) {
      if (!SHARED_TREE) fetch_state();
      // A tile's values are loaded this early at no cost in registers: its u takes their place.
      const T* const v = layer.v + offset(shape.v, request, 0, head) + channel;
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        const int node = piece.node(i / 2 * kTile + lane_column() + i % 2);
        values[i / 2][i % 2] = *reinterpret_cast<const u32*>(v + node * shape.v[1]);
      }
    }

    const int tiles = ceil_div(piece.size, kTile);
    prepare_nodes(shared, piece.size, warp, scale);
    find_panel(shared, 0, tiles);

    if (!SHARED_TREE && has_channels) state.set(rows);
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

      Sum state_keys = state.times(shared.keys[tile]);
      Sum state_queries = state.times(shared.queries[tile]);
#if CHANNEL_G
      state.add_low_part(state_keys, shared.decays[tile][0]);
      state.add_low_part(state_queries, shared.decays[tile][1]);
#endif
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
      const bool live[2] = {first < piece.size, first + 1 < piece.size};
      updates[tile].set({live[0] ? rest[0] : 0, live[1] ? rest[1] : 0, live[0] ? rest[2] : 0,
                         live[1] ? rest[3] : 0});
      update.add(updates[tile], own.update);
      updates[tile].set({update[0], update[1], update[2], update[3]});
      result.add(updates[tile], own.output);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (piece.owns(first + i))
          output_pair(piece.owned_node(first + i)) = pack(T{}, result[i], result[2 + i]);
    }
  };

#if SHARED_TREE
  if (piece.is_empty(count)) return;
  if (has_channels) fetch_state();
  piece.plan(reinterpret_cast<Piece::Scratch&>(shared), parents + request * shape.nodes, count);
  if (has_channels) state.set(rows);
  for (int absorbed = 0; piece.next(); absorbed = piece.base) {
    fetch_nodes();
    if (has_channels && absorbed < piece.base)
      absorb_spine(state, piece, absorbed, layer, shape, request, head, channel);
    verify_piece(piece.parent(threadIdx.x));
    __syncthreads();
  }
#else
  piece.size = count;
  verify_piece(legal_parent(parent, threadIdx.x));
#endif
}
