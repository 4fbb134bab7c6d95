// One CTA walks one request's tree. The walk is serial, so the search is done beforehand: a thread
// for each node finds the child that matches the target's prediction there. One thread then follows
// the path, with a single shared-memory load for each step.
//
// Links are not trusted: every index is range-checked and every loop is bounded by the node count.
//
// `DecodeStep` also gives `prefix_len` and `root_token`, which are otherwise null. The prefix then
// grows by the committed length, and the last committed token becomes the root.
// Defined by the launcher: MAX_NODES.

#include "runtime/ptx/ptx.cuh"
#include "tree/siblings.cuh"

extern "C" __global__ void tree_accept(const INTS(tokens), const INTS(next_token),
                                       const INTS(next_sibling), const INTS(num_nodes),
                                       const INTS(target_predict), const INTS(stop_tokens),
                                       const INTS(max_commit), int slots, int num_stop_tokens,
                                       int* __restrict__ accepted_path,
                                       int* __restrict__ accept_len, int* __restrict__ proposed,
                                       int* __restrict__ commit_len, const INTS(prefix_len),
                                       const INTS(root_token)) {
  __shared__ Sibling siblings[MAX_NODES];
  __shared__ int predicted[MAX_NODES];
  __shared__ int step[MAX_NODES];  // each node's first child, and then the one that the walk takes
  __shared__ int path[MAX_NODES];
  __shared__ int path_length, committed;

  pdl_wait();
  pdl_launch_dependents();
  const i64 request = blockIdx.x;
  const i64 start = request * slots;
  const auto limit = max_commit.load(request, slots);
  const auto given_count = num_nodes.load(request);
  const auto prefix = prefix_len.load(request, 0);

  // Padding is staged too, so that these loads need not wait for the count.
  for (int i = threadIdx.x; i < slots; i += blockDim.x) {
    siblings[i] = {tokens[start + i], next_sibling[start + i]};
    predicted[i] = target_predict[start + i];
    step[i] = next_token[start + i];
  }
  const int count = limit > 0 ? clamp<int>(given_count, 0, slots) : 0;
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += blockDim.x)
    step[i] = find_child(siblings, count, step[i], predicted[i]);
  __syncthreads();

  if (threadIdx.x == 0) {
    int length = 0;
    for (int node = 0; node >= 0 && length < count; node = step[node]) path[length++] = node;
    path_length = length;
    committed = clamp<int>(limit, 0, length);
  }
  __syncthreads();

  // An accepted draft is the prediction at its parent, so the path's predictions are `proposed`.
  const int length = path_length;
  if (num_stop_tokens > 0) {
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
      for (int s = 0; s < num_stop_tokens; ++s) {
        if (predicted[path[i]] == stop_tokens[s]) atomicMin(&committed, i + 1);
      }
    }
    __syncthreads();
  }

  for (int i = threadIdx.x; i < slots; i += blockDim.x) {
    accepted_path[start + i] = i < length ? path[i] : -1;
    proposed[start + i] = i < committed ? predicted[path[i]] : -1;
  }
  if (threadIdx.x == 0) {
    accept_len[request] = length;
    commit_len[request] = committed;
    if (prefix_len && committed > 0) {
      prefix_len.data[request] = int(u32(prefix) + committed);
      root_token.data[request] = predicted[path[committed - 1]];
    }
  }
}
