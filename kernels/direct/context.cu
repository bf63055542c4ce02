#include "kernels/direct/context.h"

#include <cstring>
#include <map>
#include <mutex>

#include "kernels/device/graph.h"
#include "kernels/problem/portable.h"

namespace convpack::direct {
namespace {

using cuda::check;

// The default pool gives its memory back at each synchronization, which makes the next call slow.
cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::lock_guard lock(mutex);
  if (pools.count(device) > 0) return pools[device];
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  uint64_t kept_bytes = 256 << 20;
  cudaMemPool_t pool;
  // The first call may come during a capture.
  const cuda::BesideCaptures scope;
  check(cudaMemPoolCreate(&pool, &properties));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
  return pools[device] = pool;
}

}  // namespace

Context::~Context() {
  for (void* data : owned_) queue ? void(cudaFreeAsync(data, queue->stream)) : std::free(data);
}

void* Context::take(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  bytes = round_up(bytes + 1, kAlignment);
  if (bytes <= lent_bytes_) return lent_bytes_ -= bytes, lent_ + lent_bytes_;
  void* data = nullptr;
  if (allocator_ != nullptr) {
    data = allocator_(bytes);
  } else {
    if (queue == nullptr) data = std::aligned_alloc(kAlignment, bytes);
    if (queue != nullptr)
      check(cudaMallocFromPoolAsync(&data, bytes, pool_of(queue->device.id), queue->stream));
    owned_.push_back(data);
  }
  if (data == nullptr)
    throw std::runtime_error("there is no memory for " + std::to_string(bytes) +
                             " bytes of scratch");
  return data;
}

void Context::clear(void* data, int64_t bytes) const {
  queue ? check(cudaMemsetAsync(data, 0, bytes, queue->stream)) : void(std::memset(data, 0, bytes));
}

}  // namespace convpack::direct
