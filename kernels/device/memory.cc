#include "kernels/device/memory.h"

#include <cstdlib>
#include <cstring>

#include "kernels/device/graph.h"

namespace convpack {

Memory::Memory(int64_t bytes, const cuda::Device* device) : size_(bytes) {
  void* data = nullptr;
  if (device == nullptr) {
    if (posix_memalign(&data, 256, bytes) != 0)
      throw std::runtime_error("there is no memory for " + std::to_string(bytes) + " bytes");
    data_.reset(static_cast<char*>(std::memset(data, 0xff, bytes)), std::free);
    return;
  }
  const cuda::BesideCaptures scope;
  cuda::check(cudaMalloc(&data, bytes));
  // Freeing waits for the kernels that still read it.
  data_.reset(static_cast<char*>(data), [](char* own) {
    const cuda::BesideCaptures scope;
    cudaFree(own);
  });
}

Memory::Memory(const std::vector<char>& bytes, const cuda::Device* device)
    : Memory(bytes.size(), device) {
  device == nullptr ? void(std::copy(bytes.begin(), bytes.end(), data())) : upload(data(), bytes);
}

void upload(void* target, const std::vector<char>& bytes) {
  const cuda::BesideCaptures scope;
  const auto stream = cuda::make_stream();
  cuda::check(
      cudaMemcpyAsync(target, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream.get()));
  cuda::check(cudaStreamSynchronize(stream.get()));
}

}  // namespace convpack
