// Just enough of CUDA to run the real kernels on a CPU, where the address sanitizer can watch.
//
// CTAs run one after another. A CTA's threads are fibers, each of which runs until it waits at a
// barrier or a warp collective, so a missing barrier shows as a wrong result or a deadlock.
#pragma once

#include <ucontext.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kPayloadBytes = 48;

[[noreturn]] static void fail(const char* why) {
  std::fprintf(stderr, "host shim: %s\n", why);
  std::abort();
}

struct Fiber {
  void* resume[5];  // for __builtin_longjmp, which unlike swapcontext makes no system call
  bool started;
  unsigned collectives;
};

static Fiber scheduler, fibers[kMaxThreads];
static std::function<void()> thread_body;
static std::vector<char> shared;  // dynamic shared memory

// For the shim's own inner loops, which the sanitizers would make most of a kernel's time.
#define UNSANITIZED gnu::noinline, gnu::no_sanitize("address", "undefined")

// A ring of the threads that can run. None is in it twice.
static unsigned ready[kMaxThreads], first_ready, end_ready;

[[UNSANITIZED]] static void jump(Fiber& to) { __builtin_longjmp(to.resume, 1); }

[[UNSANITIZED]] static void yield() {
  if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

// Lets the other threads run, for a thread that polls.
[[maybe_unused, UNSANITIZED]] static void let_others_run() {
  ready[end_ready++ % kMaxThreads] = threadIdx.x;
  yield();
}

struct Barrier {
  unsigned expected, arrived, passed, waiting[kMaxThreads];

  [[UNSANITIZED]] void wait() {
    waiting[arrived++] = threadIdx.x;
    if (arrived + passed >= expected) release();
    yield();
  }

  [[UNSANITIZED]] void pass() {
    if (arrived + ++passed >= expected) release();
  }

  // The order is reversed each time, so that no thread can count on running first.
  [[UNSANITIZED]] void release() {
    passed = 0;
    while (arrived) ready[end_ready++ % kMaxThreads] = waiting[--arrived];
  }
};

static Barrier block, warps[kMaxThreads / kLanes];

// A fiber serves its thread in every CTA, because starting one takes two system calls.
[[UNSANITIZED]] static void thread_main() {
  for (;; yield()) {
    thread_body();
    // As on a GPU, __syncthreads does not wait for threads that have exited.
    if (block.arrived >= --block.expected) block.release();
  }
}

[[UNSANITIZED]] static void run_until_it_waits(unsigned thread) {
  static char* stacks = static_cast<char*>(std::malloc(kMaxThreads * kStackBytes));
  static ucontext_t start;
  threadIdx = {thread, 0, 0};
  if (__builtin_setjmp(scheduler.resume)) return;
  if (fibers[thread].started) jump(fibers[thread]);
  fibers[thread].started = true;
  getcontext(&start);
  start.uc_stack = {stacks + thread * kStackBytes, 0, kStackBytes};
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

[[UNSANITIZED]] static void run_block() {
  if (!shared.empty()) std::memset(shared.data(), 0xff, shared.size());
  block.expected = blockDim.x;
  for (Barrier& warp : warps) warp.expected = kLanes;
  for (unsigned thread = blockDim.x; thread--;) {
    fibers[thread].collectives = 0;
    ready[end_ready++ % kMaxThreads] = thread;
  }
  while (first_ready != end_ready) run_until_it_waits(ready[first_ready++ % kMaxThreads]);
  if (block.expected) fail("deadlock: some threads wait for others that never come");
}

// Every lane's `value`. It stays valid until this lane's next collective.
template <typename T>
static const T* gather(T value) {
  static_assert(sizeof(T) <= kPayloadBytes);
  alignas(16) static char boards[kMaxThreads / kLanes][2][kLanes * kPayloadBytes];
  const unsigned thread = threadIdx.x;
  T* board = reinterpret_cast<T*>(boards[thread / kLanes][fibers[thread].collectives++ % 2]);
  board[thread % kLanes] = value;
  warps[thread / kLanes].wait();
  return board;
}

template <typename To, typename From>
static To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// As under CuPy's -ftz=true. Only x86 hosts imitate it.
struct FlushSubnormals {
#if defined(__SSE__) && defined(FLUSH_SUBNORMALS)
  unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// `shape` is the grid's three sizes, the block's and its shared bytes.
// Arguments must match in number and size.
template <typename... Parameters, size_t... I>
static bool launch(void (*kernel)(Parameters...), const unsigned* shape, char** arguments,
                   const size_t* sizes, std::index_sequence<I...>) {
  if (sizes && (((sizes[I] != sizeof(Parameters)) || ...) || sizes[sizeof...(I)])) return false;
  thread_body = [&] { kernel(*reinterpret_cast<Parameters*>(arguments[I])...); };
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], 1, 1};
  shared = std::vector<char>(shape[4]);
  if (blockDim.x > kMaxThreads || gridDim.y > 65535 || gridDim.z > 65535)
    fail("too large a launch");
  [[maybe_unused]] const FlushSubnormals flush;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  return true;
}

template <typename... Parameters>
static bool launch(void (*kernel)(Parameters...), const unsigned* shape, char** arguments,
                   const size_t* sizes) {
  return launch(kernel, shape, arguments, sizes, std::index_sequence_for<Parameters...>());
}

}  // namespace host

using std::max;
using std::min;

inline void __syncthreads() { host::block.wait(); }
inline void __syncwarp() { host::gather(0); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const bool* votes = host::gather(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < host::kLanes; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  return host::gather(value)[lane & (host::kLanes - 1)];
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % host::kLanes >= step ? step : 0));
}

inline int __reduce_add_sync(unsigned, int value) {
  const int* values = host::gather(value);
  return std::accumulate(values, values + host::kLanes, 0);
}

template <typename T>
T __reduce_max_sync(unsigned, T value) {
  const T* lanes = host::gather(value);
  return *std::max_element(lanes, lanes + 32);
}

inline int __reduce_min_sync(unsigned, int value) {
  const int* values = host::gather(value);
  return *std::min_element(values, values + host::kLanes);
}

inline int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return std::exchange(*at, *at + value); }
inline int atomicCAS(int* at, int old, int value) {
  return std::exchange(*at, *at == old ? value : *at);
}
inline void __threadfence() {}
inline unsigned __float2uint_rn(float value) {
  return value > 0 ? std::min<double>(std::nearbyint(value), ~0u) : 0;
}
inline unsigned __float_as_uint(float value) { return host::bit_cast<unsigned>(value); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicMin(int* at, int value) { return std::exchange(*at, min(*at, value)); }
inline void atomicMin(unsigned* at, unsigned value) { *at = min(*at, value); }
inline void atomicMax(int* at, int value) { *at = max(*at, value); }
inline void atomicMax(unsigned* at, unsigned value) { *at = max(*at, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline float __uint_as_float(unsigned bits) { return host::bit_cast<float>(bits); }
inline double __longlong_as_double(long long bits) { return host::bit_cast<double>(bits); }
