#include "kernels/families/kernels.h"
#include "kernels/families/support/for_each_output.cuh"

namespace convpack::cuda {

void run(const Shifting& s, const Queue& queue) {
  with_element_type(s.type, [&](auto element) {
    using T = decltype(element);
    s.map.allows_vectors(s.x, s.type) && s.y.has_runs_of(kVectorBytes, s.type)
        ? for_each_output(s.y, kVectorWidth<T>, ShiftedOutput<T, kVectorWidth<T>>{s}, queue)
        : for_each_output(s.y, 1, ShiftedOutput<T, 1>{s}, queue);
  });
}

}  // namespace convpack::cuda
