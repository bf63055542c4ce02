// From global memory to one pipeline stage. A stage is rows of kSliceBytes, one for each pixel or
// filter of the tile. Depth beyond the problem reads as padding, and meets zero weights. Rows
// beyond it may hold anything, since their sums are never stored.
#pragma once

#include "kernels/families/gemm_sm80/arguments.cuh"

namespace convpack::cuda {

__device__ __forceinline__ Pixel window_origin(const GemmArguments& a, const BlockPlace& place,
                                               int row) {
  return a.conv.window.origin(a.indexer(place.first_pixel + min(row, place.pixels - 1)));
}

// Where a byte of a stage lives. Permuting each row's 16-byte chunks avoids bank conflicts.
__device__ __forceinline__ int swizzled(int row, int byte) {
  return row * kSliceBytes + (byte ^ (row % 8 * 16));
}

// A thread copies the same `Bytes` of depth from each of its rows.
template <class T, int Rows, int Threads, int Bytes>
struct CopyShare {
  static constexpr int kLanes = kSliceBytes / Bytes, kRowStep = Threads / kLanes;
  static constexpr int kCopies = Rows / kRowStep;
  static_assert(Rows % kRowStep == 0);

  static __device__ int row(int copy) { return threadIdx.x / kLanes + copy * kRowStep; }
  static __device__ int byte() { return threadIdx.x % kLanes * Bytes; }
  static __device__ int depth(int slice) { return (slice * kSliceBytes + byte()) / int{sizeof(T)}; }

  // The lanes of a row all need to know where each of their rows is. So each works out one row in
  // every kLanes, and they exchange the results.
  template <class Value, class Function>
  static __device__ void prepare_rows(Value (&of_each_row)[kCopies], const Function& of_row) {
#pragma unroll
    for (int first = 0; first < kCopies; first += kLanes) {
      const Value prepared = of_row(row(min(first + int(threadIdx.x % kLanes), kCopies - 1)));
#pragma unroll
      for (int i = first; i < first + kLanes && i < kCopies; ++i) {
        of_each_row[i] = __shfl_sync(~0u, prepared, i - first, kLanes);
      }
    }
  }

  template <Fetch How = Fetch::kSectors>
  static __device__ void copy(char* stage, int copy, const T* source, bool valid) {
    copy_global_to_shared<Bytes, How>(shared_address(stage) + swizzled(row(copy), byte()), source,
                                      valid);
  }

  template <Fetch How = Fetch::kSectors>
  static __device__ void copy_or_pad(char* stage, int index, const T* source, bool valid,
                                     const Convolution& conv) {
    if (std::is_integral_v<T> && !valid) {
      Run<T, Bytes / sizeof(T)>::filled(conv.padding<T>()).store(place(stage, index));
    } else {
      copy<How>(stage, index, source, valid);
    }
  }

  static __device__ T* place(char* stage, int copy) {
    return reinterpret_cast<T*>(stage + swizzled(row(copy), byte()));
  }
};

// Rows that are contiguous along the depth: filters, and the pixels of a 1x1 convolution.
template <class T, int Rows, int Threads, Fetch How = Fetch::kSectors>
class RowLoader {
  using Share = CopyShare<T, Rows, Threads, kVectorBytes>;

 public:
  template <class RowOffset>
  __device__ RowLoader(const void* data, int depth, int rows, RowOffset row_offset)
      : depth_(depth), rows_(rows) {
    int offsets[Share::kCopies];
    Share::prepare_rows(offsets, [&](int row) { return row_offset(min(row, rows - 1)); });
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) starts_[i] = static_cast<const T*>(data) + offsets[i];
  }

  __device__ void load(char* stage, int slice) const {
    const int depth = Share::depth(slice);
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      Share::template copy<How>(stage, i, starts_[i] + depth,
                                depth < depth_ && Share::row(i) < rows_);
    }
  }

 private:
  const T* starts_[Share::kCopies];
  int depth_, rows_;
};

template <class T, int Rows, int Threads>
struct PointwiseLoader : RowLoader<T, Rows, Threads> {
  using Arguments = GemmArguments;

