// Host versions of the wrappers that async_ptx.cuh includes, written from the PTX manual. TMA
// loads and wgmmas complete as late as they may, so that a missing wait gives a wrong result.

#include <map>

inline char* aligned_shared() { return dynamic_shared(); }
inline void fence_proxy_async() {}
inline void wgmma_fence() {}
template <int>
void setmaxnreg_dec() {}
template <int>
void setmaxnreg_inc() {}
template <typename T>
void wgmma_fence_operand(T&) {}

struct Mbarrier {
  int count, pending;
  u32 parity;
  Copies copies;
  int expected_bytes;
};

static std::map<u32, Mbarrier> mbarriers;
static long polls_without_progress;

inline void mbarrier_init(u32 address, int count) { mbarriers[address] = {count, count}; }

inline void mbarrier_arrive(u32 address) {
  Mbarrier& barrier = mbarriers.at(address);
  polls_without_progress = 0;
  if (--barrier.pending) return;
  if (barrier.expected_bytes) host::fail("an mbarrier expects other bytes than TMA wrote");
  barrier.pending = barrier.count;
  barrier.parity ^= 1;
  complete_copies(barrier.copies);
}

inline void cp_async_mbarrier_arrive(u32 address) {
  auto& copies = mbarriers.at(address).copies;
  for (const auto& copy : std::exchange(copies_in_flight[threadIdx.x], {})) copies.push_back(copy);
}

inline void mbarrier_expect_tx(u32 address, int bytes) {
  mbarriers.at(address).expected_bytes += bytes;
}

inline void prefetch_tensormap(const TensorMap&) {}

// The shim's driver encodes a TMA descriptor as the pointer, three strides, the box's rows and the
// number of channels.
inline void tma_load(u32 to, const TensorMap& map, int channel, int head, int slot, int page,
                     u32 barrier) {
  const u64* words = map.words;
  if (to % 1024) host::fail("a TMA box must be 1024-byte aligned for the swizzle");
  for (u32 i = 0; i < words[4] * 8; ++i) {
    const u64 row = words[0] + head * words[1] + (slot + i / 8) * words[2] + page * words[3];
    const auto* from = reinterpret_cast<const char*>(row) + 2 * channel + i % 8 * 16;
    cp_async(to + (i ^ i / 8 % 8) * 16, from, channel + i % 8 * 8 < words[5]);
    mbarrier_expect_tx(barrier, -16);
  }
  cp_async_mbarrier_arrive(barrier);
}

inline bool mbarrier_test(u32 address, u32 parity) {
  return mbarriers.at(address).parity != parity;
}

inline void mbarrier_wait(u32 address, u32 parity) {
  for (const Mbarrier& barrier = mbarriers.at(address); barrier.parity == parity;) {
    if (++polls_without_progress > 10'000'000) host::fail("deadlock at an mbarrier");
    host::let_others_run();
  }
}

inline void stmatrix(u32 row, const u32 (&from)[4]) {
  const u32 *rows = host::gather(row), lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    std::memcpy(dynamic_shared() + rows[8 * i + lane / 4] + lane % 4 * 4, &from[i], 4);
}

// Each thread's pending wgmma groups. The last one is not yet committed.
static std::deque<std::vector<std::function<void()>>> wgmma_groups[host::kMaxThreads];

inline void wgmma_commit() { wgmma_groups[threadIdx.x].emplace_back(); }

template <int kPendingGroups>
void wgmma_wait() {
  auto& groups = wgmma_groups[threadIdx.x];
  for (; groups.size() > kPendingGroups + 1; groups.pop_front()) {
    for (const auto& run : groups.front()) run();
  }
}

// The operand in shared memory that a wgmma descriptor describes.
template <typename T>
struct SharedOperand {
  static constexpr u32 kSize = 32 / sizeof(T);

