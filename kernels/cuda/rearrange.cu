// The operators that mostly move data: one thread for each 16 bytes of output, where possible.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/support/for_each_output.cuh"

namespace convpack::cuda {
namespace {

template <template <class, int> class Output, class Problem>
void launch_widest(const Problem& problem, bool input_has_vectors, const Queue& queue) {
  with_float_type(problem.type, [&](auto element) {
    using T = decltype(element);
    input_has_vectors&& problem.y.has_runs_of(kVectorBytes, problem.type)
        ? for_each_output(problem.y, kVectorWidth<T>, Output<T, kVectorWidth<T>>{problem}, queue)
        : for_each_output(problem.y, 1, Output<T, 1>{problem}, queue);
  });
}

}  // namespace

void shift(const Shifting& shifting, const Queue& queue) {
  launch_widest<ShiftedOutput>(shifting, shifting.map.allows_vectors(shifting.x, shifting.type),
                               queue);
}

void magnify(const Magnification& m, const Queue& queue) {
  launch_widest<MagnifiedOutput>(m, m.x.has_runs_of(kVectorBytes, m.type), queue);
}

}  // namespace convpack::cuda
