// Loaders for a 1x1 convolution that also does the work of the layer before it. Once a thread's
// copies have landed, `adjust` changes them in place, before any other thread sees them.
#pragma once

#include "kernels/families/gemm_sm80/loaders.cuh"
#include "kernels/families/support/pairs.cuh"

namespace convpack::cuda {

// Calls `change(copy, word, bits)` for each four bytes that this thread copied to a stage.
template <class Share, class Change>
__device__ __forceinline__ void change_copies(char* stage, const Change& change) {
#pragma unroll
  for (int i = 0; i < Share::kCopies; ++i) {
    uint4& run = *reinterpret_cast<uint4*>(stage + swizzled(Share::row(i), Share::byte()));
    const uint4 old = run;
    run = {change(i, 0, old.x), change(i, 1, old.y), change(i, 2, old.z), change(i, 3, old.w)};
  }
}

// Reads a concatenation from its parts, with a norm and a ReLU if there is one.
template <class T, int Rows, int Threads>
class JoinLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;

  struct alignas(16) Part {
    const T* data;
    int first_channel, end_channel;
  };

 public:
  struct Arguments : GemmArguments {
    explicit Arguments(const GemmArguments& common)
        : GemmArguments(common),
          norm(common.conv.part<Join>()->norm),
          last(common.conv.part<Join>()->inputs.back()),
          last_window(common.conv.part<Join>()->last_window) {
      int count = 0, channel = 0;
      for (const Image& input : common.conv.part<Join>()->inputs) {
        parts[count++] = {static_cast<const T*>(input.data), channel, channel + input.c};
        channel += input.c;
      }
    }

    const float* norm;
    Image last;
    Window last_window;
    Part parts[Join::kMaxInputs] = {};
  };

  __device__ JoinLoader(const Arguments& a, const BlockPlace& place) : a_(a), place_(place) {
    Share::prepare_rows(last_offsets_, [&](int row) {
      const Pixel pixel = a.indexer(place.first_pixel + min(row, place.pixels - 1));
      return a.last.offset(a.last_window.origin(pixel));
    });
    part_ = a.parts[0];
    seek(place.first_slice);
  }

  // Slices must come in order.
  __device__ void load(char* stage, int slice) {
    const int channel = Share::depth(slice), pitch = part_.end_channel - part_.first_channel;
    const bool is_last = part_.end_channel == a_.depth;
    const T* start = part_.data + (channel - part_.first_channel);
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const int offset = is_last ? last_offsets_[i] : (place_.first_pixel + Share::row(i)) * pitch;
      Share::copy(stage, i, start + offset, channel < a_.depth && Share::row(i) < place_.pixels);
    }
    seek(slice + 1);
  }

  // Beyond the depth the weights are zero, so any finite value will do.
  __device__ void fetch_factors(int slice) {
    if (a_.norm == nullptr) return;
    const float* scales = a_.norm + min(Share::depth(slice), a_.depth - kVectorWidth<T>);
    scale_ = Factors::load(scales), bias_ = Factors::load(scales + a_.depth);
  }

  __device__ void adjust(char* stage) const {
    if (a_.norm == nullptr) return;
    change_copies<Share>(stage, [&](int, int word, uint32_t bits) {
      const float2 x = widened<T>(bits);
      return rectified<T>(x.x * scale_[2 * word] + bias_[2 * word],
                          x.y * scale_[2 * word + 1] + bias_[2 * word + 1]);
    });
  }

 private:
  using Factors = Run<float, kVectorWidth<T>>;

  __device__ void seek(int slice) {
    const int channel = min(Share::depth(slice), a_.depth - 1);
    while (channel >= part_.end_channel) part_ = a_.parts[++index_];
  }

  const Arguments& a_;
  BlockPlace place_;
  Part part_;
  int index_ = 0;
  int last_offsets_[Share::kCopies];
  Factors scale_, bias_;
};

// Multiplies each channel of each image by a factor of its own, as squeeze-and-excite does.
template <class T, int Rows, int Threads>
class GatedLoader : public PointwiseLoader<T, Rows, Threads> {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;

 public:
  struct Arguments : GemmArguments {
    explicit Arguments(const GemmArguments& common)
        : GemmArguments(common),
          factors(static_cast<const T*>(common.conv.part<Gate>()->factors)) {}

    const T* factors;
  };

  __device__ GatedLoader(const Arguments& a, const BlockPlace& place)
      : PointwiseLoader<T, Rows, Threads>(a, place), a_(a) {
    Share::prepare_rows(offsets_,
                        [&](int row) { return window_origin(a, place, row).n * a.depth; });
  }

  __device__ void fetch_factors(int slice) {
    const int channel = Share::depth(slice);
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const T* gate = a_.factors + offsets_[i] + channel;
      gates_[i] = Words::load_or_zero(reinterpret_cast<const uint32_t*>(gate), channel < a_.depth);
    }
  }

  __device__ void adjust(char* stage) const {
    change_copies<Share>(stage, [&](int copy, int word, uint32_t bits) {
      return as_bits(__hmul2(as_pair<T>(bits), as_pair<T>(gates_[copy].element[word])));
    });
  }

 private:
  using Words = Run<uint32_t, 4>;

  const Arguments& a_;
  int offsets_[Share::kCopies];
  Words gates_[Share::kCopies];
};

}  // namespace convpack::cuda
