// A sum of convolutions of one tensor, and of that tensor itself, is one convolution. Networks such
// as RepVGG are trained in that form, and often exported in it.
#include <set>

#include "kernels/plan/layers.h"

namespace convpack::plan {
namespace {

using steps::Operand;
using steps::Product;

constexpr int kMostSteps = 12, kItself = kNone;

bool is_linear(const steps::Instruction& instruction) {
  return instruction.op <= Op::kAffine || instruction.op == Op::kNeg;
}

// A bias, plus a factor times each convolution's bare sums, or times x itself.
struct Sum {
  void scale(const Row& row) {
    for (size_t i = 0; i < row.size(); ++i) {
      bias[i] *= row[i];
      for (auto& term : factors) term.second[i] *= row[i];
    }
  }

  void add(const Sum& other) {
    const auto add_row = [](Row& total, const Row& row) {
      total.resize(row.size());
      for (size_t i = 0; i < row.size(); ++i) total[i] += row[i];
    };
    add_row(bias, other.bias);
    for (const auto& [step, row] : other.factors) add_row(factors[step], row);
    steps.insert(other.steps.begin(), other.steps.end());
  }

  Row bias;
  std::map<int, Row> factors;
  std::set<int> steps;  // Whose results went into it.
};

class Summer {
 public:
  Summer(const Graph& graph, int x, int last)
      : graph_(graph), x_(x), shape_(graph.shape(last)), type_(graph.format(last).type) {}

  // The core's result if there is one, and then that of each instruction while they are sums.
  std::vector<std::optional<Sum>> results_of(int step) {
    std::vector<std::optional<Sum>> results{core_of(step)};
    for (const steps::Instruction& instruction : graph_[step].program) {
      std::vector<Sum> operands;
      for (size_t i = 0; i < instruction.operands.size() && is_linear(instruction); ++i) {
        const Operand& operand = instruction.operands[i];
        const auto sum = operand.kind == Operand::kResult ? results[operand.index] : of(operand);
        if (sum) operands.push_back(*sum);
      }
      if (operands.size() < instruction.operands.size()) break;
      std::optional<Sum> result = combined(instruction.op, std::move(operands));
      if (!result) break;
      results.push_back(std::move(result));
    }
    return results;
  }

  std::optional<Sum> of(const Operand& operand) {
    if (Row row = channel_row(graph_, operand, shape_, 1); !row.empty()) return Sum{std::move(row)};
    const int step = operand.index;
    if (graph_.shape(step) != shape_ || graph_.format(step).type != type_) return std::nullopt;
    if (step == x_) return Sum{filled(0), {{kItself, filled(1)}}};
    if (step < x_ || !graph_[step].is<steps::Map, Product>() || ++visits_ > kMostSteps)
      return std::nullopt;
    std::vector<std::optional<Sum>> results = results_of(step);
    if (results.size() <= graph_[step].program.size() || !results.back()) return std::nullopt;
    results.back()->steps.insert(step);
    return results.back();
  }

 private:
  Row filled(double value) const { return Row(shape_[1], value); }

  std::optional<Sum> core_of(int step) const {
    const auto* product = graph_[step].as<Product>();
    if (!product || product->kind != Product::kConv || graph_[step].x != x_ ||
        graph_.job.region.constant(product->weights).type != type_ ||
        graph_.job.shapes.of_core(step) != shape_) {
      return std::nullopt;
    }
    Affine affine = core_affine(graph_, *product, 1);
    return Sum{std::move(affine.bias), {{step, std::move(affine.scale)}}};
  }

  std::optional<Sum> combined(Op op, std::vector<Sum> operands) const {
    if (op == Op::kNeg || op == Op::kSub) operands.back().scale(filled(-1));
    if (op == Op::kMul || op == Op::kAffine || op == Op::kDiv) {
      if (op != Op::kDiv && operands[0].factors.empty()) std::swap(operands[0], operands[1]);
      if (!operands[1].factors.empty() || !operands[1].steps.empty()) return std::nullopt;
      for (double& factor : operands[1].bias) factor = op == Op::kDiv ? 1 / factor : factor;
      operands[0].scale(operands[1].bias);
      operands.erase(operands.begin() + 1);
    }
    if (operands.size() == 2) operands[0].add(operands[1]);
    return std::move(operands[0]);
  }

