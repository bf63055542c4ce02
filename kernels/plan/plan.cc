#include "kernels/plan/plan.h"

#include <numeric>

#include "kernels/plan/builder.h"
#include "kernels/plan/chaining.h"
#include "kernels/plan/schedule.h"

namespace convpack::plan {
namespace {

using Visit = std::function<void(void*&, bool)>;

void visit_tensors(Epilogue& epilogue, const Visit& visit) {
  visit(epilogue.residual.data, false), visit(epilogue.y.data, true);
}

void visit_tensors(Convolution& conv, const Visit& visit) {
  visit(conv.x.data, false), visit_tensors(conv.epilogue, visit);
  visit(conv.partial_means.data, true);
}

void visit_tensors(Normalization& norm, const Visit& visit) {
  visit(norm.x.data, false), visit_tensors(norm.epilogue, visit);
}

void visit_tensors(Standardization& s, const Visit& visit) {
  visit(s.x.data, false), visit_tensors(s.epilogue, visit), visit(s.scratch, true);
  visit(s.addend.data, false), visit(s.sums.data, true);
}

void visit_tensors(Multiplication& m, const Visit& visit) {
  visit(m.a.data, false), visit(m.b.data, false), visit(m.y.data, true);
}

void visit_tensors(Attention& a, const Visit& visit) {
  for (Matrices* read : {&a.q, &a.k, &a.v, &a.bias, &a.mask}) visit(read->data, false);
  visit(a.y.data, true);
}

void visit_tensors(Mapping& mapping, const Visit& visit) {
  for (Strided& tensor : mapping.tensors) visit(tensor.data, false);
  visit(mapping.y.data, true);
}

void visit_tensors(Requantizing& r, const Visit& visit) {
  visit(r.x.image.data, false), visit(r.y.image.data, true);
}

template <class Kind>
void visit_tensors(Kind& problem, const Visit& visit) {
  visit(problem.x.data, false), visit(problem.y.data, true);
}

}  // namespace

void Launch::for_each_tensor(const Visit& visit) {
  std::visit([&](auto& own) { visit_tensors(own, visit); }, problem);
  if (auto* gate = std::get_if<Gate>(variation.get()))
    visit(const_cast<void*&>(gate->factors), false);
  if (auto* chained = std::get_if<Chained>(variation.get())) {
    if (chained->shortcut) visit(chained->shortcut->x.data, false);
    if (chained->next) visit_tensors(chained->next->epilogue, visit);
  }
  if (auto* join = std::get_if<Join>(variation.get())) {
    for (Image& input : join->inputs) visit(input.data, false);
  }
}

Plan make_plan(const Job& job) {
  // Larger launches fill the GPU by themselves, and branches would only cost memory.
  constexpr int64_t kMostBytesToOverlap = 8 << 20;
  const Graph graph(job);
  Layers layers(graph);
  fuse(layers);
  Builder builder(graph, layers);
  Plan plan{builder.build()};
  if (graph.allows(kChainsShortcut)) chain_shortcuts(plan.launches, job);
  if (graph.allows(kChainsNext)) chain_next_layers(plan.launches, job);
  const std::vector<int64_t>& bytes = builder.placement().buffer_bytes();
  const bool is_small = std::accumulate(bytes.begin(), bytes.end(), 0.0) <=
                        1.0 * kMostBytesToOverlap * plan.launches.size();
  schedule(plan, bytes, job.edges.size(), graph.allows("overlap") && is_small,
           graph.allows("overwrite"));
  if (graph.allows("sweeps")) choose_sweeps(plan, bytes, job.queue.device.l2_bytes);
  return plan;
}

}  // namespace convpack::plan
