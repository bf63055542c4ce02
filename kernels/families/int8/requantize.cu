#include "kernels/families/kernels.h"
#include "kernels/families/support/for_each_output.cuh"
#include "kernels/families/support/ptx.cuh"
#include "kernels/problem/quantizer.h"

namespace convpack::cuda {
namespace {

constexpr int kMostThreads = 1024, kInFlight = 8;

template <int Width>
struct WholeImage {
  RequantizedOutput<Width> output;
  bool adds_words;  // For a mean of bytes in runs of four, with their pixels at even distances.
};

// Two bytes at a time add up in the halves of a word.
template <int Width>
__device__ void add_words(PoolTotal<Width>& total, const GridImage& grid, Pixel first,
                          int channel) {
  const Image& x = grid.image;
  const int sign = grid.type == DataType::kInt8 ? 0x80 : 0, zero = int(grid.zero) + sign;
  const char* source = x.at<const char>(first, channel);
  for (int pixel = threadIdx.y; pixel < x.h * x.w; pixel += kInFlight * blockDim.y) {
    uint32_t pairs[2] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int own = pixel + i * blockDim.y;
      uint32_t word = 0x01010101u * (zero ^ sign);
      load_if<uint32_t>(own < x.h * x.w, word, source, own * (x.stride_w / 4));
      word ^= 0x01010101u * sign;
      pairs[0] += word & 0x00ff00ff, pairs[1] += word >> 8 & 0x00ff00ff;
    }
#pragma unroll
    for (int c = 0; c < Width; ++c)
      total.value[c] += (int(pairs[c % 2] >> c / 2 * 16 & 0xffff) - kInFlight * zero) * grid.scale;
  }
}

// A model's input: planes of floats become pixels of four bytes, four pixels at a time.
struct QuantizedPlanes {
  Requantizing r;
  Format grid{DataType::kUInt8, r.y.scale, int(r.y.zero) - lowest_of(r.y.type), 0, 255};
  Quantizer quantizer{grid};

  __device__ void operator()(Pixel pixel, int) const {
    const Image& x = r.x.image;
    const int sign_bit = -lowest_of(r.y.type);
    pixel.w *= 4;
    Run<float, 4> planes[4];
#pragma unroll
    for (int c = 0; c < 4; ++c)
      planes[c] = Run<float, 4>::load_or_zero(x.at<const float>(pixel, c), c < x.c);
    Run<uint32_t, 4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto step = [&](int c) { return quantizer(planes[c][i]); };
      const uint32_t upper = Requantization::shifted_in(0, step(2), step(3));
      words.element[i] =
          Requantization::shifted_in(upper, step(0), step(1)) ^ 0x01010101u * sign_bit;
    }
    words.store(reinterpret_cast<uint32_t*>(r.y.image.at<char>(pixel, 0)));
  }

  bool applies() const {
    const Image &x = r.x.image, &y = r.y.image;
    return r.x.type == DataType::kFloat32 && bits_of(r.y.type) == 8 && Quantizer::suits(grid) &&
           y.c == 4 && y.stride_c == 1 && y.stride_w == 4 && x.stride_w == 1 &&
           (x.w | x.stride_n | x.stride_c | x.stride_h) % 4 == 0 &&
           (y.stride_n | y.stride_h) % kVectorBytes == 0 && is_aligned(x.data, kVectorBytes) &&
           is_aligned(y.data, kVectorBytes);
  }
};

// A block takes blockDim.x runs of channels of one image, and its rows share the pixels.
template <int Width>
__global__ void __launch_bounds__(kMostThreads)
    whole_image_kernel(const __grid_constant__ WholeImage<Width> a) {
  const RequantizedOutput<Width>& output = a.output;
  extern __shared__ __align__(16) char shared[];
  auto* partial =
      reinterpret_cast<Run<float, Width>*>(shared) + threadIdx.y * blockDim.x + threadIdx.x;
  const Requantizing& r = output.r;
  const Image& x = r.x.image;
  const int blocks = ceil_div<int>(x.c, blockDim.x * Width), pixels = x.h * x.w;
  const int n = blockIdx.x / blocks,
            channel = (blockIdx.x % blocks * blockDim.x + threadIdx.x) * Width;
  PoolTotal<Width> total(r.reduction);
  wait_for_previous_kernel();
  if (channel < x.c && Width == 4 && a.adds_words) {
    add_words(total, r.x, {n, 0, 0}, channel);
  } else if (channel < x.c) {
    for (int i = threadIdx.y; i < pixels; i += blockDim.y) {
      float values[Width];
      r.x.read(values, {n, i / x.w, i % x.w}, channel, x.c);
      total.include(values);
    }
  }
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y / half == 1) *partial = Run<float, Width>::rounded(total.value);
    __syncthreads();
    if (threadIdx.y < half) total.include(partial[half * blockDim.x]);
  }
  if (threadIdx.y > 0 || channel >= x.c) return;
#pragma unroll
  for (float& value : total.value) value /= r.reduction == Reduction::kMax ? 1 : pixels;
  output.store(total.value, {n, 0, 0}, channel);
}

template <int Width>
void launch_runs(const Requantizing& r, const Queue& queue) {
  const Image& x = r.x.image;
  const bool is_whole = r.operation == r.kPool && r.window.h.size == x.h &&
                        r.window.w.size == x.w && !r.window.has_padding() &&
                        r.y.image.pixels() == x.n;
  if (!is_whole) return for_each_output(r.y.image, Width, RequantizedOutput<Width>{r}, queue);
  const bool adds_words = r.reduction == Reduction::kAverage && bits_of(r.x.type) == 8 &&
                          x.has_runs_of(4, r.x.type) && x.stride_h == x.w * x.stride_w;
  int sharers = 1;
  while (sharers < 128 && kInFlight * sharers < x.h * x.w) sharers *= 2;
  const int lanes = std::max(8, 256 / sharers);
  launch<whole_image_kernel<Width>>({dim3(x.n * ceil_div(x.c, lanes * Width)), dim3(lanes, sharers),
                                     lanes * sharers * int{sizeof(Run<float, Width>)}},
                                    queue, WholeImage<Width>{{r}, adds_words});
}

}  // namespace

void run(const Requantizing& r, const Queue& queue) {
  if (const QuantizedPlanes planes{r}; planes.applies()) {
    Image fours = r.y.image;
    fours.w /= 4;
    return for_each_output(fours, 4, planes, queue);
  }
  if (r.y.image.has_runs_of(4 * size_of(r.y.type), r.y.type)) return launch_runs<4>(r, queue);
  bits_of(r.y.type) == 4 ? launch_runs<2>(r, queue) : launch_runs<1>(r, queue);
}

}  // namespace convpack::cuda
