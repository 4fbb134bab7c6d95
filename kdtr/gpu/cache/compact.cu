// Moves the accepted path's cache rows to the front of the tree's slots, in place.
//
// The grid is [request, tensor, range of columns]. A CTA reads its columns of every row of the path
// into shared memory before it writes any, so sources and destinations may overlap in any order.
// The tensors' addresses are a kernel parameter, so a call needs no host-to-device copy.
// Defined by the launcher: UNIT, the bytes of one load or store; ROW_AXES, MAX_LAYOUTS, MAX_TENSORS
// and MAX_NODES.

#include "runtime/page_table.cuh"
#include "runtime/ptx/ptx.cuh"

struct alignas(UNIT) Unit {
  char bytes[UNIT];
};

// How positions map to a tensor's rows. Each cache group has its own.
struct Paging {
  PageTable table;
  int pages, page_size, max_pages;
};

// A row is what a tensor holds for one page and slot: contiguous runs of `run` units, repeated
// along up to ROW_AXES strided axes. Sizes and strides are in units. The launcher fills this and
// `Tensors`, so their layouts must match its declarations in Python.
struct Layout {
  Paging paging;
  i64 page_stride, slot_stride, strides[ROW_AXES];
  int sizes[ROW_AXES], run;

  __device__ int columns() const {
    int count = run;
    for (int size : sizes) count *= size;
    return count;
  }

  __device__ i64 offset(int column) const {
    i64 at = column % run;
    column /= run;
    for (int axis = 0; column > 0; column /= sizes[axis++])
      at += column % sizes[axis] * strides[axis];
    return at;
  }
};

struct Tensors {
  Layout layouts[MAX_LAYOUTS];
  Unit* data[MAX_TENSORS];
  unsigned char layout_of[MAX_TENSORS];
};

struct Move {
  i64 from, to;  // equal for a row that stays
};

extern "C" __global__ void cache_compact(const __grid_constant__ Tensors tensors,
                                         const INTS(prefix_len), const INTS(accepted_path),
                                         const INTS(commit_len), int slots, int advanced) {
  constexpr int kStaged = 1536;
  static_assert(kStaged >= MAX_NODES);
  __shared__ Move moves[MAX_NODES];
  __shared__ Unit staged[kStaged];

  const i64 request = blockIdx.x;
  const Layout& layout = tensors.layouts[tensors.layout_of[blockIdx.y]];
  const PageTable& page_table = layout.paging.table;
  const int page_size = layout.paging.page_size;
  Unit* const data = tensors.data[blockIdx.y];
  const auto path = accepted_path + request * slots;
  pdl_wait();
  pdl_launch_dependents();
  // Loaded before the length is known, so that the two loads' latencies overlap.
  const int first_node = path[min(int(threadIdx.x), slots - 1)];
  const int table_row = page_table.row(request);
  const int length = clamp(commit_len[request], 0, slots);
  const int prefix = u32(prefix_len[request]) - (advanced ? length : 0);

  // Sets `row` to a node's offset in the tensor. Returns false if its position or page is out of
  // range.
  const auto locate = [&](int node, i64& row) {
    const i64 position = i64(prefix) + node;
    if (node < 0 || prefix < 0 || position >= i64(layout.paging.max_pages) * page_size)
      return false;
    const int page = page_table.page(table_row, u32(position) / page_size);
    row = page * layout.page_stride + u32(position) % page_size * layout.slot_stride;
    return in_range(page, layout.paging.pages);
  };
  for (int j = threadIdx.x; j < length; j += blockDim.x) {
    Move move;
    const bool legal =
        locate(j == threadIdx.x ? first_node : path[j], move.from) & locate(j, move.to);
    moves[j] = legal ? move : Move{};
  }
  if (length == 0) return;

  const int columns = layout.columns(), share = ceil_div(columns, gridDim.z);
  const int end = min(int(blockIdx.z + 1) * share, columns);
  for (int begin = blockIdx.z * share; begin < end; begin += kStaged / length) {
    const int width = min(kStaged / length, end - begin);
    const auto for_each_move = [&](auto action) {
      __syncthreads();
#pragma unroll 2
      for (int i = threadIdx.x; i < length * width; i += blockDim.x) {
        const Move move = moves[i / width];
        if (move.from != move.to) action(staged[i], move, data + layout.offset(begin + i % width));
      }
    };
    for_each_move([](Unit& held, Move move, Unit* column) { held = column[move.from]; });
    for_each_move([](Unit& held, Move move, Unit* column) { column[move.to] = held; });
  }
}
