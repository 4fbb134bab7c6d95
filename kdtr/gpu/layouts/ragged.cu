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
  for (u32 request = threadIdx.x % kWarpSize; request < blockIdx.x; request += kWarpSize)
    sum += bytes_for(slots, i64(clamp(prefix_len[request], 0, max_prefix)) + slots);
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  return sum;
}

// The byte that starts at this node and key. It may run on into later rows.
__device__ inline u32 mask_byte(const TreeView& tree, const u32* visibility, i64 prefix, int node,
                                i64 key, int window) {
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
  const bool leads = node == 0 && blockIdx.z == 0 && threadIdx.x == 0;
  if (leads && blockIdx.x == 0) indptr[0] = 0;
  if (batch == 0) return;

  const TreeView tree(num_nodes, slots);
  const i64 prefix = clamp(prefix_len[blockIdx.x], 0, max_prefix);
  const i64 columns = prefix + slots;
  const i64 start = bytes_before(prefix_len, max_prefix, slots);
  const i64 size = bytes_for(slots, columns);
  if (leads) indptr[blockIdx.x + 1] = INDEX(start + size);

  const i64 begin = bytes_for(node, columns), root_entry = node * columns + prefix;
  const u32 plain = max(root_entry / BITS - begin, i64(0));
  const i64 first_key = tree.first_key(visibility, node, window);
  write_row(mask + start + begin, plain, bytes_for(node + 1, columns) - begin, [&](u32 i) {
    const i64 key = (begin + i) * BITS - root_entry;
    if (i >= plain) return mask_byte(tree, visibility, prefix, node, key, window);
    return (1u << BITS) - (1u << min(max(first_key - key, i64(0)), i64(BITS)));
  });

  const i64 longest = bytes_for(slots, i64(max_prefix) + slots);
  const i64 unused = start + size + (batch - 1 - i64(blockIdx.x)) * longest;
  const i64 share = bytes_for(1, max_prefix - prefix),
            rest = min(share, longest - size - node * share);
  if (rest > 0) write_row(mask + unused + node * share, rest, rest, [](u32) { return FILLER; });
}
