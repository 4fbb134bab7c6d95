// Moves one call's inputs to the GPU and its outputs back.
#pragma once

#include <cuda_runtime.h>
#include <kdtr.h>

#include <stdexcept>
#include <string>
#include <vector>

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

class DeviceCall {
 public:
  explicit DeviceCall(kdtr_call* call) : call_(call) {}
  DeviceCall(const DeviceCall&) = delete;
  DeviceCall& operator=(const DeviceCall&) = delete;
  ~DeviceCall() {
    for (void* buffer : buffers_) cudaFree(buffer);
  }

  template <typename T>
  const T* input(const char* name, const char* axes) {
    const T* host = kdtr::input<T>(call_, name, axes);
    const size_t size = kdtr_argument(call_, name)->size;
    void* device = allocate(size);
    check_cuda(cudaMemcpy(device, host, size, cudaMemcpyHostToDevice));
    return static_cast<const T*>(device);
  }

  template <typename T>
  const T* optional(const char* name, const char* axes) {
    return kdtr_argument(call_, name) ? input<T>(name, axes) : nullptr;
  }

  template <typename T>
  T* output(const char* name, const char* axes) {
    T* host = kdtr::output<T>(call_, name, axes);
    const size_t size = kdtr_find(&call_->reply, (std::string("out/") + name).c_str())->size;
    void* device = allocate(size);
    // Fresh memory is often zero, which would hide an element that the kernel forgot.
    check_cuda(cudaMemset(device, 0x5a, size));
    outputs_.push_back({host, device, size});
    return static_cast<T*>(device);
  }

  // Waits for the kernels, and copies every output into the reply.
  void finish() {
    check_cuda(cudaGetLastError());
    check_cuda(cudaDeviceSynchronize());
    for (const Output& each : outputs_) {
      check_cuda(cudaMemcpy(each.host, each.device, each.size, cudaMemcpyDeviceToHost));
    }
  }

 private:
  struct Output {
    void *host, *device;
    size_t size;
  };

  void* allocate(size_t size) {
    buffers_.push_back(nullptr);
    check_cuda(cudaMalloc(&buffers_.back(), size ? size : 1));
    return buffers_.back();
  }

  kdtr_call* call_;
  std::vector<void*> buffers_;
  std::vector<Output> outputs_;
};
