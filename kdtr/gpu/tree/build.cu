// One block builds one request's tree. Its threads either find the nodes together (in_parallel.cuh)
// or stage the table for one warp to search (best_first.cuh), which is also the quicker for a small
// budget. Last, each thread writes out whole nodes.
//
// Scores need only additions, so there is no multiply-add for the compiler to fuse.
// Defined by the launcher: MAX_NODES; THREADS; PARALLEL; SHARED_BYTES, the room for `Shared`.

#include "tree/best_first.cuh"
#include "runtime/warp.cuh"
#if PARALLEL
#include "tree/in_parallel.cuh"
#endif

constexpr bool kLongRows = MAX_NODES > 128;

struct Links {
  short first_child[MAX_NODES];
  short next_sibling[MAX_NODES];
  u32 own_word[MAX_NODES];  // of a node's mask row: the one that has the node's own bit
  short beyond[MAX_NODES];  // its nearest ancestor in an earlier word, or -1

  __device__ void clear(int index) { first_child[index] = next_sibling[index] = -1; }

  // Called by a whole warp, for the nodes of one word.
  __device__ void add(int index, int count, int slots, const Candidate* nodes) {
    int ancestor = -1;
    if (0 < index && index < count) {
      const Candidate node = nodes[index];
      ancestor = node.parent();
      (node.rank() == 0 ? first_child[ancestor] : next_sibling[node.elder()]) = index;
    }
    u32 bits = 1u << lane_index();
#pragma unroll
    for (int reach = 1; reach < kWarpSize; reach *= 2) {
      const int lane = ancestor >= index - lane_index() ? ancestor & 31 : lane_index();
      bits |= __shfl_sync(kAllLanes, bits, lane);
      ancestor = __shfl_sync(kAllLanes, ancestor, lane);
    }
    if (index < slots) own_word[index] = bits, beyond[index] = ancestor;
  }

  // A parent precedes its children, so a walk to the root meets a row's words from last to first.
  // A long row has been cleared beforehand, so the words between its ancestors are skipped.
  __device__ void write_mask_row(int index, int words, u32* row) const {
    int ancestor = index;
#pragma unroll 1
    for (int word = kLongRows ? index >> 5 : words - 1; word >= 0;
         word = kLongRows ? ancestor >> 5 : word - 1) {
      u32 bits = 0;
      if (ancestor >= word * 32) bits = own_word[ancestor], ancestor = beyond[ancestor];
      row[word] = bits;
    }
  }
};

struct Shared {
  union {
    Table::Staged staged;
#if PARALLEL
    ParallelSearch search;
#endif
  };
  Candidate nodes[MAX_NODES + kSpareEntries];
  Links links;
  int count;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Returns the node count, and leaves the nodes for the whole block to read.
__device__ inline int find_nodes(Table& table, int budget, double min_score, Shared& shared) {
#if PARALLEL
  if (shared.search.run(table, budget, shared.nodes)) {
    __syncthreads();
    if (min_score != min_score) return budget + 1;
    int count = 1;  // the scores are sorted
    for (int step = 1 << (31 - __clz(budget)); step; step /= 2) {
      if (count + step <= budget + 1 && shared.nodes[count + step - 1].score > min_score)
        count += step;
    }
    return count;
  }
  __syncthreads();
  table.stage();
  __syncthreads();
#endif
  if (threadIdx.x < kWarpSize) {
    const int count = best_first(table, budget, min_score, shared.nodes);
    if (threadIdx.x == 0) shared.count = count;
  }
  __syncthreads();
  return shared.count;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tree_build(const float* top_log_probs, const int* top_token_ids, const int* root_token,
               int depth, int width, int budget, double min_score, int pad_token,
               int* __restrict__ num_nodes, int* __restrict__ tokens, int* __restrict__ parents,
               int* __restrict__ depths, double* __restrict__ scores, int* __restrict__ next_token,
               int* __restrict__ next_sibling, u32* __restrict__ visibility) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const Candidate* nodes = shared.nodes;
  Links& links = shared.links;

  const i64 request = blockIdx.x;
  const i64 table_start = request * depth * width;
  const int slots = budget + 1;
  const int words = (slots + 31) / 32;
  wait_for_earlier_kernels();  // no input is __restrict__, or its loads could move above this
  const int root = root_token[request];

  Table table{top_log_probs + table_start, shared.staged, depth, width, min(width, budget)};
#if PARALLEL
  shared.search.inspect(table);
#else
  table.stage();
#endif
#pragma unroll 1
  for (int i = threadIdx.x; i < slots; i += THREADS) links.clear(i);
  // Most of a large mask is 0, and this way those words are written side by side.
  for (int i = threadIdx.x; kLongRows && i < slots * words; i += THREADS)
    visibility[request * slots * words + i] = 0;
  __syncthreads();

  const int count = find_nodes(table, budget, min_score, shared);
  if (threadIdx.x == 0) num_nodes[request] = count;
#pragma unroll 1
  for (int i = threadIdx.x; i < words * 32; i += THREADS) links.add(i, count, slots, nodes);
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < slots; i += THREADS) {
    Candidate node = {i == 0 ? 0.0 : minus_infinity(), 0, 0};
    int token = i == 0 ? root : pad_token;
    if (0 < i && i < count) {
      node = nodes[i];
      token = top_token_ids[table_start + (node.depth() - 1) * width + node.rank()];
    }
    const i64 at = request * slots + i;
    parents[at] = 0 < i && i < count ? node.parent() : -1;
    depths[at] = node.depth();
    scores[at] = node.score;
    next_token[at] = links.first_child[i];
    next_sibling[at] = links.next_sibling[i];
    links.write_mask_row(i, words, visibility + at * words);
    tokens[at] = token;  // last, to give its load time to arrive
  }
}
