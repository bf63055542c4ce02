// Turns one layer, with all that is fused into it, into launches.
#pragma once

#include "kernels/plan/builder.h"
#include "kernels/plan/tuning_aliases.h"

namespace convpack::cuda {
struct RollingLayout;
}

namespace convpack::plan {

class Builder::ProductBuilder {
 public:
  ProductBuilder(Builder& builder, int result)
      : builder_(builder),
        graph_(builder.graph_),
        packer_(builder.packer_),
        result_(result),
        layer_(*builder.layers_.at[result]),
        finish_(layer_.finish),
        product_(graph_.product(layer_.step)),
        first_(layer_.first()),
        shape_(layer_.leaves_program ? graph_.job.shapes.of_core(layer_.step)
                                     : graph_.shape(result)),
        axis_(product_.is_conv() ? 1 : folded(shape_).rank - 1) {}

  View build();

 private:
  using Vary = std::function<std::optional<Variation>(Convolution&, const Volume&)>;

  // builder_products.cc
  Shape folded(const Shape& shape) const;
  void choose_orders();
  bool standardizes() const;
  bool is_flat(int index) const;
  bool is_stem() const;
  bool cuts_patches() const;
  ImageBatch images_of_patches();
  const Layer& depthwise() const;
  View rows_as_pixels(const View& x);
  ImageBatch images_of_x();
  ImageBatch images_of_residual();
  bool is_light() const;
  View place_result();
  Convolution described(const Filters& filters, const Filters* second = nullptr) const;
  Filters filters_of(const Layer& layer, const ChannelOrder& from, const ChannelOrder& to,
                     int groups) const;
  bool reads_shortcut_first() const;
  Window window_of(const Layer& layer, const ImageBatch& x) const;
  void add_forward();
  void add_flattened(Convolution conv);
  void add_volume(const Convolution& conv, Planes planes);
  void add(const Convolution& conv);
  void add(const Convolution& whole, const ImageBatch& side, int frames, const Vary& vary);
  Image place_partial_means(const cuda::RollingLayout& layout);

  // builder_fused.cc
  void add_excitation();
  StemEnds stem_ends() const;
  void add_block();
  void add_mlp();
  void add_normed();
  void add_joined();
  InnerLayer inner(const Layer& layer, const ChannelOrder& from, const ChannelOrder& to,
                   int groups) const;

  // builder_phases.cc
  void add_transposed();
  void add_upsampled();
  void add_shuffled();

  Builder& builder_;
  const Graph& graph_;
  const Packer& packer_;
  const int result_;
  const Layer& layer_;
  const Finish& finish_;
  const steps::Product& product_;
  const Layer& first_;
  const Shape shape_;
  const int axis_;  // Of the folded result's channels.
  ChannelOrder channels_, filters_;
  int groups_ = 1;
  Format format_;
  ImageBatch x_, y_, residual_;
  std::optional<FlattenedVolume> volume_;
};

}  // namespace convpack::plan
