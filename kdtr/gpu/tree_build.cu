// One block builds one request's tree. All threads stage the table, one warp searches it, since
// each pop depends on the last, and then each thread writes out whole nodes.
//
// Scores need only additions, so there is no multiply-add for the compiler to fuse.
// Defined by the launcher: MAX_NODES, and THREADS, the block size.

#include "best_first.cuh"

struct Links {
  short parent[MAX_NODES];
  short first_child[MAX_NODES];
  short next_sibling[MAX_NODES];

  __device__ void clear(int index) {
    parent[index] = first_child[index] = next_sibling[index] = -1;
  }

  __device__ void add(int index, Candidate node) {
    parent[index] = node.parent();
    (node.rank() == 0 ? first_child[node.parent()] : next_sibling[node.elder()]) = index;
  }

  // A parent precedes its children, so a walk to the root meets a row's words from last to first.
  __device__ void write_mask_row(int index, int words, u32* row) const {
    int ancestor = index;
    for (int word = words - 1; word >= 0; --word) {
      u32 bits = 0;
      for (; ancestor >= word * 32; ancestor = parent[ancestor]) bits |= 1u << (ancestor & 31);
      row[word] = bits;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tree_build(const float* __restrict__ top_log_probs, const int* __restrict__ top_token_ids,
               const int* __restrict__ root_token, int depth, int width, int budget,
               double min_score, int pad_token, int* __restrict__ num_nodes,
               int* __restrict__ tokens, int* __restrict__ parents, int* __restrict__ depths,
               double* __restrict__ scores, int* __restrict__ next_token,
               int* __restrict__ next_sibling, u32* __restrict__ visibility) {
  __shared__ Table::Staged staged;
  __shared__ Candidate nodes[MAX_NODES + kSpareEntries];
  __shared__ Links links;
  __shared__ int count;

  const i64 request = blockIdx.x;
  const i64 table_start = request * depth * width;
  const int slots = budget + 1;
  const int root = root_token[request];

  Table table{top_log_probs + table_start, staged, depth, width, min(width, budget)};
  table.stage();
  for (int i = threadIdx.x; i < slots; i += THREADS) links.clear(i);
  __syncthreads();

  if (threadIdx.x < kWarpSize) {
    const int found = best_first(table, budget, min_score, nodes);
    if (threadIdx.x == 0) num_nodes[request] = count = found;
  }
  __syncthreads();

  for (int i = 1 + threadIdx.x; i < count; i += THREADS) links.add(i, nodes[i]);
  __syncthreads();

  const int words = (slots + 31) / 32;
  for (int i = threadIdx.x; i < slots; i += THREADS) {
    Candidate node = {i == 0 ? 0.0 : minus_infinity(), 0, 0};
    int token = i == 0 ? root : pad_token;
    if (0 < i && i < count) {
      node = nodes[i];
      token = top_token_ids[table_start + (node.depth() - 1) * width + node.rank()];
    }
    const i64 at = request * slots + i;
    parents[at] = links.parent[i];
    depths[at] = node.depth();
    scores[at] = node.score;
    next_token[at] = links.first_child[i];
    next_sibling[at] = links.next_sibling[i];
    links.write_mask_row(i, words, visibility + at * words);
    tokens[at] = token;  // last, to give its load time to arrive
  }
}
