// A Walk on the GPU. A block's x counts runs of channels, and its y and the grid's share their
// items.
#pragma once

#include "kernels/direct/walk_sums.cuh"
#include "kernels/families/support/launch.cuh"

namespace convpack::direct {

// A thread takes its items in rounds, and has all the loads of one in flight together.
template <class Kind, int Inputs>
class Round {
  using Values = typename Kind::Values;
  using Bits = typename Values::Bits;

 public:
  static constexpr int kItems = sizeof(Values) == kVectorBytes ? 8 / Inputs : 16;

  __device__ explicit Round(const Walk& walk) : walk_(walk), stride_(gridDim.y * blockDim.y) {
    const int channel = (blockIdx.x * blockDim.x + threadIdx.x) * Kind::kChannels;
    channel_ = min(channel, walk.channels - Kind::kChannels);
    items_ = channel == channel_ ? walk.items : 0;
    first_ = blockIdx.y * blockDim.y + threadIdx.y;
  }

  __device__ Start start() const {
    return {channel_, int(walk_.offset<Kind>(min(first_, walk_.items - 1), channel_))};
  }

  // Each gives false, and stays, if there is no such round.
  __device__ bool go_on() { return exists(kItems) && move(1); }
  __device__ bool go_back() { return first_ >= kItems * stride_ && move(-1); }

  __device__ void go_to_last() { move(max(items_ - 1 - first_, 0) / (kItems * stride_)); }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      offsets_[i] = walk_.offset<Kind>(first_ + i * stride_, channel_);
#pragma unroll
      for (int j = 0; j < Inputs; ++j) {
        const auto* source =
            static_cast<const typename Kind::Element*>(walk_.inputs[j]) + offsets_[i];
        if (exists(i)) bits_[i][j] = *reinterpret_cast<const Bits*>(source);
      }
    }
  }

  template <class Take>
  __device__ void for_each(const Take& take) const {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (!exists(i)) return;
      Values runs[Inputs];
      memcpy(runs, bits_[i], sizeof(runs));
      take(runs, offsets_[i]);
    }
  }

 private:
  __device__ bool move(int rounds) { return first_ += rounds * kItems * stride_, true; }
  __device__ bool exists(int i) const { return first_ + i * stride_ < items_; }

  const Walk& walk_;
  int stride_, channel_, items_, first_;
  Bits bits_[kItems][Inputs];  // As runs, they would be unpacked as soon as they are loaded.
  unsigned offsets_[kItems];
};

// Writing goes backwards, and so starts on what the sums left in the registers or in L2. For kBoth,
// a block or a cluster has its channels to itself.
template <Pass What, template <class> class Worker, class Kind, class Problem>
__global__ void __launch_bounds__(Walk::kThreads, Walk::kResidentBlocks)
    walk_kernel(const __grid_constant__ WalkArguments<Problem> a) {
  const int own = thread_in_block(), first_channel = blockIdx.x * blockDim.x * Kind::kChannels,
            channels = min(int(blockDim.x) * Kind::kChannels, a.walk.channels - first_channel);
  Round<Kind, Worker<Kind>::kInputs> round(a.walk);
  const Start start = round.start();
  if constexpr (What == Pass::kWrite) round.go_to_last();
  if constexpr (What == Pass::kBoth) prepare_cluster(channels);
  cuda::wait_for_previous_kernel();
  round.load();
  Worker<Kind> worker(a.problem, start);

  if constexpr (What == Pass::kWrite) {
    a.totals.give_to(worker, start.channel);
  } else {
    for (;; round.load()) {
      worker.add(round);
      if (!round.go_on()) break;
    }
    const double2 sums = add_in_block<Kind::kChannels>(worker);
    if constexpr (What == Pass::kSum) {
      if (own < channels) a.partial.store(blockIdx.y, first_channel + own, a.walk.channels, sums);
    } else {
      __shared__ typename Worker<Kind>::Real first[Walk::kMostChannels],
          second[Walk::kMostChannels];
      if (own < channels) {
        const double2 totals = a.totals.finished(add_in_cluster(sums));
        first[own] = totals.x, second[own] = totals.y;
        if (blockIdx.y == 0) a.totals.store(first_channel + own, first[own], second[own]);
      }
      __syncthreads();
      worker.adopt(first + (start.channel - first_channel),
                   second + (start.channel - first_channel));
    }
  }

  if constexpr (What != Pass::kSum) {
    for (;; round.load()) {
      worker.write(round);
      if (!round.go_back()) break;
    }
  }
}

}  // namespace convpack::direct
