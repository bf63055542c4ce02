// Shift-conv is a 1x1 convolution whose loads are offset. The shifted tensor never exists.
#pragma once

#include "kernels/families/gemm_sm80/loaders.cuh"
#include "kernels/families/gemm_sm80/shift_runs.h"

namespace convpack::cuda {

// For a shift that ShiftRuns can describe.
template <class T, int Rows, int Threads>
class ShiftLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;

 public:
  struct Arguments : GemmArguments {
    explicit Arguments(const GemmArguments& common)
        : GemmArguments(common), shift(ShiftRuns::of(common.conv).value()) {}

    ShiftRuns shift;
  };

  __device__ ShiftLoader(const Arguments& a, const BlockPlace& place) : a_(a) {
    const Image& x = a.conv.x;
    Share::prepare_rows(offsets_, [&](int row) { return x.offset(window_origin(a, place, row)); });
    Share::prepare_rows(rooms_, [&](int row) {
      const Pixel at = window_origin(a, place, row);
      const int frame = a.shift.frames.divide(at.n).remainder;
      return Margins::kGuards | Margins::along(0, frame, a.shift.frames.value() - 1 - frame) |
             Margins::along(1, at.h, x.h - 1 - at.h) | Margins::along(2, at.w, x.w - 1 - at.w);
    });
    upcoming_ = a.shift.slices[place.first_slice];
    look_ahead(place.first_slice + 1);
  }

  // Slices must come in order. There is no branch here, so these loads mix with the products.
  template <Fetch How = Fetch::kSectors>
  __device__ void load(char* stage, int slice) {
    const T* x = static_cast<const T*>(a_.conv.x.data);
    const int channel = slice * int{kSliceBytes / sizeof(T)} + Share::depth(0);
    const bool exists_at_border = direction_.flags & ShiftRuns::kExistsAtBorder;
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const bool inside = Margins::suffice(rooms_[i], direction_.needed);
      const int step = inside ? direction_.offset : direction_.offset_at_border;
      Share::template copy_or_pad<How>(stage, i, x + unsigned(offsets_[i] + step + channel),
                                       inside | exists_at_border, a_.conv);
    }
    skip(slice);
  }

  __device__ void skip(int slice) { look_ahead(slice + 2); }

  // Of the next slice, unless that is a mixed one.
  __device__ Voxel tap() const { return direction_.tap(); }

 private:
  // Each of the two lookups runs a slice before its result is needed.
  __device__ void look_ahead(int slice) {
    direction_ = a_.shift.directions[upcoming_ >> 8 * (threadIdx.x % Share::kLanes) & 0xff];
    upcoming_ = a_.shift.slices[slice];
  }

  const Arguments& a_;
  ShiftRuns::Entry direction_;
  uint64_t upcoming_;
  int offsets_[Share::kCopies];
  uint32_t rooms_[Share::kCopies];
};

// For any shift in any layout. Chunks that are not one aligned run go element by element.
template <class T, int Rows, int Threads>
class AnyShiftLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;
  static constexpr int kWidth = kVectorWidth<T>;

 public:
  struct Arguments : GemmArguments {
    explicit Arguments(const GemmArguments& common)
        : GemmArguments(common),
          vector_input(conv.x.has_runs_of(kVectorBytes, conv.type)),
          shift(*common.conv.part<ShiftMap>()) {}

    bool vector_input;
    ShiftMap shift;
  };

  __device__ AnyShiftLoader(const Arguments& a, const BlockPlace& place) : a_(a), place_(place) {}

  __device__ void load(char* stage, int slice) const {
    const Image& x = a_.conv.x;
    const int channel = Share::depth(slice);
    const bool is_one_run = channel < a_.depth && a_.vector_input && has_one_direction(channel);
#pragma unroll 1
    for (int i = 0; i < Share::kCopies; ++i) {
      const Pixel pixel = window_origin(a_, place_, Share::row(i));
      if (is_one_run) {
        const auto source = a_.shift.source(x, a_.shift.place(pixel), a_.shift.direction(channel));
        Share::copy_or_pad(stage, i, x.at<const T>(pixel, channel) + x.offset(source.step),
                           source.exists, a_.conv);
      } else {
        gather(pixel, channel).store(Share::place(stage, i));
      }
    }
  }

 private:
  __device__ bool has_one_direction(int channel) const {
    bool same = true;
#pragma unroll
    for (int i = 1; i < kWidth; ++i) {
      same &= a_.shift.direction_index[channel + i] == a_.shift.direction_index[channel];
    }
    return same;
  }

  __device__ Run<T, kWidth> gather(Pixel pixel, int first_channel) const {
    Run<T, kWidth> run{};
    if (first_channel >= a_.depth) return run;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const int channel = min(first_channel + j, a_.depth - 1);
      const T value =
          a_.shift.template read<T, 1>(a_.conv.x, pixel, channel, a_.conv.template padding<T>())
              .element[0];
      run.element[j] = channel == first_channel + j ? value : T{};
    }
    return run;
  }

  const Arguments& a_;
  BlockPlace place_;
};

}  // namespace convpack::cuda
