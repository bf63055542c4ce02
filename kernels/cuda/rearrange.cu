// The operators that mostly move data: one thread for each 16 bytes of output, where possible.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/support/for_each_output.cuh"

namespace convpack::cuda {
namespace {

template <template <class, int> class Output, class T, class Problem>
void launch_widest(const Problem& problem, bool input_has_vectors, const Queue& queue) {
  const bool has_vectors = input_has_vectors && problem.y.has_runs_of(kVectorBytes, problem.type);
  has_vectors
      ? for_each_output(problem.y, kVectorWidth<T>, Output<T, kVectorWidth<T>>{problem}, queue)
      : for_each_output(problem.y, 1, Output<T, 1>{problem}, queue);
}

}  // namespace

void shift(const Shifting& s, const Queue& queue) {
  with_float_type(s.type, [&](auto element) {
    launch_widest<ShiftedOutput, decltype(element)>(s, s.map.allows_vectors(s.x, s.type), queue);
  });
}

void magnify(const Magnification& m, const Queue& queue) {
  with_float_type(m.type, [&](auto element) {
    launch_widest<MagnifiedOutput, decltype(element)>(m, m.x.has_runs_of(kVectorBytes, m.type),
                                                      queue);
  });
}

}  // namespace convpack::cuda
