// One CTA builds one request's tree, so that the search stays in shared memory. Either all threads
// select the nodes together (parallel_select.cuh), or they stage the table for one warp's serial
// search (best_first.cuh), which is the fallback and is also faster for a small budget. Then
// tree_writer.cuh writes the outputs.
//
// Scores need only additions, so the compiler has no multiply-add to fuse and change their bits.
// Defined by the launcher: MAX_NODES; THREADS; PARALLEL; SHARED_BYTES, the room for SharedStorage.

#include "tree/best_first.cuh"
#include "tree/tree_writer.cuh"
#if PARALLEL
#include "tree/parallel_select.cuh"
#endif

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
    tree_build(const float* top_log_probs, const INTS(top_token_ids), const INTS(root_token),
               const INTS(max_nodes), int depth, int width, int budget, double min_score,
               int pad_token, int* __restrict__ num_nodes, int* __restrict__ tokens,
               int* __restrict__ parents, int* __restrict__ depths, double* __restrict__ scores,
               int* __restrict__ next_token, int* __restrict__ next_sibling,
               u32* __restrict__ visibility, const StepArrays step) {
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(dynamic_shared());
  TreeWriter writer{shared.links, step,   budget + 1, num_nodes,    tokens,    parents,
                    depths,       scores, next_token, next_sibling, visibility};
  const i64 table_start = i64(blockIdx.x) * depth * width;
  pdl_wait();
  pdl_launch_dependents();
  const auto root = root_token.load(blockIdx.x);
  const auto limit = max_nodes.load(blockIdx.x, kIntMax);

  DraftTable table{top_log_probs + table_start, shared.staged, depth, width, min(width, budget)};
#if PARALLEL
  shared.select.inspect(table);
#else
  table.stage();
#endif
  writer.begin();
  __syncthreads();

  // Under a lower limit, the search would end sooner with the same nodes.
  const int count = clamp<int>(limit, 1, find_nodes(table, budget, min_score, shared));
  writer.write(shared.nodes, count, top_token_ids + table_start, width, root, pad_token);
}
