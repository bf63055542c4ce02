// A warp rolls down a strip of 16 results' width, with no patch and no barrier. A lane loads one
// channel of the five columns that two adjacent windows cover, and a row of a window is its share
// of a step. So each value goes from memory to the tensor cores in one lane's registers.
#include "kernels/families/stem/picture.cuh"
#include "kernels/families/stem/rolling.h"
#include "kernels/families/support/filter_order.cuh"
#include "kernels/families/support/integers.cuh"
#include "kernels/families/support/launch.cuh"
#include "kernels/families/support/sweep.h"

namespace convpack::cuda {
namespace {

constexpr int kWarps = 4, kResidentBlocks = 5, kFilters = 32, kPixels = 16;
constexpr int kSize = 3, kStride = 2, kColumns = kStride + kSize;

struct RollingArguments {
  Convolution conv;
  Picture picture;
  Divisor filter_groups;
  PixelIndexer pieces;
  Sweep sweep;
  int items, rows;
};

// One channel of a row of a window or of a filter, and a zero.
template <class T>
struct Taps {
  static __device__ Taps of(const T* three) {
    const Run<T, kSize + 1> run{{three[0], three[1], three[2], T{}}};
    return reinterpret_cast<const Taps&>(run);
  }

  uint32_t words[sizeof(T)];
};

template <class T>
class RollingStem {
  using Weight = WeightOf<T>;

  struct Loaded {
    uint32_t bits[kColumns];
  };

  struct Row {
    Taps<T> windows[2];
  };

 public:
  __device__ RollingStem(const RollingArguments& a, int item) : a_(a), epilogue_(a.conv.epilogue) {
    const auto [index, group] = a.filter_groups.divide(min(item, a.items - 1));
    const Pixel piece = a.pieces(index);
    first_filter_ = group * kFilters;
    corner_ = {piece.n, piece.h * a.rows, piece.w * kPixels + lane() / 4 * 2};
    rows_ = item < a.items ? min(a.rows, epilogue_.y.h - corner_.h) : 0;
    origin_ = a.conv.window.origin(corner_);
    start_ = a.picture.channels[channel()], offset_ = a.conv.x.offset(origin_);
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      has_column_[i] = channel() < a.conv.x.c && in_range(origin_.w + i, a.conv.x.w);
  }

  // Rows count from the first that the strip reads. The lanes share the two.
  __device__ void prefetch(int first) const {
    const int row = first + lane() / 4 % 2, offset = offset_ + row * a_.conv.x.stride_h + 1;
    if (has_column_[1] && has_row(row))
      prefetch_to_l2(start_ + int64_t{offset} * a_.picture.element_bytes);
  }

  __device__ void load_filters() {
    const int channels = a_.conv.x.c, last = epilogue_.y.c - 1;
#pragma unroll
    for (int tile = 0; tile < kFilters / 8; ++tile) {
      const int filter = min(first_filter_ + filter_of_column(8 * tile + lane() / 4), last);
      const Weight* own =
          static_cast<const Weight*>(a_.conv.weights) + filter * a_.conv.filter_stride + channel();
#pragma unroll
      for (int row = 0; row < kSize; ++row) {
        Weight three[kSize];
#pragma unroll
        for (int i = 0; i < kSize; ++i)
          three[i] = channel() < channels ? own[(row * kSize + i) * channels] : Weight{};
        filters_[tile][row] = Taps<Weight>::of(three);
      }
    }
    const int own = min(filter(), last - 7);
    scales_ = Run<float, 8>::load(epilogue_.table + own);
    biases_ = Run<float, 8>::load(epilogue_.table + epilogue_.y.c + own);
    if constexpr (kIsByte<T>) integer_biases_ = Run<int, 8>::load(epilogue_.bytes.bias + own);
  }

  __device__ void run(uint32_t lookup) const {
    Loaded top[1], loaded[kStride];
    fetch(top, 0, rows_ > 0), fetch(loaded, 1, rows_ > 0);
    Row rows[kSize];
    convert(rows, top, 0);
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      const int next = kStride * row + kSize;
      convert(rows + 1, loaded, next - kStride);
      fetch(loaded, next, row + 1 < rows_);
      if (row + 2 < rows_) prefetch(next + kStride);
      WarpSums<kPixels, kFilters, SumOf<T>> sums;
      multiply(sums, rows);
      finish(sums, row, lookup);
      rows[0] = rows[kStride];
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int channel() { return threadIdx.x % 4; }
  __device__ int filter() const { return first_filter_ + first_filter_of_lane(); }
  __device__ bool has_row(int row) const { return in_range(origin_.h + row, a_.conv.x.h); }

  template <int Rows>
  __device__ void fetch(Loaded (&loaded)[Rows], int first, bool is_needed) const {
    a_.picture.template with_loaded_type<T>([&](auto bits) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const auto* source = reinterpret_cast<const decltype(bits)*>(start_) +
                             (offset_ + (first + row) * a_.conv.x.stride_h);
        loaded[row] = {};
        if (!is_needed || !has_row(first + row)) continue;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (has_column_[i]) loaded[row].bits[i] = __ldca(source + i);
        }
      }
    });
  }

