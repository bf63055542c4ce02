// Each convolution or product, with all that its kernel takes over from the steps around it.
#pragma once

#include <map>

#include "kernels/plan/finish.h"
#include "kernels/plan/view.h"
#include "kernels/problem/row_order.h"

namespace convpack::plan {

// For each channel in memory, the one that it holds, or kNone for padding.
using ChannelOrder = std::vector<int>;

ChannelOrder in_order(int channels, int width);

// The width in memory at which every fast kernel takes so many channels.
int padded_width(int channels);

// Channels that lie in pieces, each padded as a tensor of its own would be.
struct Spacing {
  View piece(const View& whole, int axis, int64_t first, int64_t count) const;

  ChannelOrder order;
  std::map<int64_t, int64_t> offsets;  // In memory, by each piece's first channel.
};

// The order in which a view holds its channels, if a shuffle, a flattening or an attention's heads
// have left them in a block with no gaps but padding. The weights then take that order, and nothing
// moves.
std::optional<std::pair<View, ChannelOrder>> unshuffled(const View& view, int axis);

// A pixel shuffle, which makes a square of pixels from the channels of one.
struct Blocks {
  int size;
  int channel_step, pixel_step;  // Between the filters that become adjacent ones.
};

// One of several sets of float weights that are added up, and then rounded once.
struct Addend {
  int step;
  std::vector<int> taps;     // Its own for each of the sum's, or kNone.
  Row factors;               // For each filter. Empty for ones.
  bool is_identity = false;  // Then a weight is 1 from a filter's own channel, and otherwise 0.
};

// A norm whose scales and biases go into the weights of the layer that reads it.
struct FoldedNorm {
  int step;
  Affine affine;
  std::optional<PixelNorm> standardizes;  // For a layer norm.
};

Affine core_affine(const Graph& graph, const steps::Product& product, float x_scale);

struct Layer {
  bool is_fused() const {
    return shift != kNone || gate != kNone || norm || conversion || pool != kNone || shortcut ||
           expansion || depthwise || squeeze || hidden || upsamples || blocks || folded_norm;
  }

  // The one that reads x.
  const Layer& first() const {
    for (const auto* inner : {&expansion, &depthwise, &squeeze, &hidden}) {
      if (*inner) return **inner;
    }
    return *this;
  }

  int step;  // Of the product.
  int x;
  DataType type;   // Of both operands.
  Format operand;  // In which it reads x.
  Finish finish;
  bool leaves_program;     // Then the finish is only the core's, and a map follows.
  std::vector<int> steps;  // All that it stands for.

  // Each of these is the work of one fusion.
  int shift = kNone, gate = kNone, pool = kNone;
  bool upsamples = false, feeds_shift = false, is_averaged = false;
  std::optional<Affine> norm;
  std::optional<Conversion> conversion;
  std::optional<FoldedNorm> folded_norm;
  std::optional<Blocks> blocks;
  std::unique_ptr<Layer> shortcut, expansion, depthwise, squeeze, hidden;
  std::vector<Addend> addends;    // If the weights are not just the step's.
  ChannelOrder x_order, y_order;  // If they are not the natural ones.
};

// A layer norm that takes its rows in another order, or adds another tensor to them first.
struct MovingNorm {
  int step, x;
  int result;  // The norm's own step, or the last move after it.
  Finish finish;
  RowOrder order;
  std::vector<int> moves;
  int sum = kNone, addend = kNone;
};

struct Layers {
  enum Fate { kOwn, kAbsorbed, kPassedThrough };

  explicit Layers(const Graph& graph);

  // The layer that computes that tensor for one reader alone.
  Layer* before(int tensor) const {
    return graph.sole_reader(tensor) != kNone ? at[tensor].get() : nullptr;
  }

  // Whether no fusion has taken it.
  bool is_free(int step) const {
    return fates[step] == kOwn && !at[step] && !moving_norms.count(step) && !spacing(step) &&
           !spacing(graph[step].x);
  }

  const Spacing* spacing(int step) const {
    const auto found = spacings.find(step);
    return found != spacings.end() ? &found->second : nullptr;
  }

  // Makes `layer` stand for that step too. Gives the step's own layer, if it had one.
  std::unique_ptr<Layer> absorb(Layer& layer, int step);

  // Puts the layer of `from` at the later step `to`, for which it now stands too.
  void extend(int from, int to);

  const Graph& graph;
  std::vector<std::unique_ptr<Layer>> at;  // By the step whose result they give.
  std::vector<Fate> fates;
  std::vector<int> pads;  // For a norm, the pad that it may write too.
  // By the step. Its view then has the padding among its channels.
  std::map<int, Spacing> spacings;
  std::map<int, MovingNorm> moving_norms;  // By the first step whose result they give.
};

// Whether there is a layer, and it can write its filters in any order, with zeros among them.
bool can_reorder_filters(const Graph& graph, const Layer* layer);

// Whether a convolution of that type can store such a result itself.
bool can_write(DataType type, const Finish& finish, const Format& result, const Graph& graph);

void fuse(Layers& layers);
std::vector<std::string> fusion_names();

void parallel_branches(Layers& layers, int step);
void moves_in_norm(Layers& layers, int step);

// The fusions of stem_fusions.cc.
void stem_with_pool(Layers& layers, int step);
void picture_in_loads(Layers& layers, int step);

// Those of load_fusions.cc.
void gate_in_loads(Layers& layers, int step);
void norm_in_loads(Layers& layers, int step);
void layer_norm_in_loads(Layers& layers, int step);
void norm_in_weights(Layers& layers, int step);

// Those of inner_fusions.cc.
void inverted_residual(Layers& layers, int step);
void separable(Layers& layers, int step);
void expanded_depthwise(Layers& layers, int step);
void means_in_depthwise(Layers& layers, int step);
void narrow_mlp(Layers& layers, int step);

// Those of integer_fusions.cc.
void requantization(Layers& layers, int step);
void rounded_gate(Layers& layers, int step);
void byte_lookup(Layers& layers, int step);

// Those of resampling_fusions.cc.
void upsampling_in_weights(Layers& layers, int step);
void pixel_shuffle_in_stores(Layers& layers, int step);
void reflection_in_norm(Layers& layers, int step);

// Those of channel_pieces.cc.
void finish_before_concat(Layers& layers, int step);
void align_slices(Layers& layers, int step);
void align_heads(Layers& layers, int step);
void align_concat(Layers& layers, int step);

// Of the rows and the columns of a pad that reflection_in_norm took.
std::array<Reflection, 2> reflections_of(const Graph& graph, int pad);

// Reorders the filters before a shift, so that each 16 bytes of its input share a direction.
void align_shift(Layers& layers, int result);

// The strides of a layer and of its shift together.
Window shift_window(const Graph& graph, const Layer& layer);

// Padding moves as the channel before it does.
ShiftMap reordered(ShiftMap map, int channels, const ChannelOrder& order);

}  // namespace convpack::plan
