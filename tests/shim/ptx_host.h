// Host versions of the wrappers that ptx.cuh includes, written from the PTX manual.

inline double to_double(float value) {
  const u32 bits = __float_as_uint(value);
  return bits << 1 < 1u << 24 ? (bits & 0x7fffff) * (bits >> 31 ? -0x1p-149 : 0x1p-149) : value;
}

inline bool ge_no_ftz(float a, float b) { return to_double(a) >= to_double(b); }
inline float max_no_ftz(float a, float b) { return b != b || ge_no_ftz(a, b) ? a : b; }
inline float to_float(float16 value) { return host::bit_cast<_Float16>(value.bits); }
inline float to_float(bfloat16 value);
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

inline u32 prmt(u32 word, u32 selector) {
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u32 byte = word >> selector % 4 * 8 & 0xff;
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
using Copies = std::vector<std::pair<u32, Vector<char>>>;
static Copies copies_in_flight[host::kMaxThreads];

inline void cp_async(u32 to, const void* from, bool valid) {
  const Vector<char> bytes = valid ? *static_cast<const Vector<char>*>(from) : Vector<char>{};
  copies_in_flight[threadIdx.x].push_back({to, bytes});
  std::memset(dynamic_shared() + to, 0xff, sizeof bytes);
}

inline void complete_copies(Copies& copies) {
  for (const auto& [to, bytes] : std::exchange(copies, {})) {
    *reinterpret_cast<Vector<char>*>(dynamic_shared() + to) = bytes;
  }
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

inline void prefetch_l2(const void* at) { *static_cast<const volatile char*>(at); }

inline const Vector<u16>* gather_rows(u32 row) {
  return host::gather(*reinterpret_cast<const Vector<u16>*>(dynamic_shared() + row));
}

inline void ldmatrix(u32 (&to)[4], u32 row) {
  const Vector<u16>* rows = gather_rows(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) std::memcpy(&to[i], &rows[8 * i + lane / 4].at[lane % 4 * 2], 4);
}

inline void ldmatrix_trans(u32 (&to)[4], u32 row) {
  const int lane = threadIdx.x % 32;
  const Vector<u16>* rows = gather_rows(row) + lane % 4 * 2;
  for (int i = 0; i < 4; ++i)
    to[i] = rows[8 * i].at[lane / 4] | u32(rows[8 * i + 1].at[lane / 4]) << 16;
}

// Every value of a 16-bit type, indexed by its bits.
template <typename T>
[[UNSANITIZED]] const float* float_table() {
  static float table[1 << 16];
  static int filled;
  for (; filled < 1 << 16; ++filled) table[filled] = to_float(T{u16(filled)});
  return table;
}

template <typename T>
[[UNSANITIZED]] void mma(T, float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const float* value_of = float_table<T>();
  struct Operands {
    float a[8], b[4];
  } mine;
  for (int i = 0; i < 8; ++i) mine.a[i] = value_of[u16(a[i / 2] >> i % 2 * 16)];
  for (int i = 0; i < 4; ++i) mine.b[i] = value_of[u16((i < 2 ? b0 : b1) >> i % 2 * 16)];
  const Operands* lanes = host::gather(mine);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const Operands* row = lanes + lane / 4 * 4;
    const Operands* column = lanes + (lane % 4 * 2 + i % 2) * 4;
    for (int k = 0; k < 4; ++k) {
      const float *left = row[k].a + i / 2 * 2, *right = column[k].b;
      acc[i] += left[0] * right[0] + left[1] * right[1] + left[4] * right[2] + left[5] * right[3];
    }
  }
}