  __device__ PointwiseLoader(const GemmArguments& a, const BlockPlace& place)
      : RowLoader<T, Rows, Threads>(a.conv.x.data, a.depth, place.pixels, [&](int row) {
          return a.conv.x.offset(window_origin(a, place, row)) + place.first_channel;
        }) {}
};

template <class T, int Rows, int Threads>
struct FilterLoader : RowLoader<T, Rows, Threads, (Rows < 128 ? Fetch::kViaL1 : Fetch::kSectors)> {
  __device__ FilterLoader(const GemmArguments& a, const BlockPlace& place)
      : FilterLoader::RowLoader(a.conv.weights, a.padded_depth, place.filters, [&](int row) {
          return (place.first_filter + row) * a.conv.filter_stride;
        }) {}
};

// Where one position along the depth lies, from a window's origin.
struct DepthPosition {
  __device__ DepthPosition(const GemmArguments& a, int depth) : exists(depth < a.depth) {
    const auto [tap, channel] = a.group_channels.divide(depth);
    const auto [row, column] = a.window_columns.divide(tap);
    step = a.conv.window.tap({}, row, column);
    offset = a.conv.x.offset(step) + channel * a.conv.x.stride_c;
  }

  __device__ bool inside(const Image& x, int origin_h, int origin_w) const {
    return exists && x.contains(origin_h + step.h, origin_w + step.w);
  }

  bool exists;
  Pixel step;
  int offset;
};

// Any window over channels that come in aligned runs of `Bytes`.
template <class T, int Rows, int Threads, int Bytes>
class WindowLoader {
  using Share = CopyShare<T, Rows, Threads, Bytes>;

 public:
  using Arguments = GemmArguments;

  __device__ WindowLoader(const GemmArguments& a, const BlockPlace& place) : a_(a) {
    const auto origin = [&](int row) { return window_origin(a, place, row); };
    Share::prepare_rows(
        offsets_, [&](int row) { return a.conv.x.offset(origin(row)) + place.first_channel; });
    Share::prepare_rows(rows_, [&](int row) { return origin(row).h; });
    Share::prepare_rows(columns_, [&](int row) { return origin(row).w; });
  }

  __device__ void load(char* stage, int slice) const {
    const DepthPosition position(a_, Share::depth(slice));
    const T* x = static_cast<const T*>(a_.conv.x.data);
#pragma unroll
    for (int i = 0; i < Share::kCopies; ++i) {
      const bool inside = position.inside(a_.conv.x, rows_[i], columns_[i]);
      Share::copy_or_pad(stage, i, x + (offsets_[i] + position.offset), inside, a_.conv);
    }
  }

 private:
  const GemmArguments& a_;
  int offsets_[Share::kCopies], rows_[Share::kCopies], columns_[Share::kCopies];
};

// Any layout and channel count, element by element. Neighbouring threads take neighbouring
// pixels, which coalesces NCHW.
template <class T, int Rows, int Threads>
class GatherLoader {
  static constexpr int kWidth = kVectorWidth<T>, kChunkStep = Threads / Rows;
  static constexpr int kChunks = kSliceBytes / kVectorBytes / kChunkStep;
  static_assert(Threads % Rows == 0);

 public:
  using Arguments = GemmArguments;

  __device__ GatherLoader(const GemmArguments& a, const BlockPlace& place)
      : a_(a),
        origin_(window_origin(a, place, row())),
        start_(a.conv.x.at<const T>(origin_, place.first_channel)) {}

  __device__ void load(char* stage, int slice) const {
    Run<T, kWidth> runs[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const DepthPosition position(a_, (slice * kSliceBytes + byte(i)) / int{sizeof(T)} + j);
        const bool inside = position.inside(a_.conv.x, origin_.h, origin_.w);
        runs[i].element[j] = inside ? start_[position.offset] : a_.conv.template padding<T>();
      }
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      runs[i].store(reinterpret_cast<T*>(stage + swizzled(row(), byte(i))));
    }
  }

 private:
  static __device__ int row() { return threadIdx.x % Rows; }
  static __device__ int byte(int i) { return (threadIdx.x / Rows + i * kChunkStep) * kVectorBytes; }

  const GemmArguments& a_;
  Pixel origin_;
  const T* start_;
};

}  // namespace convpack::cuda
