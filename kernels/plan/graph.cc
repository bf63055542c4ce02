#include "kernels/plan/graph.h"

namespace convpack::plan {

Graph::Graph(const Job& job) : job(job), readers_(size()) {
  for (int step = 0; step < size(); ++step) shapes_.push_back(job.shapes.of(step));
  for (int step = size() - 1; step >= 0; --step) {
    if (!is_needed(step) || shape(step).elements() == 0) continue;
    for (int source : (*this)[step].reads()) readers_[source].push_back(step);
  }
  choose_formats();
}

bool Graph::only_reshapes(int step) const {
  const steps::Step& own = (*this)[step];
  return own.is<steps::Reshape>() || (own.is<steps::Resize>() && own.program.empty() &&
                                      shape(step) == shape(own.x) && format(step) == format(own.x));
}

// A convolution on bytes has one type on both sides, and Hopper's copy engine pads only with zeros.
// So inner tensors of up to 8 bits all become unsigned if that puts some zero point at 0, as after
// a ReLU, and signed otherwise.
void Graph::choose_formats() {
  const auto is_narrow = [](const Format& format) {
    return is_integer(format.type) && size_of(format.type) == 1 && !format.is_truth();
  };
  bool is_unsigned = false;
  std::vector<bool> is_edge(size());
  for (int step = size() - 1; step >= 0; --step) {
    const steps::Step& own = (*this)[step];
    is_edge[step] = is_edge[step] || own.is<steps::Input, steps::Output>();
    if (own.is<steps::Output>()) is_edge[own.x] = true;
    const Format& x = (*this)[std::max(own.x, 0)].format;
    if (own.is<steps::Product>() && is_narrow(x) && x.zero == x.lowest) is_unsigned = true;
  }
  for (int step = 0; step < size(); ++step) {
    const steps::Step& own = (*this)[step];
    Format format = own.format;
    if (own.is<steps::Reshape, steps::Transpose, steps::Slice, steps::Expand>()) {
      format = formats_[own.x];
    } else if (is_narrow(format) && !is_edge[step]) {
      const int shift = is_unsigned ? -format.lowest : format.highest > 127 ? -128 : 0;
      format = {is_unsigned ? DataType::kUInt8 : DataType::kInt8, format.scale, format.zero + shift,
                format.lowest + shift, format.highest + shift};
    }
    formats_.push_back(format);
  }
}

bool Graph::is_global_average(int step) const {
  const auto* reduce = (*this)[step].as<steps::Reduce>();
  return reduce && reduce->reducer == Reducer::kMean && reduce->axes.size() == 2 &&
         (*this)[step].core_rank == 4 && std::min(reduce->axes[0], reduce->axes[1]) == 2;
}

}  // namespace convpack::plan
