// One thread walks one request's tree, since each step depends on the last. A kernel cannot refuse
// a bad link, so every loop is bounded and a link that leaves the tree counts as none.
#pragma once

#include <cstdint>

constexpr int kWalksPerBlock = 64;

struct Verified {
  const int32_t *tokens, *next_token, *next_sibling, *target_predict;  // [B, N]
  const int32_t* num_nodes;                                            // [B]
  const int32_t* stop_tokens;                                          // [S]
  const int32_t* max_commit;                                           // [B], or null
  int batch, slots, stop_count;
};

struct Walks {
  int32_t *accepted_path, *proposed;  // [B, N]
  int32_t *accept_len, *commit_len;   // [B]
};

// The highest-numbered child of `node` whose token is `wanted`, or -1.
__device__ inline int matching_child(const Verified& in, size_t root, int count, int node,
                                     int32_t wanted) {
  int match = -1, child = in.next_token[root + node];
  for (int step = 0; step < count && child > 0 && child < count; ++step) {
    if (in.tokens[root + child] == wanted) match = max(match, child);
    child = in.next_sibling[root + child];
  }
  return match;
}

__device__ inline bool is_stop(const Verified& in, int32_t token) {
  for (int i = 0; i < in.stop_count; ++i) {
    if (in.stop_tokens[i] == token) return true;
  }
  return false;
}

__global__ void accept_kernel(Verified in, Walks out) {
  const int b = blockIdx.x * blockDim.x + threadIdx.x;
  if (b >= in.batch) return;
  const size_t root = static_cast<size_t>(b) * in.slots;
  const int count = min(in.num_nodes[b], in.slots);
  const int room = in.max_commit ? in.max_commit[b] : count;

  int accepted = 0, committed = 0;
  bool stopped = false;
  for (int node = room > 0 ? 0 : -1; node != -1 && accepted < count;) {
    out.accepted_path[root + accepted++] = node;
    // The prediction is committed either way: as a matched draft, or as the bonus token.
    const int32_t token = in.target_predict[root + node];
    if (!stopped && committed < room) {
      out.proposed[root + committed++] = token;
      stopped = is_stop(in, token);
    }
    node = matching_child(in, root, count, node, token);
  }
  out.accept_len[b] = accepted;
  out.commit_len[b] = committed;
  for (int slot = accepted; slot < in.slots; ++slot) out.accepted_path[root + slot] = -1;
  for (int slot = committed; slot < in.slots; ++slot) out.proposed[root + slot] = -1;
}
