// Times every candidate kernel for each convolution on standard input, to judge the cost model.
//
// A line in:  type(fp16|fp32) layout(NHWC|NCHW) n c h w filters groups size stride residual(0|1)
//             and optionally, for a shift-conv, "time" (as in TSM) or "grid" (nine groups).
// A line out: the same, then "| name microseconds estimate" for each candidate.
#include <algorithm>
#include <iostream>
#include <random>
#include <sstream>

#include "kernels/compute/shift.h"
#include "kernels/cuda/conv_plan.h"
#include "kernels/cuda/support/check.h"

namespace {

using namespace convpack;
using cuda::check;

constexpr size_t kBufferBytes = size_t{1} << 30;
constexpr int kLaunches = 8, kRepeats = 10;

// Values of order 1 whether read as fp16 or as fp32: zeros would run faster than real data.
char* random_buffer() {
  std::vector<__half> values(1 << 22);
  std::mt19937 generator;
  std::normal_distribution<float> normal;
  for (__half& value : values) value = normal(generator);
  char* buffer = nullptr;
  check(cudaMalloc(reinterpret_cast<void**>(&buffer), kBufferBytes));
  const size_t bytes = values.size() * sizeof(__half);
  for (size_t at = 0; at < kBufferBytes; at += bytes) {
    check(cudaMemcpy(buffer + at, values.data(), bytes, cudaMemcpyHostToDevice));
  }
  return buffer;
}

Image image(void* data, bool channels_last, int n, int c, int h, int w) {
  if (size_t{4} * n * c * h * w > kBufferBytes) throw std::invalid_argument("problem too large");
  return channels_last ? Image{data, n, c, h, w, h * w * c, 1, w * c, c}
                       : Image{data, n, c, h, w, h * w * c, h * w, w, 1};
}

const ShiftMap* shift_map(const std::string& kind, int channels) {
  static ShiftMap map;
  const bool in_time = kind == "time";
  map.frames = Divisor(in_time ? 8 : 1);
  map.common_run = 8;
  // As the rewriter orders them for a stride of 2.
  const Direction grid[] = {{0, 0, 0},   {0, 0, -1}, {0, 0, 1},  {0, -1, 0}, {0, 1, 0},
                            {0, -1, -1}, {0, -1, 1}, {0, 1, -1}, {0, 1, 1}};
  const Direction time[9] = {{1}, {-1}};
  std::copy_n(in_time ? time : grid, 9, map.directions);
  // The first of the nine groups takes what is left over.
  const int group = std::max(8, channels / (in_time ? 8 : 9) / 8 * 8);
  for (int c = 0; c < channels; ++c) {
    map.direction_index[c] =
        in_time ? std::min(c / group, 2) : std::max(0, 8 - (channels - 1 - c) / group);
  }
  return &map;
}

Convolution parse(const std::string& line) {
  static char *x = random_buffer(), *y = random_buffer(), *residual = random_buffer(),
              *constants = random_buffer();
  std::istringstream words(line);
  std::string type, layout, shift;
  int n, c, h, w, filters, groups, size, stride, has_residual;
  if (!(words >> type >> layout >> n >> c >> h >> w >> filters >> groups >> size >> stride >>
        has_residual)) {
    throw std::invalid_argument("cannot read: " + line);
  }
  const WindowAxis axis{size, stride, 1, size / 2, size / 2};
  const int p = ceil_div(h, stride), q = ceil_div(w, stride);
  return {type == "fp32" ? DataType::kFloat32 : DataType::kFloat16,
          image(x, layout == "NHWC", n, c, h, w),
          constants,
          round_up(size * size * c / groups, kFilterAlignment),
          {axis, axis},
          groups,
          {image(y, true, n, filters, p, q),
           image(residual, true, n, filters, p, q),
           reinterpret_cast<const float*>(constants),
           {Activation::kRelu},
           has_residual ? Residual::kBefore : Residual::kNone},
          words >> shift ? shift_map(shift, c) : nullptr};
}

// An input that is larger than L2 cannot be there in a model either. Launches take turns among
// copies of it, or else the part that a strided layer reads would stay in the cache.
Convolution for_launch(Convolution conv, int launch) {
  int l2_bytes = 0;
  check(cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, 0));
  const size_t bytes =
      round_up<size_t>(size_t{1} * conv.x.pixels() * conv.x.c * size_of(conv.type), 256);
  if (bytes > static_cast<size_t>(l2_bytes)) {
    conv.x.data = static_cast<char*>(conv.x.data) + launch % (kBufferBytes / bytes) * bytes;
  }
  return conv;
}

// In a CUDA graph, so that the host's launch time does not count.
float microseconds(const cuda::ConvPlan& plan, const Convolution& conv, const cuda::Queue& queue) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaEvent_t start, stop;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  check(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < kLaunches; ++i) cuda::run_conv_plan(plan, for_launch(conv, i), queue);
  check(cudaStreamEndCapture(queue.stream, &graph));
  check(cudaGraphInstantiate(&replay, graph, 0));
  check(cudaGraphLaunch(replay, queue.stream));
  check(cudaEventRecord(start, queue.stream));
  for (int i = 0; i < kRepeats; ++i) check(cudaGraphLaunch(replay, queue.stream));
  check(cudaEventRecord(stop, queue.stream));
  check(cudaEventSynchronize(stop));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start, stop));
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(stop));
  return 1000 * milliseconds / (kLaunches * kRepeats);
}

}  // namespace

int main() try {
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  const cuda::KernelChoice choice;
  const cuda::Queue queue{cuda::device_with_id(0), stream, /*allow_tf32=*/true, choice};
  for (std::string line; std::getline(std::cin, line);) {
    const Convolution conv = parse(line);
    std::cout << line;
    for (const cuda::ConvPlan& plan : cuda::conv_candidates(conv, queue)) {
      std::cout << " | " << plan.name() << ' ' << microseconds(plan, conv, queue) << ' '
                << cuda::estimated_cost(plan, conv, queue.device);
    }
    std::cout << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
