// One CTA builds one request's tree from a lattice. All threads stage the lattice in shared memory,
// one warp runs the best-first search, and then all write the outputs (tree_writer.cuh).
//
// The priority queue is a sorted list in shared memory: first the nodes picked so far, then the
// frontier, which holds each node's best child that is not yet a node. A pop only advances an
// index. It has two successors: its own best child, and its parent's next best. Rows are in no
// order and a tree visits few of them, so none is sorted: the lanes take a column each and reduce.
//
// Scores need only subtractions, so the compiler has no multiply-add to fuse and change their bits.
// Defined by the launcher: MAX_NODES; THREADS; STAGED_ENTRIES; SHARED_BYTES, the room for
// SharedStorage.

#include "tree/tree_writer.cuh"

constexpr u32 kInfiniteCost = 0x7f800000;
constexpr u32 kNoColumn = kIntMax;  // above every cost

// An entry's cost is its magnitude. As float bits it orders like an integer, subnormals included.
// NaN costs infinity and a positive entry nothing, so that no child ever beats its parent.
__device__ inline u32 cost_of(float entry) {
  const u32 bits = __float_as_uint(entry), magnitude = bits & kIntMax;
  return magnitude > kInfiniteCost ? kInfiniteCost : bits == magnitude ? 0 : magnitude;
}

// A frontier entry. Once popped, it stays in the list as the record of its node.
struct alignas(16) Candidate {
  double score;
  u32 links;  // high to low, 16 bits each: previous sibling (0 for none), parent
  u32 place;  // high to low: the lattice row that it is in (16 bits), depth (8), column (8)

  __device__ int parent() const { return links & 0xffff; }
  __device__ int prev_sibling() const { return links >> 16; }
  __device__ bool is_first_child() const { return prev_sibling() == 0; }
  __device__ int row() const { return place >> 16; }
  __device__ int depth() const { return place >> 8 & 0xff; }
  __device__ int column() const { return place & 0xff; }
};

// Whether a's column tuple is the smaller. Neither is an ancestor of the other, so the two paths
// part below some node. Only tied scores get here.
__device__ inline bool tuple_precedes(Candidate a, Candidate b, const Candidate* list) {
#pragma unroll 1
  while (a.parent() != b.parent()) {
    // A parent precedes its children, so the later of the two is no common ancestor.
    const bool a_climbs = a.parent() > b.parent();
    const Candidate above = list[max(a.parent(), b.parent())];
    if (a_climbs) a = above;
    if (!a_climbs) b = above;
  }
  return a.column() < b.column();
}

// The children of one node. `kStaged` also means that a row fits the warp.
template <bool kStaged>
struct Row {
  static constexpr int kPerLane = kStaged ? 1 : 2;
  u32 costs[kPerLane];

  // The columns in `taken` are left out, and all of them if `width` is 0.
  __device__ Row(const float* entries, const u32* staged, int start, int width, u64 taken) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int column = i * kWarpSize + lane_index();
      u32 cost = kNoColumn;
      if (column < width)
        cost = kStaged ? staged[start + column] : cost_of(entries[start + column]);
      costs[i] = u32(taken >> i * kWarpSize) >> lane_index() & 1 ? kNoColumn : cost;
    }
  }

  // The best child's score, and its column, or -1 if no child is left. Different costs may round to
  // one score, so the winner is the first column with that score, not with the least cost.
  __device__ int best(double parent_score, double& score) const {
    const int least = __reduce_min_sync(kAllLanes, int(min(costs[0], costs[kPerLane - 1])));
    score = parent_score - to_double(__uint_as_float(least));
    int column = -1;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) {
      // kNoColumn is a NaN, which equals nothing.
      const double own = parent_score - to_double(__uint_as_float(costs[i]));
      const u32 winners = __ballot_sync(kAllLanes, own == score);
      if (i == kPerLane - 1 || winners) column = __ffs(winners) - 1 + (winners ? i * kWarpSize : 0);
    }
    return column;
  }
};

