// Windows in three dimensions, or over an input with zeros between its elements.
#pragma once

#include "kernels/families/gemm_sm80/loaders.cuh"

namespace convpack::cuda {

struct VolumeArguments : GemmArguments {
  explicit VolumeArguments(const GemmArguments& common)
      : GemmArguments(common), planes(*conv.part<Planes>()), window_rows(conv.window.h.size) {}

  __device__ Voxel origin(const BlockPlace& place, int row) const {
    return planes.origin(conv.window, indexer(place.first_pixel + min(row, place.pixels - 1)));
  }

  __device__ Planes::Source source(Voxel origin, int position) const {
    const auto [tap, channel] = group_channels.divide(position);
    const auto [rest, column] = window_columns.divide(tap);
    const auto [plane, row] = window_rows.divide(rest);
    const auto found = planes.source(conv.x, planes.tap(conv.window, origin, plane, row, column));
    return {found.offset + channel * conv.x.stride_c, found.exists && position < depth};
  }

  Planes planes;
  Divisor window_rows;
};

// For channels that come in aligned runs of 16 bytes.
template <class T, int Rows, int Threads>
class VolumeLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;

 public:
  using Arguments = VolumeArguments;

  __device__ VolumeLoader(const Arguments& a, const BlockPlace& place)
      : a_(a), x_(a.conv.x.at<const T>({}, place.first_channel)) {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) origins_[i] = a.origin(place, Share::row(i));
  }

  __device__ void load(char* stage, int slice) const {
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const Planes::Source source = a_.source(origins_[i], Share::depth(slice));
      Share::copy(stage, i, x_ + source.offset, source.exists);
    }
  }

 private:
  const Arguments& a_;
  const T* x_;
  Voxel origins_[Share::kCopies];
};

// For any layout. The threads divide a stage as those of GatherLoader do.
template <class T, int Rows, int Threads>
class AnyVolumeLoader {
 public:
  using Arguments = VolumeArguments;

  __device__ AnyVolumeLoader(const Arguments& a, const BlockPlace& place)
      : a_(a),
        x_(a.conv.x.at<const T>({}, place.first_channel)),
        origin_(a.origin(place, threadIdx.x % Rows)) {}

  __device__ void load(char* stage, int slice) const {
#pragma unroll 1
    for (int byte = threadIdx.x / Rows * kVectorBytes; byte < kSliceBytes;
         byte += Threads / Rows * kVectorBytes) {
      Run<T, kVectorWidth<T>> run;
#pragma unroll
      for (int j = 0; j < kVectorWidth<T>; ++j) {
        const auto source = a_.source(origin_, (slice * kSliceBytes + byte) / int{sizeof(T)} + j);
        run.element[j] = source.exists ? x_[source.offset] : T{};
      }
      run.store(reinterpret_cast<T*>(stage + swizzled(threadIdx.x % Rows, byte)));
    }
  }

 private:
  const Arguments& a_;
  const T* x_;
  Voxel origin_;
};

}  // namespace convpack::cuda