  template <int Rows>
  __device__ void convert(Row* rows, const Loaded (&loaded)[Rows], int first) const {
    a_.picture.template with_converter<T>([&](const auto& converted) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        T values[kColumns];
#pragma unroll
        for (int i = 0; i < kColumns; ++i)
          values[i] =
              converted(loaded[row].bits[i], has_row(first + row) && has_column_[i], channel());
        rows[row] = {Taps<T>::of(values), Taps<T>::of(values + kStride)};
      }
    });
  }

  template <class Sums>
  __device__ void multiply(Sums& sums, const Row (&rows)[kSize]) const {
#pragma unroll
    for (int tile = 0; tile < Sums::kColumnTiles; ++tile) {
      auto& own = sums.tile[0][tile];
      if constexpr (kIsByte<T>) {
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = integer_biases_.element[2 * tile + i % 2];
      }
#pragma unroll
      for (int row = 0; row < kSize; ++row) {
        const uint32_t *left = rows[row].windows[0].words, *right = rows[row].windows[1].words;
        const uint32_t* weights = filters_[tile][row].words;
        if constexpr (kIsByte<T>) {
          multiply_sixteen_bytes<std::is_signed_v<T>, true>(own, {left[0], right[0]}, weights[0]);
        } else {
          multiply_add<T>(own, {left[0], right[0], left[1], right[1]}, weights[0], weights[1]);
        }
      }
    }
  }

  template <class Sums>
  __device__ void finish(const Sums& sums, int row, uint32_t lookup) const {
    const Image& y = epilogue_.y;
    float values[2 * 8];
    gather_runs(values, sums);
#pragma unroll
    for (int i = 0; i < 2 * 8; ++i) values[i] = values[i] * scales_[i % 8] + biases_[i % 8];
    if constexpr (kIsByte<T>) epilogue_.bytes.round_inner(values);
    epilogue_.activation.template apply<T>(values);
    Run<T, 8> results[2];
    if constexpr (kIsByte<T>) {
      auto& words = reinterpret_cast<uint32_t (&)[4]>(results);
      epilogue_.bytes.to_steps(values);
      Requantization::saturate(words, values);
      to_stored_bytes<T>(words, epilogue_.bytes.lookup != nullptr, lookup);
    } else {
      results[0] = Run<T, 8>::rounded(values), results[1] = Run<T, 8>::rounded(values + 8);
    }
    T* target = y.at<T>({corner_.n, corner_.h + row, corner_.w}, filter());
#pragma unroll
    for (int i = 0; i < 2; ++i)
      results[i].store_if(filter() < y.c && corner_.w + i < y.w, target + i * y.stride_w);
  }

  const RollingArguments& a_;
  const Epilogue& epilogue_;
  Pixel corner_, origin_;  // The lane's first result, and the start of its window.
  int first_filter_, rows_, offset_;
  const char* start_;  // Of the lane's channel.
  bool has_column_[kColumns];
  Taps<Weight> filters_[kFilters / 8][kSize];
  Run<float, 8> scales_, biases_;
  Run<int, 8> integer_biases_;
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps, kResidentBlocks)
    rolling_stem_kernel(const __grid_constant__ RollingArguments a) {
  __shared__ __align__(Requantization::kLookupBytes) uint8_t lookup[Requantization::kLookupBytes];
  RollingStem<T> stem(a, a.sweep(blockIdx.x) * kWarps + threadIdx.x / 32);
  stem.prefetch(0), stem.prefetch(2);
  wait_for_weights(a.conv.has_constant_weights);
  stem.load_filters();
  wait_for_previous_kernel();
  if (kIsByte<T> && a.conv.epilogue.bytes.lookup != nullptr) {
    copy_lookup(lookup, a.conv.epilogue.bytes.lookup);
    __syncthreads();
  }
  stem.run(shared_address(lookup));
}

// Of a warp. Fewer repeat more of the start, and more leave the last round of warps emptier.
int rows_for(int64_t strips, int height, const Device& device) {
  constexpr int kStart = 3, kMostRows = 64;
  const int64_t resident = device.multiprocessors * kResidentBlocks * kWarps;
  std::pair<int64_t, int> best{INT64_MAX, 1};
  for (int rows = 1; rows <= std::min(height, kMostRows); ++rows) {
    const int64_t rounds = ceil_div(strips * ceil_div(height, rows), resident);
    best = std::min(best, {rounds * (kStart + rows), rows});
  }
  return best.second;
}

}  // namespace

void launch_rolling_stem(const Convolution& conv, const Queue& queue) {
  const Image& y = conv.epilogue.y;
  const int groups = ceil_div(y.c, kFilters), across = ceil_div(y.w, kPixels);
  const int strips = y.n * across * groups, rows = rows_for(strips, y.h, queue.device);
  const int down = ceil_div(y.h, rows), items = strips * down, blocks = ceil_div(items, kWarps);
  const RollingArguments a{
      conv,  Picture(conv), Divisor(groups), PixelIndexer(down, across), Sweep::next(blocks),
      items, rows};
  const auto launch_for = [&](auto element) {
    launch<rolling_stem_kernel<decltype(element)>>({dim3(blocks), dim3(32 * kWarps)}, queue, a);
  };
  is_half(conv.type) ? with_half_type(conv.type, launch_for)
                     : with_byte_type(conv.type, launch_for);
}

}  // namespace convpack::cuda
