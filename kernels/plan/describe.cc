#include <sstream>

#include "kernels/plan/choice/correction.h"
#include "kernels/plan/choice/cost.h"
#include "kernels/plan/choice/tuning.h"
#include "kernels/plan/plan.h"

namespace convpack::plan {
namespace {

void write_list(std::ostream& out, const char* name, const std::vector<int>& numbers) {
  out << ", \"" << name << "\": " << SymbolicShape(numbers.begin(), numbers.end());
}

// What a fit needs: each candidate's kernel, its uncorrected estimate, and then the traits.
void write_estimates(std::ostream& out, const Convolution& conv, const cuda::Queue& queue) {
  const char* separator = "";
  out << ", \"estimates\": {";
  for (const cuda::ConvPlan& plan : cuda::conv_candidates(conv, queue)) {
    const double modelled = cuda::modelled_cost(plan, conv, queue.device);
    out << std::exchange(separator, ", ") << '"' << plan.name() << "\": ["
        << cuda::correction_key(plan, conv) << ", " << modelled;
    for (float trait : cuda::traits_of(plan, conv, queue.device, modelled))
      out << ", " << (std::isfinite(trait) ? trait : 0);
    out << ']';
  }
  out << '}';
}

}  // namespace

const char* kind_of(const Problem& problem) {
  constexpr const char* kKinds[] = {"convolution", "excitation",  "map",        "norm",
                                    "pool",        "reduce",      "requantize", "resample",
                                    "shift",       "standardize", "product",    "attention"};
  static_assert(std::size(kKinds) == std::variant_size_v<Problem>);
  return kKinds[problem.index()];
}

std::string describe(const Plan& plan, const cuda::Queue& queue, const char* line_end) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << "{\"scratch_bytes\": " << plan.scratch_bytes
      << ", \"overlaps\": " << (plan.overlaps ? "true" : "false") << ", \"launches\": [";
  for (const Launch& launch : plan.launches) {
    out << (&launch == plan.launches.data() ? "" : ",") << line_end << "{\"kind\": \""
        << kind_of(launch.problem) << '"';
    write_list(out, "steps", launch.steps);
    if (plan.overlaps) write_list(out, "after", launch.after);
    if (launch.sweeps_against) out << ", \"sweeps_against\": " << *launch.sweeps_against;
    if (const auto* conv = std::get_if<Convolution>(&launch.problem)) {
      out << ", \"problem\": \"" << cuda::problem_text(*conv, queue) << "\", \"kernel\": \""
          << launch.kernel.name() << '"';
      if (conv->partial_means.data != nullptr) out << ", \"partial_means\": true";
      if (queue.choice.survey_candidates > 0) write_estimates(out, *conv, queue);
    }
    out << '}';
  }
  return out.str() + "]}";
}

}  // namespace convpack::plan
