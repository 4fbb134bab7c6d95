// What hopper_ptx.cuh holds for the GPU, written from the PTX manual. Copies and products happen as
// late as they may, so that a missing wait shows.

#include <map>

inline char* aligned_shared() { return dynamic_shared(); }
inline void fence_for_tensor_cores() {}
inline void begin_products() {}
template <int>
void give_up_registers() {}
template <int>
void claim_registers() {}
template <typename T>
void pin(T&) {}

struct PhasedBarrier {
  int count, pending;
  u32 parity;
  Copies copies;
  int expected_bytes;
};

static std::map<u32, PhasedBarrier> phased_barriers;
static long polls_without_progress;

inline void barrier_init(u32 address, int count) { phased_barriers[address] = {count, count}; }

inline void barrier_arrive(u32 address) {
  PhasedBarrier& barrier = phased_barriers.at(address);
  polls_without_progress = 0;
  if (--barrier.pending) return;
  if (barrier.expected_bytes) host::fail("a barrier expects other bytes than its boxes bring");
  barrier.pending = barrier.count;
  barrier.parity ^= 1;
  land(barrier.copies);
}

inline void barrier_arrive_after_copies(u32 address) {
  auto& copies = phased_barriers.at(address).copies;
  for (const auto& copy : std::exchange(copies_in_flight[threadIdx.x], {})) copies.push_back(copy);
  barrier_arrive(address);
}

inline void barrier_expect(u32 address, int bytes) {
  phased_barriers.at(address).expected_bytes += bytes;
}

inline void prefetch_map(const TensorMap&) {}

// The shim's driver encodes a map as its pointer, three strides and the box's rows.
inline void copy_box(u32 to, const TensorMap& map, int channel, int head, int slot, int page,
                     u32 barrier) {
  const u64* words = map.words;
  if (to % 1024) host::fail("a box must start a round of the swizzle");
  for (u32 i = 0; i < words[4] * 8; ++i) {
    const u64 row = words[0] + head * words[1] + (slot + i / 8) * words[2] + page * words[3];
    const auto* from = reinterpret_cast<const char*>(row) + 2 * channel + i % 8 * 16;
    copy_async(to + (i ^ i / 8 % 8) * 16, from, true);
    barrier_expect(barrier, -16);
  }
}

inline void barrier_wait(u32 address, u32 parity) {
  for (const PhasedBarrier& barrier = phased_barriers.at(address); barrier.parity == parity;) {
    if (++polls_without_progress > 10'000'000) host::fail("deadlock at a barrier in shared memory");
    host::let_others_run();
  }
}

// For each thread, its batches of products; the last is still open.
static std::deque<std::vector<std::function<void()>>> product_batches[host::kMaxThreads];

inline void end_products() { product_batches[threadIdx.x].emplace_back(); }

template <int kBatchesLeft>
void wait_for_products() {
  auto& batches = product_batches[threadIdx.x];
  for (; batches.size() > kBatchesLeft + 1; batches.pop_front()) {
    for (const auto& run : batches.front()) run();
  }
}

// Element k, of 16, in row or column `index` of the operand that `descriptor` describes.
[[gnu::no_sanitize("undefined")]] inline float operand_at(u64 descriptor, bool by_rows, int index,
                                                          int k) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  u32 at = start + index / 8 * stride + index % 8 * 16 + k / 8 * leading + k % 8 * 2;
  if (descriptor >> 62) {
    at = start + (by_rows ? index / 64 * leading + index % 64 * 2 + k / 8 * stride + k % 8 * 128
                          : index / 8 * stride + index % 8 * 128 + k * 2);
    at ^= at >> 3 & 0x70;
  }
  return to_float(*reinterpret_cast<const ELEMENT*>(dynamic_shared() + at));
}

// `left(half, k)` gives this lane's two rows of the left operand.
template <int kColumns, bool kByRows, typename Left>
void start_product(float (*sums)[4], Left left, u64 b, bool add) {
  auto& batches = product_batches[threadIdx.x];
  if (batches.empty()) batches.emplace_back();
  batches.back().push_back([=] {
    float rows[2][16];
    for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = left(i / 16, i % 16);
    for (int i = 0; i < kColumns / 4; ++i) {
      float *pair = sums[i / 2] + i % 2, upper = add ? pair[0] : 0, lower = add ? pair[2] : 0;
      for (int k = 0; k < 16; ++k) {
        const float right = operand_at(b, kByRows, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
        upper += rows[0][k] * right, lower += rows[1][k] * right;
      }
      pair[0] = upper, pair[2] = lower;
    }
  });
}

template <int kColumns, bool kByRows>
void product(float (*sums)[4], const u32 (&a)[4], u64 b, bool add) {
  using Words = Vector<ELEMENT>;
  const Words* lanes = host::gather(host::bit_cast<Words>(uint4{a[0], a[1], a[2], a[3]}));
  lanes += threadIdx.x % 32 / 4 * 4;
  const auto left = [held = std::vector<Words>(lanes, lanes + 4)](int half, int k) {
    return to_float(held[k % 8 / 2].at[k / 8 * 4 + half * 2 + k % 2]);
  };
  start_product<kColumns, kByRows>(sums, left, b, add);
}

template <int kColumns, bool kByRows>
void product(float (*sums)[4], u64 a, u64 b, bool add) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  const auto left = [=](int half, int k) { return operand_at(a, false, row + 8 * half, k); };
  start_product<kColumns, kByRows>(sums, left, b, add);
}
