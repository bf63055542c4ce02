// Times every candidate kernel for each convolution on standard input, to judge the cost model.
//
// A line in:  a problem, as problem_text.h reads it.
// A line out: the same, then "| name microseconds estimate" for each candidate.
#include <iostream>
#include <random>

#include "kernels/device/check.h"
#include "kernels/device/graph.h"
#include "kernels/plan/choice/candidates.h"
#include "scripts/problem_text.h"

namespace {

using namespace convpack;
using cuda::check;

constexpr size_t kBufferBytes = size_t{1} << 30;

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

}  // namespace

int main() try {
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  const cuda::KernelChoice choice;
  const ParsedProblem::Memory memory{random_buffer(), random_buffer(), random_buffer(),
                                     random_buffer()};
  for (std::string line; std::getline(std::cin, line);) {
    const ParsedProblem problem(line, memory);
    const Convolution& conv = problem.conv;
    const cuda::Queue queue{cuda::device_with_id(0), stream, problem.allows_tf32(), choice};
    for (const Image& image : {conv.x, conv.epilogue.y}) {
      if (size_t{4} * image.pixels() * image.c > kBufferBytes)
        throw std::invalid_argument("problem too large");
    }
    std::cout << line;
    for (const cuda::ConvPlan& plan : cuda::conv_candidates(conv, queue)) {
      const auto launch = [&](int i, cudaStream_t on) {
        cuda::run_conv_plan(plan, for_launch(conv, i),
                            {queue.device, on, problem.allows_tf32(), choice});
      };
      std::cout << " | " << plan.name() << ' ' << cuda::microseconds_per_launch(stream, launch)
                << ' ' << cuda::estimated_cost(plan, conv, queue.device);
    }
    std::cout << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