struct SharedStorage {
  u32 staged[STAGED_ENTRIES];
  Candidate list[MAX_NODES + 2];  // with room for the entries that an insertion pushes out
  u64 taken[MAX_NODES];           // for each node, the columns of its children so far
  Links links;
  int count;
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// Called by one warp. Fills the list from index 1 on, and returns the node count. `min_score` is
// NaN when there is none. A pop is one long chain of dependent instructions, so `kOnePass`, for a
// frontier that fits the warp, saves much of its time by removing a branch.
template <bool kStaged, bool kOnePass>
__device__ inline int search(const float* entries, int depth, int width, int limit,
                             double min_score, SharedStorage& shared) {
  const int lane = threadIdx.x;
  Candidate* list = shared.list;
  Candidate first = {0, 0, 1 << 8};
  const int first_column = Row<kStaged>(entries, shared.staged, 0, width, 0).best(0, first.score);
  first.place += first_column;
  if (lane == 0) list[0].score = 0, list[1] = first;

#pragma unroll 1
  for (int index = 1, end = 2;; ++index) {
    __syncwarp();
    const Candidate best = list[index];
    Candidate entry = list[max(end - 1 - lane, index)];
    const u64 taken = shared.taken[best.parent()] | 1ull << best.column();
    const int below = best.depth() * width + best.column();
    const Row<kStaged> children(entries, shared.staged, below * width,
                                best.depth() < depth ? width : 0, 0);
    const Row<kStaged> siblings(entries, shared.staged, best.row() * width, width, taken);

    // A successor that does not exist scores NaN. It beats nothing, and is not inserted.
    Candidate child = {0, u32(index), u32(below << 16 | (best.depth() + 1) << 8)};
    Candidate sibling = {0, u32(index << 16 | best.parent()), best.place & ~0xffu};
    const int child_column = children.best(best.score, child.score);
    const int sibling_column = siblings.best(list[best.parent()].score, sibling.score);
    const bool has_child = child.score == child.score, has_sibling = sibling.score == sibling.score;
    child.place += child_column, sibling.place += sibling_column;
    const bool child_first = (child.score > sibling.score) |
                             ((child.score == sibling.score) & (best.column() < sibling_column));
    int child_at = end + (has_sibling & !child_first), sibling_at = end + child_first;

    // The lanes shift 32 entries at a time, from the last, to make room for the two.
    int last = end - 1;
#pragma unroll 1
    do {
      const int at = last - lane;
      last -= kWarpSize;
      const Candidate upcoming = kOnePass ? entry : list[max(last - lane, index)];
      bool behind_child = (at > index) & (child.score > entry.score);
      bool behind_sibling = (at > index) & (sibling.score > entry.score);
      if ((at > index) & ((child.score == entry.score) | (sibling.score == entry.score))) {
        if (child.score == entry.score) behind_child = tuple_precedes(child, entry, list);
        if (sibling.score == entry.score) behind_sibling = tuple_precedes(sibling, entry, list);
      }
      __syncwarp();
      child_at -= __popc(__ballot_sync(kAllLanes, behind_child));
      sibling_at -= __popc(__ballot_sync(kAllLanes, behind_sibling));
      if (at > index) list[at + int(behind_child) + int(behind_sibling)] = entry;
      entry = upcoming;
    } while (!kOnePass && last > index);
    if (lane == 0 && has_child) list[child_at] = child;
    if (lane == 1 && has_sibling) list[sibling_at] = sibling;
    if (lane == 2) shared.taken[best.parent()] = taken;
    end = min(end + has_child + has_sibling, limit);  // a later entry could never be popped

    // Tested last, to keep it off the critical path. The insertion only changed later entries.
    const bool stops = best.score <= min_score;
    if (stops | (index + 1 == end)) return index + !stops;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    tree_build_lattice(const float* edge_log_probs, const INTS(top_token_ids),
                       const INTS(root_token), const INTS(max_nodes), int depth, int width,
                       int budget, double min_score, int pad_token, int* __restrict__ num_nodes,
                       int* __restrict__ tokens, int* __restrict__ parents,
                       int* __restrict__ depths, double* __restrict__ scores,
                       int* __restrict__ next_token, int* __restrict__ next_sibling,
                       u32* __restrict__ visibility, const StepArrays step) {
  constexpr int kLoadsAtOnce = 8;
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(dynamic_shared());
  TreeWriter writer{shared.links, step,   budget + 1, num_nodes,    tokens,    parents,
                    depths,       scores, next_token, next_sibling, visibility};
  const int size = depth * width * width;
  const float* entries = edge_log_probs + i64(blockIdx.x) * size;
  const bool is_staged = width <= kWarpSize && size <= STAGED_ENTRIES;
  pdl_wait();
  pdl_launch_dependents();
  const auto root = root_token.load(blockIdx.x);
  const auto most = max_nodes.load(blockIdx.x, kIntMax);

#pragma unroll 1
  for (int first = threadIdx.x; is_staged && first < size; first += kLoadsAtOnce * THREADS) {
    // All loads are issued before any is used, so that their latencies overlap.
    float loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) loaded[i] = entries[min(first + i * THREADS, size - 1)];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i)
      if (first + i * THREADS < size) shared.staged[first + i * THREADS] = cost_of(loaded[i]);
  }
#pragma unroll 1
  for (int i = threadIdx.x; i <= budget; i += THREADS) shared.taken[i] = 0;
  writer.begin();
  __syncthreads();

  if (threadIdx.x < kWarpSize) {
    const int limit = clamp<int>(most, 1, budget + 1);
    int count = 1;
    if (size > 0 && limit > 1) {
      // A pop adds at most one entry to the frontier, which is also cut to the slots that are left.
      const bool one_pass = limit <= 2 * kWarpSize + 2;
      count = !is_staged ? search<false, false>(entries, depth, width, limit, min_score, shared)
              : one_pass ? search<true, true>(entries, depth, width, limit, min_score, shared)
                         : search<true, false>(entries, depth, width, limit, min_score, shared);
    }
    if (threadIdx.x == 0) shared.count = count;
  }
  __syncthreads();
  const auto token_ids = top_token_ids + i64(blockIdx.x) * depth * width;
  writer.write(shared.list, shared.count, token_ids, width, root, pad_token);
}
