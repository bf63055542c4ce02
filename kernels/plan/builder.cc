#include "kernels/plan/builder.h"

#include <numeric>

namespace convpack::plan {

using namespace steps;

ImageBatch images_of(const View& view, int axis, int64_t width) {
  const Tensor tensor = *view.plain();
  ImageBatch batch{view.data, 8 * size_of(view.format.type)};
  const Axis spatial[] = {kW, kH, kD};
  for (int own = view.shape.rank - 1, next = 0; own >= 0; --own) {
    const Axis role = own == axis ? kC : own == 0 ? kN : spatial[next++];
    batch.sizes[role] = view.shape[own], batch.strides[role] = tensor.strides[own];
  }
  batch.sizes[kC] = width;
  if (width > view.shape[axis]) batch.strides[kC] = 1;
  return batch;
}

bool has_runs(const View& view, int axis, int64_t width) {
  const std::optional<Tensor> tensor = view.plain();
  if (!tensor || view.width(axis) < width) return false;
  const int bytes =
      std::gcd<int64_t>(run_bytes(view.format.type), width * size_of(view.format.type));
  bool found =
      (view.shape[axis] == 1 || tensor->strides[axis] == 1) && is_aligned(view.data, bytes);
  for (int other = 0; other < view.shape.rank; ++other) {
    const int64_t stride = tensor->strides[other];
    found = found &&
            (other == axis || (stride >= 0 && stride * size_of(view.format.type) % bytes == 0));
  }
  return found;
}

Builder::Builder(const Graph& graph, const Layers& layers)
    : graph_(graph), layers_(layers), placement_(layers), packer_(graph), views_(graph.size()) {}

std::vector<Launch> Builder::build() {
  launches_.reserve(graph_.size() / 3 + 8);
  for (int step = 0; step < graph_.size(); ++step) {
    if (!graph_.is_needed(step) || layers_.fates[step] == Layers::kAbsorbed) continue;
    steps_ = {step};
    in_step(step, graph_[step].kind, [&] { build_step(step); });
  }
  return std::move(launches_);
}

void Builder::build_step(int step) {
  const Step& own = graph_[step];
  std::optional<View>& view = views_[step];
  if (view && own.is<Pad>()) return;  // A norm has written it.
  if (graph_.shape(step).elements() == 0) {
    view = View{nullptr, graph_.format(step), graph_.shape(step)};
  } else if (layers_.fates[step] == Layers::kPassedThrough) {
    view = view_of(own.is<Norm>() ? own.x : source_of_map(graph_, step));
  } else if (layers_.moving_norms.count(step)) {
    build_moving_norm(layers_.moving_norms.at(step));
  } else if (layers_.at[step]) {
    view = build_layer(step);
  } else if (own.is<Input>()) {
    view = placement_.edge(step);
  } else if (own.is<Output>()) {
    copy(view_of(own.x), placement_.edge(step));
  } else if (own.is<Map>()) {
    view = build_program(step, std::nullopt);
  } else if (own.is<Shift>()) {
    view = build_shift(step);
  } else if (own.is<Pool>()) {
    view = build_pool(step);
  } else if (own.is<Reduce>()) {
    view = build_reduce(step);
  } else if (own.is<BatchNorm>()) {
    view = build_batch_norm(step);
  } else if (own.is<Norm>()) {
    view = build_norm(step);
  } else if (own.is<steps::Multiplication>()) {
    view = build_multiplication(step);
  } else if (own.is<steps::Attention>()) {
    view = build_attention(step);
  } else if (own.is<Resize, Pad, Gather, Roll>() && !graph_.only_reshapes(step)) {
    view = build_resampling(step);
  } else if (own.is<Concat>()) {
    view = build_concat(step);
  } else if (!own.is<Constant>()) {
    view = build_view(step);
  }
}

// A constant goes to the device only if a kernel reads it as it is.
const View& Builder::view_of(int step) {
  if (const auto* constant = graph_[step].as<Constant>(); constant && !views_[step]) {
    const int64_t bytes = int64_t{constant->elements} * size_of(constant->type);
    views_[step] =
        View::of(Tensor::contiguous(packer_.plain(step, constant->data, bytes), graph_.shape(step)),
                 graph_.format(step));
  }
  return views_[step].value();
}

View Builder::constant_rows(int step, const Format& format, int64_t width) {
  const Shape& shape = graph_.shape(step);
  const int last = shape.rank - 1;
  const void* data = packer_.padded_rows(step, format.type, last < 0 ? 1 : shape[last], width);
  return View::dense(const_cast<void*>(data), format, shape, last, width);
}

void Builder::for_each_piece(const std::vector<ImageBatch>& batches, int frames,
                             const Pieces& use) {
  const int64_t most = images_per_launch(batches, frames), images = batches[0].sizes[kN];
  for (int64_t first = 0; first < images; first += most) {
    std::vector<Volume> pieces;
    for (const ImageBatch& batch : batches)
      pieces.push_back(batch.slice(kN, first, std::min(most, images - first)).narrow());
    use(pieces);
  }
}

Launch& Builder::add(Problem problem) {
  constexpr size_t kMaxLaunches = 1 << 17;
  require(launches_.size() < kMaxLaunches, "it needs more than ", kMaxLaunches, " launches");
  return launches_.emplace_back(Launch{std::move(problem), nullptr, {}, steps_});
}

}  // namespace convpack::plan
