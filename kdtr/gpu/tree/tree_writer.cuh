// Writes one request's outputs, once a search has left its nodes in shared memory. Each thread
// writes all outputs of its nodes.
// Defined by the launcher: MAX_NODES, THREADS.
#pragma once

#include "runtime/warp.cuh"

constexpr bool kLongRows = MAX_NODES > 128;

struct Links {
  short first_child[MAX_NODES];
  short next_sibling[MAX_NODES];
  u32 own_word[MAX_NODES];            // the word of a node's mask row that holds its own bit
  short earlier_ancestor[MAX_NODES];  // its nearest ancestor in an earlier word, or -1

  __device__ void clear(int index) { first_child[index] = next_sibling[index] = -1; }

  // Called by a whole warp, for the 32 nodes of one mask word. Pointer jumping collects each node's
  // ancestors within that word.
  template <typename Node>
  __device__ void add(int index, int count, int slots, const Node* nodes) {
    int ancestor = -1;
    if (0 < index && index < count) {
      const Node node = nodes[index];
      ancestor = node.parent();
      (node.is_first_child() ? first_child[ancestor] : next_sibling[node.prev_sibling()]) = index;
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

// The arrays with which `DecodeStep` has the builder write each node's position, and empty the tree
// of a padding request. Otherwise all are null. Filled by the launcher, so the layout must match
// its declaration in Python.
struct StepArrays {
  INTS(prefix_len);
  INTS(max_commit);
  int* positions;
};

struct TreeWriter {
  Links& links;
  const StepArrays& step;
  int slots;
  int* __restrict__ num_nodes;
  int* __restrict__ tokens;
  int* __restrict__ parents;
  int* __restrict__ depths;
  double* __restrict__ scores;
  int* __restrict__ next_token;
  int* __restrict__ next_sibling;
  u32* __restrict__ visibility;
  decltype(step.prefix_len)::Loaded prefix;
  decltype(step.max_commit)::Loaded max_commit;

  __device__ int words() const { return (slots + 31) / 32; }

  // Called by the whole CTA, which must synchronise before `write`.
  __device__ void begin() {
    prefix = step.prefix_len.load(blockIdx.x, 0);
    max_commit = step.max_commit.load(blockIdx.x, 1);
#pragma unroll 1
    for (int i = threadIdx.x; i < slots; i += THREADS) links.clear(i);
    // Most of a large mask is 0, so it is cleared here with coalesced stores.
    for (int i = threadIdx.x; kLongRows && i < slots * words(); i += THREADS)
      visibility[i64(blockIdx.x) * slots * words() + i] = 0;
  }

  // Called by the whole CTA. `token_ids` is the request's own [D, width] table.
  template <typename Node, typename Int>
  __device__ void write(const Node* nodes, int count, Ints<Int> token_ids, int width, int root,
                        int pad_token) {
    const i64 request = blockIdx.x;
    if (threadIdx.x == 0) num_nodes[request] = max_commit > 0 ? count : 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < words() * 32; i += THREADS) links.add(i, count, slots, nodes);
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x; i < slots; i += THREADS) {
      Node node = {i == 0 ? 0.0 : minus_infinity(), 0, 0};
      LoadedInt<Int> token{i == 0 ? root : pad_token};
      if (0 < i && i < count) {
        node = nodes[i];
        token = token_ids.load((node.depth() - 1) * width + node.column());
      }
      const i64 at = request * slots + i;
      parents[at] = 0 < i && i < count ? node.parent() : -1;
      depths[at] = node.depth();
      if (step.positions) step.positions[at] = max_commit > 0 ? prefix + node.depth() : 0;
      scores[at] = node.score;
      next_token[at] = links.first_child[i];
      next_sibling[at] = links.next_sibling[i];
      links.write_mask_row(i, words(), visibility + at * words());
      tokens[at] = token;  // last, to give its load time to arrive
    }
  }
};
