// Writes a ragged mask: each request's [N, prefix + N] matrix, flattened and concatenated. The grid
// is [request, node, part], and a node's CTAs write the bytes that start in its row.
//
// The buffer is sized for the longest prefix allowed, and its unused tail is set to FILLER. Each
// request fills as many bytes as it falls short of that longest size, working back from the end. It
// then needs only the sizes of earlier requests, so one launch is enough.
// Defined by the launcher: BITS (entries in a byte), INDEX (the offsets' type), FILLER.

#include "layouts/trees.cuh"

__device__ inline i64 bytes_for(int rows, i64 columns) {
  return (rows * columns + BITS - 1) / BITS;
}

// The size of all earlier requests, which each warp adds up for itself.
__device__ inline i64 bytes_before(const INTS(prefix_len), int max_prefix, int slots) {
  i64 sum = 0;
#pragma unroll 1
  for (u32 request = threadIdx.x % kWarpSize; request < blockIdx.x; request += kWarpSize)
    sum += bytes_for(slots, i64(clamp(prefix_len[request], 0, max_prefix)) + slots);
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  return sum;
}

extern "C" __global__ void layouts_ragged(const INTS(num_nodes), int slots, const u32* visibility,
                                          const INTS(prefix_len), int max_prefix, int batch,
                                          int window, unsigned char* __restrict__ mask,
                                          INDEX* __restrict__ indptr) {
  pdl_wait();
  pdl_launch_dependents();
  const int node = blockIdx.y;
  const bool leads = node == 0 && row_thread() == 0;
  if (leads && blockIdx.x == 0) indptr[0] = 0;
  if (batch == 0) return;

  const TreeView tree(num_nodes, slots);
  const i64 prefix = clamp(prefix_len[blockIdx.x], 0, max_prefix);
  const i64 first_key = tree.warp_first_key(visibility, node, window);
  const i64 columns = prefix + slots;
  const i64 start = bytes_before(prefix_len, max_prefix, slots);
  const i64 size = bytes_for(slots, columns);
  if (leads) indptr[blockIdx.x + 1] = INDEX(start + size);

  // The bytes that hold only prefix keys: hidden ones, one where the window starts, and seen ones.
  constexpr u32 kFull = (1u << BITS) - 1;
  const i64 begin = bytes_for(node, columns), root_entry = node * columns + prefix;
  const u32 plain = max(root_entry / BITS - begin, i64(0));
  const u64 hidden = max(root_entry + first_key - begin * BITS, i64(0));
  const u32 edge = min(i64(hidden / BITS), i64(plain));
  unsigned char* row = mask + start + begin;
  fill(row, edge, 0);
  if (edge < plain) {
    if (row_thread() == 0) row[edge] = kFull << hidden % BITS;
    fill(row + edge + 1, plain - edge - 1, kFull);
  }

  // In the other bytes a thread takes one entry. The last byte may run on into later rows.
  const u32 entries = (bytes_for(node + 1, columns) - begin - plain) * BITS;
  for (u32 i = row_thread(); i - lane_index() < entries; i += row_threads()) {
    int own = node;
    i64 key = (begin + plain) * BITS - root_entry + i;
    for (; i < entries && key >= slots; key -= columns) ++own;
    const bool seen = i < entries && own < slots && tree.sees(visibility, own, key, window);
    const u32 bits = __ballot_sync(kAllLanes, seen) >> lane_index();
    if (i < entries && i % BITS == 0) row[plain + i / BITS] = bits & kFull;
  }

  const i64 longest = bytes_for(slots, i64(max_prefix) + slots);
  const i64 unused = start + size + (batch - 1 - i64(blockIdx.x)) * longest;
  const i64 share = bytes_for(1, max_prefix - prefix),
            rest = min(share, longest - size - node * share);
  if (rest > 0) fill(mask + unused + node * share, rest, FILLER);
}
