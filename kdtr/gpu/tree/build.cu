// One CTA builds one request's tree, so that the search stays in shared memory. Either all threads
// select the nodes together (parallel_select.cuh), or they stage the table for one warp's serial
// search (best_first.cuh), which is the fallback and is also faster for a small budget. Then each
// thread writes all outputs of its nodes.
//
// Scores need only additions, so the compiler has no multiply-add to fuse and change their bits.
// Defined by the launcher: MAX_NODES; THREADS; PARALLEL; SHARED_BYTES, the room for SharedStorage.

#include "runtime/warp.cuh"
#include "tree/best_first.cuh"
#if PARALLEL
#include "tree/parallel_select.cuh"
#endif

constexpr bool kLongRows = MAX_NODES > 128;

struct Links {
  short first_child[MAX_NODES];
  short next_sibling[MAX_NODES];
  u32 own_word[MAX_NODES];            // the word of a node's mask row that holds its own bit
  short earlier_ancestor[MAX_NODES];  // its nearest ancestor in an earlier word, or -1

  __device__ void clear(int index) { first_child[index] = next_sibling[index] = -1; }

  // Called by a whole warp, for the 32 nodes of one mask word. Pointer jumping collects each node's
  // ancestors within that word.
  __device__ void add(int index, int count, int slots, const Candidate* nodes) {
    int ancestor = -1;
    if (0 < index && index < count) {
      const Candidate node = nodes[index];
      ancestor = node.parent();
      (node.rank() == 0 ? first_child[ancestor] : next_sibling[node.prev_sibling()]) = index;
    }
    u32 bits = 1u << lane_index();
#pragma unroll
    for (int reach = 1; reach < kWarpSize; reach *= 2) {
      const int lane = ancestor >= index - lane_index() ? ancestor & 31 : lane_index();
      bits |= __shfl_sync(kAllLanes, bits, lane);
      ancestor = __shfl_sync(kAllLanes, ancestor, lane);
    }
    if (index < slots) own_word[index] = bits, earlier_ancestor[index] = ancestor;
  }

  // A parent precedes its children, so a walk to the root meets a row's words from last to first.
  // A long row has been cleared beforehand, so the words between its ancestors are skipped.
  __device__ void write_mask_row(int index, int words, u32* row) const {
    int ancestor = index;
#pragma unroll 1
    for (int word = kLongRows ? index >> 5 : words - 1; word >= 0;
         word = kLongRows ? ancestor >> 5 : word - 1) {
      u32 bits = 0;
      if (ancestor >= word * 32) bits = own_word[ancestor], ancestor = earlier_ancestor[ancestor];
      row[word] = bits;
    }
  }
};

struct SharedStorage {
  union {
    DraftTable::Staged staged;
#if PARALLEL
    ParallelSelect select;
#endif
  };
  Candidate nodes[MAX_NODES + kSpareEntries];
  Links links;
  int count;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// Returns the node count, and leaves the nodes for the whole CTA to read.
__device__ inline int find_nodes(DraftTable& table, int budget, double min_score,
                                 SharedStorage& shared) {
#if PARALLEL
  if (shared.select.run(table, budget, shared.nodes)) {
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
    tree_build(const float* top_log_probs, const Ints top_token_ids, const Ints root_token,
               int depth, int width, int budget, double min_score, int pad_token,
               int* __restrict__ num_nodes, int* __restrict__ tokens, int* __restrict__ parents,
               int* __restrict__ depths, double* __restrict__ scores, int* __restrict__ next_token,
               int* __restrict__ next_sibling, u32* __restrict__ visibility) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(dynamic_shared());
  const Candidate* nodes = shared.nodes;
  Links& links = shared.links;

  const i64 request = blockIdx.x;
  const i64 table_start = request * depth * width;
  const int slots = budget + 1;
  const int words = (slots + 31) / 32;
  pdl_wait();  // inputs are not __restrict__, because that would let their loads move above this
  const int root = root_token[request];

  DraftTable table{top_log_probs + table_start, shared.staged, depth, width, min(width, budget)};
#if PARALLEL
  shared.select.inspect(table);
#else
  table.stage();
#endif
#pragma unroll 1
  for (int i = threadIdx.x; i < slots; i += THREADS) links.clear(i);
  // Most of a large mask is 0, so it is cleared here with coalesced stores.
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