  const Graph& graph_;
  const int x_;
  const Shape& shape_;
  const DataType type_;
  int visits_ = 0;
};

// What the last convolution before that step reads, if only sums lie between them.
int shared_input(const Graph& graph, int step) {
  std::vector<int> found{step};
  int last = kNone;
  for (size_t i = 0; i < found.size() && i < kMostSteps; ++i) {
    const steps::Step& own = graph[found[i]];
    if (i > 0 && !std::all_of(own.program.begin(), own.program.end(), is_linear)) continue;
    if (own.is<Product>()) last = std::max(last, found[i]);
    if (!own.is<steps::Map>()) continue;
    for (int source : own.reads()) found.push_back(source);
  }
  return last != kNone ? graph[last].x : kNone;
}

// For each tap of `whole`, the one of `part` that meets the same pixel. Empty if any has no place.
std::vector<int> places(const Window& whole, const Window& part) {
  if (whole.h.stride != part.h.stride || whole.w.stride != part.w.stride) return {};
  const auto place = [](const WindowAxis& wide, const WindowAxis& own, int tap) {
    const int64_t offset = int64_t{tap} * own.dilation - own.pad_before + wide.pad_before;
    const bool exists =
        offset >= 0 && offset % wide.dilation == 0 && offset / wide.dilation < wide.size;
    return exists ? int(offset / wide.dilation) : kNone;
  };
  std::vector<int> taps(whole.taps(), kNone);
  for (int tap = 0; tap < part.taps(); ++tap) {
    const int row = place(whole.h, part.h, tap / part.w.size),
              column = place(whole.w, part.w, tap % part.w.size);
    if (row == kNone || column == kNone) return {};
    taps[row * whole.w.size + column] = tap;
  }
  return taps;
}

// Empty unless the window of `widest` holds all others.
std::vector<Addend> addends_of(const Graph& graph, const Sum& sum, int widest) {
  const Shape& x = graph.shape(graph[widest].x);
  const auto window_of = [&](int step) {
    const SlidingWindow& window = graph.product(step).window;
    return Window{window.bound(1, x[2]), window.bound(2, x[3])};
  };
  std::vector<Addend> addends;
  for (const auto& [step, factors] : sum.factors) {
    const bool is_identity = step == kItself;
    const Addend addend{is_identity ? widest : step,
                        places(window_of(widest), is_identity ? Window{} : window_of(step)),
                        factors, is_identity};
    if (addend.taps.empty() || graph.product(addend.step).groups != graph.product(widest).groups)
      return {};
    addends.push_back(addend);
  }
  return addends;
}

// Moves a power of two from the factors to the result, so that no sum of weights can overflow.
// With a large one, the weights of the other branches would lose their digits.
std::optional<Affine> factored_out(std::vector<Addend>& addends, const Row& bias) {
  constexpr double kMostScale = 256;
  Affine affine(bias.size());
  affine.bias = bias;
  for (size_t i = 0; i < bias.size(); ++i) {
    double total = 0;
    for (const Addend& addend : addends) total += std::abs(addend.factors[i]);
    if (!(total <= kMostScale)) return std::nullopt;
    if (total > 0) affine.scale[i] = std::exp2(std::ceil(std::log2(total)));
    for (Addend& addend : addends) addend.factors[i] /= affine.scale[i];
  }
  return affine;
}

}  // namespace

void parallel_branches(Layers& layers, int step) {
  const Graph& graph = layers.graph;
  const DataType type = graph.format(step).type;
  const int x =
      graph.shape(step).rank == 4 && !is_integer(type) ? shared_input(graph, step) : kNone;
  if (x == kNone) return;
  const std::vector<int>& readers = graph.readers(x);
  const auto convolves = [&](int other) {
    return graph[other].is<Product>() && graph[other].x == x;
  };
  if (std::count_if(readers.begin(), readers.end(), convolves) < 2) return;

  Summer summer(graph, x, step);
  const std::vector<std::optional<Sum>> results = summer.results_of(step);
  const size_t done = results.size() - 1;
  const int source = done == 0 ? source_of_map(graph, step) : kNone;
  const auto sum = source != kNone ? summer.of({Operand::kTensor, source}) : results.back();
  if (!sum || sum->factors.size() - sum->factors.count(kItself) < 2) return;

  int widest = kNone;
  for (const auto& term : sum->factors) {
    if (widest == kNone || graph.product(term.first).taps() > graph.product(widest).taps())
      widest = term.first;
  }
  std::vector<Addend> addends = addends_of(graph, *sum, widest);
  const std::optional<Affine> start = factored_out(addends, sum->bias);
  auto finish =
      start && !addends.empty() ? match_finish(graph, step, source, 1, *start, done) : std::nullopt;
  if (!finish || !can_write(type, *finish, graph.format(step), graph)) return;
  for (int inner : sum->steps) {
    const auto is_inside = [&](int reader) { return reader == step || sum->steps.count(reader); };
    if (inner == finish->residual ||
        !std::all_of(graph.readers(inner).begin(), graph.readers(inner).end(), is_inside)) {
      return;
    }
  }

  layers.at[step].reset(new Layer{widest, x, type, Format{type}, std::move(*finish), false, {}});
  Layer& layer = *layers.at[step];
  layer.addends = std::move(addends);
  for (int inner : sum->steps)
    layers.at[inner].reset(), layers.fates[inner] = Layers::kAbsorbed, layer.steps.push_back(inner);
  layer.steps.push_back(step);
}

}  // namespace convpack::plan
