// Writes a dense mask, whose rows are all max_prefix + N long. The grid is [request, node, part of
// the row], so that no index needs a division. For a mask over the tree alone, `prefix_len`,
// `depths` and `positions` are null.
// Defined by the launcher: ENTRY, an unsigned type of an entry's size.

#include "layouts/trees.cuh"

extern "C" __global__ void layouts_dense(const INTS(num_nodes), int slots,
                                         const u32* __restrict__ visibility, const INTS(depths),
                                         const INTS(prefix_len), int max_prefix, int left_padded,
                                         int window, u32 hidden, u32 seen, ENTRY* __restrict__ mask,
                                         i64* __restrict__ positions) {
  const TreeView tree(num_nodes, slots);
  const int node = blockIdx.y;
  const i64 prefix = prefix_len ? clamp(prefix_len[blockIdx.x], 0, max_prefix) : 0;
  const i64 root_column = left_padded ? max_prefix : prefix;
  const i64 columns = i64(max_prefix) + slots;
  ENTRY* row = mask + (tree.first + node) * columns;
  const i64 first_key = max(-prefix, i64(tree.first_key(visibility, node, window)));
  write_row(row, root_column, root_column + slots, [&](u32 column) {
    const i64 key = column - root_column;
    return (key < 0 ? key >= first_key : tree.sees(visibility, node, key, window)) ? seen : hidden;
  });
  if (const u32 rest = max_prefix - root_column)
    write_row(row + root_column + slots, rest, rest, [&](u32) { return hidden; });
  if (positions && blockIdx.z == 0 && threadIdx.x == 0) {
    positions[tree.first + node] = prefix + tree.value(depths, node);
  }
}
