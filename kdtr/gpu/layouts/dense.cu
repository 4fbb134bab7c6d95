// Writes a dense mask, whose rows are all max_prefix + N long. The grid is [request, node, part of
// the row], so that no index needs a division. For a mask over the tree alone, `prefix_len`,
// `depths` and `positions` are null.
// Defined by the launcher: ENTRY, an unsigned type of an entry's size.

#include "layouts/trees.cuh"

extern "C" __global__ void layouts_dense(const INTS(num_nodes), int slots, const u32* visibility,
                                         const INTS(depths), const INTS(prefix_len), int max_prefix,
                                         int left_padded, int window, u32 hidden, u32 seen,
                                         ENTRY* __restrict__ mask, i64* __restrict__ positions) {
  pdl_wait();
  pdl_launch_dependents();
  const TreeView tree(num_nodes, slots);
  const int node = blockIdx.y;
  const i64 prefix = prefix_len ? clamp(prefix_len[blockIdx.x], 0, max_prefix) : 0;
  const i64 root_column = left_padded ? max_prefix : prefix;
  const i64 columns = i64(max_prefix) + slots;
  ENTRY* row = mask + (tree.first + node) * columns;
  const i64 first_key = clamp(i64(tree.warp_first_key(visibility, node, window)), -prefix, i64(0));
  fill(row, root_column + first_key, hidden);
  fill(row + root_column + first_key, -first_key, seen);
  fill(row + root_column + slots, max_prefix - root_column, hidden);
  for (u32 key = row_thread(); key < slots; key += row_threads())
    row[root_column + key] = tree.sees(visibility, node, key, window) ? seen : hidden;
  if (positions && row_thread() == 0) {
    positions[tree.first + node] = prefix + tree.value(depths, node);
  }
}
