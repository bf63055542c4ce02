#include "kernels/device/memory.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels/device/graph.h"
#include "kernels/problem/portable.h"

namespace convpack {
namespace {

// It waits for the copy, and for no other work.
void upload(void* target, const std::vector<char>& bytes, cudaStream_t stream) {
  const cuda::BesideCaptures scope;
  cuda::check(cudaMemcpyAsync(target, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream));
  cuda::check(cudaStreamSynchronize(stream));
}

}  // namespace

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
  device == nullptr ? void(std::copy(bytes.begin(), bytes.end(), data()))
                    : upload(data(), bytes, cuda::make_stream().get());
}

const void* Slabs::store(const std::vector<char>& bytes) {
  constexpr int64_t kAlignment = 256, kLaterSlabBytes = 1 << 18;
  // On the CPU, a sanitizer must see each constant's ends.
  if (device_ == nullptr) return slabs_.emplace_back(bytes, nullptr).data();
  const int64_t size = round_up<int64_t>(std::max<size_t>(bytes.size(), 1), kAlignment);
  if (size > room_) {
    const int64_t room = std::max(size, slabs_.empty() ? expected_bytes_ : kLaterSlabBytes);
    next_ = slabs_.emplace_back(room, device_).data();
    room_ = room;
  }
  if (!stream_) stream_ = cuda::make_stream();
  upload(next_, bytes, stream_.get());
  room_ -= size;
  return std::exchange(next_, next_ + size);
}

}  // namespace convpack
