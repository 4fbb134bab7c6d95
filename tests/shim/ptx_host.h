// Host versions of the wrappers that ptx.cuh includes, written from the PTX manual.

inline double to_double(float value) {
  const u32 bits = __float_as_uint(value);
  return bits << 1 < 1u << 24 ? (bits & 0x7fffff) * (bits >> 31 ? -0x1p-149 : 0x1p-149) : value;
}

inline bool ge_no_ftz(float a, float b) { return to_double(a) >= to_double(b); }
inline float max_no_ftz(float a, float b) { return b != b || ge_no_ftz(a, b) ? a : b; }
inline float to_float(float16 value) { return host::bit_cast<_Float16>(value.bits); }
inline float to_float(bfloat16 value);
inline float to_float(float8_e4m3fn value);
inline float fast_exp2(float value) { return value < -126 ? 0.0f : std::exp2(value); }

inline u32 pack(float16, float low, float high) {
  return host::bit_cast<u16>(_Float16(low)) | u32(host::bit_cast<u16>(_Float16(high))) << 16;
}

inline u32 pack(bfloat16, float low, float high) {
  const auto rounded = [](float value) {
    const u32 bits = host::bit_cast<u32>(value);
    return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u32 byte = (u64(high) << 32 | low) >> selector % 8 * 8 & 0xff;
    bytes |= (selector & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return bytes;
}

template <typename T>
u32 multiply_pairs(T, u32 a, u32 b) {
  const auto product = [&](int shift) {
    return float(to_double(to_float(T{u16(a >> shift)})) * to_float(T{u16(b >> shift)}));
  };
  return pack(T{}, product(0), product(16));
}

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

inline char* dynamic_shared() { return host::shared.data(); }
inline u32 shared_address(const void* at) {
  return static_cast<const char*>(at) - dynamic_shared();
}

template <int kStride>
void shared_add(u32* first, u32 index, u32 amount) {
  first[index * kStride * 4 / 4] += amount;
}

// A cp.async fills its destination with NaN at once and completes as late as it may. That exposes
// both a copy issued while its destination is in use and a missing wait.
struct Copy {
  u32 to, size;
  char bytes[16];
};
using Copies = std::vector<Copy>;
static Copies copies_in_flight[host::kMaxThreads];

template <int kBytes = 16>
void cp_async(u32 to, const void* from, bool valid) {
  if (to % kBytes || (valid && u64(from) % kBytes)) host::fail("a misaligned cp.async");
  Copy& copy = copies_in_flight[threadIdx.x].emplace_back(Copy{to, kBytes});
  if (valid) std::memcpy(copy.bytes, from, kBytes);
  std::memset(dynamic_shared() + to, 0xff, kBytes);
}

inline void complete_copies(Copies& copies) {
  for (const Copy& copy : std::exchange(copies, {}))
    std::memcpy(dynamic_shared() + copy.to, copy.bytes, copy.size);
}

static std::deque<Copies> copy_groups[host::kMaxThreads];

inline void cp_async_commit() {
  copy_groups[threadIdx.x].push_back(std::exchange(copies_in_flight[threadIdx.x], {}));
}

template <int kPending>
void cp_async_wait() {
  for (auto& groups = copy_groups[threadIdx.x]; groups.size() > kPending; groups.pop_front())
    complete_copies(groups.front());
}

inline void cp_async_wait_all() { cp_async_commit(), cp_async_wait<0>(); }

inline host::Barrier& numbered(int index, int threads) {
  static host::Barrier barriers[16];
  barriers[index].expected = threads;
  return barriers[index];
}

inline void named_barrier(int index, int threads) { numbered(index, threads).wait(); }
inline void named_barrier_arrive(int index, int threads) { numbered(index, threads).pass(); }

inline bool named_barrier_any(int index, int threads, bool vote) {
  static bool votes[host::kMaxThreads];
  static int yes[16];
  yes[index] += vote - std::exchange(votes[threadIdx.x], vote);
  named_barrier(index, threads);
  const bool any = yes[index];
  named_barrier(index, threads);
  return any;
}

inline void prefetch_l2(const void* at) { *static_cast<const volatile char*>(at); }

inline const Vector<u16>* gather_rows(u32 row) {
  return host::gather(*reinterpret_cast<const Vector<u16>*>(dynamic_shared() + row));
}

template <int kCount>
void ldmatrix(u32 (&to)[kCount], u32 row) {
  const Vector<u16>* rows = gather_rows(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < kCount; ++i) std::memcpy(&to[i], &rows[8 * i + lane / 4].at[lane % 4 * 2], 4);
}

template <int kCount>
void ldmatrix_trans(u32 (&to)[kCount], u32 row) {
  const int lane = threadIdx.x % 32;
  const Vector<u16>* rows = gather_rows(row) + lane % 4 * 2;
  for (int i = 0; i < kCount; ++i)
    to[i] = rows[8 * i].at[lane / 4] | u32(rows[8 * i + 1].at[lane / 4]) << 16;
}

// Every value of a narrow type, indexed by its bits. Tensor cores keep subnormal inputs.
template <typename T>
[[UNSANITIZED]] const double* value_table() {
  static double table[1 << 8 * sizeof(T)];
  static int filled;
  for (; filled < 1 << 8 * sizeof(T); ++filled)
    table[filled] = to_double(to_float(T{decltype(T::bits)(filled)}));
  return table;
}

// A row of an mma's left operand or a column of its right one, from two words of each of four
// lanes.
template <typename T>
[[UNSANITIZED]] void unpack_row(const u32* words, int lane_step, int half_step, double* to) {
  constexpr int kInWord = 4 / sizeof(T);
  const double* value_of = value_table<T>();
  for (int word = 0; word < 8; ++word) {
    const T* values =
        reinterpret_cast<const T*>(words + word % 4 * lane_step + word / 4 * half_step);
    for (int i = 0; i < kInWord; ++i) to[word * kInWord + i] = value_of[values[i].bits];
  }
}

template <typename T>
[[UNSANITIZED]] void mma(T, float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Words {
    u32 a[4], b[2];
  };
  const Words* lanes = host::gather(Words{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  double rows[2][32], columns[2][32];
  for (int i = 0; i < 2; ++i) {
    unpack_row<T>(lanes[lane / 4 * 4].a + i, 6, 2, rows[i]);
    unpack_row<T>(lanes[(lane % 4 * 2 + i) * 4].b, 6, 1, columns[i]);
  }
  for (int i = 0; i < 4; ++i) {
    double sum = 0;
    for (u32 k = 0; k < 32 / sizeof(T); ++k) sum += rows[i / 2][k] * columns[i % 2][k];
    acc[i] += sum;
  }
}
