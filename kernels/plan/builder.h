// Turns the steps, in order, into launches. Each of builder_*.cc has one kind of step.
#pragma once

#include <map>

#include "kernels/plan/mappings.h"
#include "kernels/plan/packing.h"
#include "kernels/plan/placement.h"
#include "kernels/problem/image_batch.h"

namespace convpack::plan {

// A plain view with its channels along `axis`, which is 1 or the last, as far as `width` of them.
ImageBatch images_of(const View& view, int axis, int64_t width);

// Whether every fast kernel can move the view's first `width` channels in whole runs.
bool has_runs(const View& view, int axis, int64_t width);

// Whether a kernel that writes `width` channels in runs fills the view's padding, and no more.
inline bool is_written_by(const View& view, int axis, int64_t width) {
  return view.shape[axis] + view.spare == width && has_runs(view, axis, width);
}

inline GridImage on_grid(const Image& image, const Format& format) {
  return {image, format.type, format.scale, float(format.zero)};
}

// Both axes as one, for images whose pixels lie at even distances.
ImageBatch merged(ImageBatch batch, Axis outer, Axis inner);

// For volumes whose pixels lie at even distances.
ImageBatch planes_as_images(const ImageBatch& batch);
ImageBatch planes_as_rows(const ImageBatch& batch);

// The distance between pixels, if it is the same for all. 0 for a single one.
std::optional<int64_t> even_pitch(const View& view, int axis);

class Builder {
 public:
  Builder(const Graph& graph, const Layers& layers);

  std::vector<Launch> build();

  const Placement& placement() const { return placement_; }

 private:
  class ProductBuilder;
  using Pieces = std::function<void(const std::vector<Volume>&)>;

  void build_step(int step);
  const View& view_of(int step);

  // A float constant in that format, with zeros up to `width` along its last axis.
  View constant_rows(int step, const Format& format, int64_t width);

  // builder_views.cc: a view that cannot be made, or that a kernel cannot take, becomes a copy.
  View build_view(int step);
  View build_piece(int step, const Spacing& spacing);
  View build_concat(int step);
  View dense_copy(const View& view);
  View plain(const View& view);
  View expanded(const View& view, const Shape& shape);
  View transposed(const View& view, const std::vector<int>& order);

  // Channels-last with evenly spaced pixels, in that format, and padded to `width`. If `is_dense`,
  // nothing lies between the pixels.
  View arranged(const View& view, int axis, const Format& format, int64_t width,
                bool is_dense = false);

  // builder_programs.cc
  View operand_for(int tensor, const Program& program, const View& y);
  View repeated_in_runs(const View& operand, const View& y);
  void map(const Program& program, const View& y, std::vector<View> tensors);
  void copy(const View& x, const View& y);
  View build_program(int step, const std::optional<View>& core);
  bool build_compiled_program(int step, const std::optional<View>& core, const View& y);
  Epilogue float_epilogue(const Finish& finish, const ChannelOrder& order) const;
  Epilogue integer_epilogue(const Layer& layer, const Filters& filters, const Format& format) const;

  // builder_cores.cc
  using Core = std::function<void(const View& y)>;
  View build_core(int step, const Format& format, int axis, int64_t width, const Core& core);
  void unpadded(const View& y, const Core& core);
  Format pooled_format(int step, const Format& x) const;
  View build_shift(int step);
  View build_pool(int step);
  View build_batch_norm(int step);
  View build_resampling(int step);
  void pool(const Pooling& kind, const ImageBatch& x, const Format& from, const ImageBatch& y,
            const Format& to);
  void resample(const View& x, const View& y, std::vector<AxisSampler> samplers, float fill);

  // builder_reductions.cc
  View build_reduce(int step);
  const View& to_average(int step);

  // builder_norms.cc
  View build_norm(int step);
  void build_moving_norm(const MovingNorm& norm);
  View standardized(const steps::Norm& norm, const View& x, int axis, int groups,
                    const Finish& finish, const Format& format, std::optional<View> y,
                    std::array<Reflection, 2> reflections = {});
  View standardized_and_padded(int step, const View& x, int groups, const Finish& finish);

  // builder_attention.cc
  View build_multiplication(int step);
  View build_attention(int step);
  View with_rows(const View& view, const Format& format);
  View bias_of(int tensor, const Format& operands, int64_t keys);
  View scores_of(const Attention& a, Shape shape, const std::optional<View>& bias);
  View room_like(int step, const View& like, const Format& format, bool is_result);

  // builder_products.cc
  View build_layer(int step);

  // Calls `use` with the same few images of each batch, for as many as a launch can index.
  void for_each_piece(const std::vector<ImageBatch>& batches, int frames, const Pieces& use);
  Launch& add(Problem problem);

  const Graph& graph_;
  const Layers& layers_;
  Placement placement_;
  Packer packer_;
  std::vector<std::optional<View>> views_;
  std::map<int, View> partial_means_;                               // By the step. See Convolution.
  std::multimap<const char*, std::pair<View, View>> arrangements_;  // By the source's address.
  std::vector<int> steps_;                                          // That the next launch is for.
  std::vector<Launch> launches_;
};

}  // namespace convpack::plan
