// Shift-conv is a 1x1 convolution whose loads are offset. The shifted tensor never exists.
#pragma once

#include "kernels/compute/shift.h"
#include "kernels/cuda/gemm/loaders.cuh"

namespace convpack::cuda {

struct ShiftGemmArguments : GemmArguments {
  ShiftMap shift;
};

// Without `AnyRuns`, x is channels-last and each 16 bytes of channels share a direction. With it,
// the chunks for which that fails are read element by element.
template <class T, int Rows, int Threads, bool AnyRuns>
class ShiftLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;
  static constexpr int kWidth = kVectorWidth<T>;

 public:
  __device__ ShiftLoader(const ShiftGemmArguments& a, const BlockPlace& place)
      : a_(a), place_(place) {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const Pixel pixel = origin(i);
      offsets_[i] = a.conv.x.offset(pixel);
      places_[i] = a.shift.place(pixel);
    }
  }

  __device__ void load(char* stage, int slice) const {
    const ShiftMap& map = a_.shift;
    const Image& x = a_.conv.x;
    const bool exists = Share::depth(slice) < a_.depth;
    const int channel = exists ? Share::depth(slice) : 0;
    if (AnyRuns && exists && !is_one_run(channel)) return gather(stage, channel);

    const Direction direction = map.direction(channel);
    const T* start = static_cast<const T*>(x.data) + channel;
    if (map.border == Border::kZero) {
      const Pixel step{direction.t, direction.y, direction.x};
      start += x.offset(step);
#pragma unroll
      for (int i = 0; i < Share::kCopies; ++i) {
        copy(stage, i, start + offsets_[i], exists && map.is_inside(x, places_[i], step));
      }
    } else {
#pragma unroll
      for (int i = 0; i < Share::kCopies; ++i) {
        const ShiftMap::Source source = map.source(x, places_[i], direction);
        copy(stage, i, start + (offsets_[i] + x.offset(source.step)), exists && source.exists);
      }
    }
  }

 private:
  __device__ Pixel origin(int copy) const {
    const int row = min(Share::row(copy), place_.pixels - 1);
    return a_.conv.window.origin(a_.indexer(place_.first_pixel + row));
  }

  __device__ void copy(char* stage, int i, const T* source, bool valid) const {
    // Even a copy that reads nothing needs an aligned address, which such an x may not give.
    if (AnyRuns && !valid) source = static_cast<const T*>(a_.conv.weights);
    Share::copy(stage, i, source, valid);
  }

  __device__ bool is_one_run(int channel) const {
    bool same = a_.vector_input;
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      same &= a_.shift.direction_index[channel + i] == a_.shift.direction_index[channel];
    }
    return same;
  }

  __device__ void gather(char* stage, int first_channel) const {
#pragma unroll 1
    for (int i = 0; i < Share::kCopies; ++i) {
      const Pixel pixel = origin(i);
      Run<T, kWidth> run;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const int channel = min(first_channel + j, a_.depth - 1);
        const T value = a_.shift.read<T, 1>(a_.conv.x, pixel, channel).element[0];
        run.element[j] = channel == first_channel + j ? value : T{};
      }
      run.store(reinterpret_cast<T*>(stage + swizzled(Share::row(i), Share::byte())));
    }
  }

  const ShiftGemmArguments& a_;
  BlockPlace place_;
  int offsets_[Share::kCopies];
  ShiftMap::Place places_[Share::kCopies];
};

}  // namespace convpack::cuda