  u64 descriptor;
  const char* memory = dynamic_shared();
  size_t bytes = host::shared.size();
  const double* value_of = value_table<T>();

  // The elements of row or column `index`.
  template <bool kTrans>
  [[UNSANITIZED]] void read(u32 index, double* to) const {
    const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16,
              stride = (descriptor >> 32 & 0x3fff) * 16;
#pragma GCC unroll 16
    for (u32 k = 0; k < kSize; ++k) {
      const u32 byte = k * sizeof(T);
      u32 at = start + index / 8 * stride + byte / 16 * leading +
               (kTrans ? k % 8 * 16 + index % 8 * 2 : index % 8 * 16 + byte % 16);
      if (descriptor >> 62) {
        at = start + (kTrans ? index / 64 * leading + index % 64 * 2 + k / 8 * stride + k % 8 * 128
                             : index / 8 * stride + index % 8 * 128 + byte);
        at ^= at >> 3 & 0x70;
      }
      if (at + sizeof(T) > bytes) host::fail("a wgmma reads past the end of shared memory");
      to[k] = value_of[reinterpret_cast<const T*>(memory + at)->bits];
    }
  }
};

// Adds a column's products with this lane's two rows to its two accumulators.
template <int kSize>
[[UNSANITIZED]] void add_products(float& upper, float& lower, const double (&rows)[2][kSize],
                                  const double (&column)[kSize]) {
  double first = upper, second = lower;
  for (int k = 0; k < kSize; ++k) first += rows[0][k] * column[k], second += rows[1][k] * column[k];
  upper = first, lower = second;
}

// `left(half, row)` writes one of this lane's two rows of the left operand.
template <int kColumns, bool kTransB, typename T, typename Left>
void issue_wgmma(float (*acc)[4], Left left, u64 b, bool add) {
  auto& groups = wgmma_groups[threadIdx.x];
  if (groups.empty()) groups.emplace_back();
  groups.back().push_back([=, right = SharedOperand<T>{b}] {
    double rows[2][32 / sizeof(T)], column[32 / sizeof(T)];
    left(0, rows[0]), left(1, rows[1]);
    for (int i = 0; i < kColumns / 4; ++i) {
      float *pair = acc[i / 2] + i % 2, upper = add ? pair[0] : 0, lower = add ? pair[2] : 0;
      right.template read<kTransB>(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, column);
      add_products(upper, lower, rows, column);
      pair[0] = upper, pair[2] = lower;
    }
  });
}

template <int kColumns, bool kTransB, typename T>
void any_wgmma(float (*acc)[4], const u32* a, u64 b, bool add) {
  const uint4* lanes = host::gather(uint4{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
  const auto left = [held = std::vector<uint4>(lanes, lanes + 4)](int half, double* to) {
    unpack_row<T>(&held[0].x + half, 4, 2, to);
  };
  issue_wgmma<kColumns, kTransB, T>(acc, left, b, add);
}

template <int kColumns, bool kTransB, typename T, bool kTransA = false>
void any_wgmma(float (*acc)[4], u64 a, u64 b, bool add) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  const auto left = [=](int half, double* to) {
    SharedOperand<T>{a}.template read<kTransA>(row + 8 * half, to);
  };
  issue_wgmma<kColumns, kTransB, T>(acc, left, b, add);
}

template <typename T, bool kTransA>
void narrow_wgmma(float (&acc)[4], u64 a, u64 b, bool add) {
  any_wgmma<8, false, T, kTransA>(&acc, a, b, add);
}

template <bool kTransB, typename T, int kFragments, typename Left>
void wgmma(T, float (&acc)[kFragments][4], Left a, u64 b, bool add) {
  any_wgmma<8 * kFragments, kTransB, T>(acc, a, b, add);
}

template <int kColumns, typename Left>
void wgmma_values(float (*acc)[4], Left a, u64 b) {
  any_wgmma<kColumns, true, ELEMENT>(acc, a, b, true);
}
