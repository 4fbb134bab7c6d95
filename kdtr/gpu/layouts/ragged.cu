// Writes a ragged mask: each request's [N, prefix + N] matrix, flattened and concatenated. The grid
// is [request, node], and a CTA writes the bytes that start in its node's row.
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
  for (u32 request = threadIdx.x % kWarpSize; request < blockIdx.x; request += kWarpSize)
    sum += bytes_for(slots, i64(clamp(prefix_len[request], 0, max_prefix)) + slots);
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  return sum;
}

// The byte that starts at this node and key. It may run on into later rows.
__device__ inline u32 mask_byte(const TreeView& tree, const u32* visibility, i64 prefix, int node,
                                i64 key, int window) {
  if (key + BITS <= 0 && !window) return (1u << BITS) - 1;
  u32 byte = 0;
  for (int bit = 0; bit < BITS && node < tree.slots; ++bit) {
    byte |= u32(tree.sees(visibility, node, key, window)) << bit;
    if (++key == tree.slots) {
      key = -prefix;
      ++node;
    }
  }
  return byte;
}

extern "C" __global__ void layouts_ragged(const INTS(num_nodes), int slots,
                                          const u32* __restrict__ visibility,
                                          const INTS(prefix_len), int max_prefix, int batch,
                                          int window, unsigned char* __restrict__ mask,
                                          INDEX* __restrict__ indptr) {
  const int node = blockIdx.y;
  if (blockIdx.x == 0 && node == 0 && threadIdx.x == 0) indptr[0] = 0;
  if (batch == 0) return;

  const TreeView tree(num_nodes, slots);
  const i64 prefix = clamp(prefix_len[blockIdx.x], 0, max_prefix);
  const i64 columns = prefix + slots;
  const i64 start = bytes_before(prefix_len, max_prefix, slots);
  const i64 size = bytes_for(slots, columns);
  if (node == 0 && threadIdx.x == 0) indptr[blockIdx.x + 1] = INDEX(start + size);

  const i64 root_entry = node * columns + prefix;
  const i64 row_end = bytes_for(node + 1, columns);
  for (i64 i = bytes_for(node, columns) + threadIdx.x; i < row_end; i += blockDim.x)
    mask[start + i] = mask_byte(tree, visibility, prefix, node, i * BITS - root_entry, window);

  const i64 longest = bytes_for(slots, i64(max_prefix) + slots);
  const i64 unused = start + size + (batch - 1 - i64(blockIdx.x)) * longest;
  for (i64 i = node * blockDim.x + threadIdx.x; i < longest - size; i += slots * blockDim.x)
    mask[unused + i] = FILLER;
}
