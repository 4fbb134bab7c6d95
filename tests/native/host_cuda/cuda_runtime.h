// The runtime calls that examples/cuda makes, on the CPU, where the sanitizers can watch.
#pragma once

#include "cuda_host.h"

enum cudaError_t { cudaSuccess };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

inline cudaError_t cudaMalloc(void** at, size_t size) {
  *at = std::malloc(size);
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* at) {
  std::free(at);
  return cudaSuccess;
}

inline cudaError_t cudaMemset(void* at, int byte, size_t size) {
  std::memset(at, byte, size);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  std::memcpy(to, from, size);
  return cudaSuccess;
}

// Stands for kernel<<<blocks, threads>>>(in, out).
template <typename In, typename Out>
void launch_on_host(void (*kernel)(In, Out), unsigned blocks, unsigned threads, In in, Out out) {
  const unsigned shape[] = {blocks, 1, 1, threads, 0};
  char* arguments[] = {reinterpret_cast<char*>(&in), reinterpret_cast<char*>(&out)};
  const size_t sizes[] = {sizeof in, sizeof out, 0};
  if (!blocks || !host::launch(kernel, shape, arguments, sizes)) host::fail("a bad launch");
}
