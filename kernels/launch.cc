#include "kernels/launch.h"

#include "kernels/direct/calls.h"
#include "kernels/families/kernels.h"
#include "kernels/reference/kernels.h"

namespace convpack {

void launch(const Problem& problem, const cuda::Queue* queue) {
  const auto run = [queue](const auto& own) {
    queue ? cuda::run(own, *queue) : reference::run(own);
  };
  const auto* norm = std::get_if<Normalization>(&problem);
  if (norm == nullptr || !norm->epsilon) return std::visit(run, problem);

  direct::Context context(queue);
  Normalization folded = *norm;
  folded.epilogue.table =
      direct::with_statistics(context, {{norm->x}, norm->type}, norm->epilogue.table,
                              norm->epilogue.post_affine ? 4 : 2, *norm->epsilon);
  run(folded);
}

}  // namespace convpack
