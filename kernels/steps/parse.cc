// Checks all that does not depend on the inputs' sizes, so that later stages can trust a step.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/problem/any_type.h"
#include "kernels/problem/attention.h"
#include "kernels/problem/mapping.h"
#include "kernels/steps/settings.h"

namespace convpack::steps {
namespace {

constexpr size_t kMaxSteps = 1 << 15, kMaxText = 16 << 20;
constexpr int kMaxSampledRank = 5, kMaxStackedRank = kStackRank + 2;

Format read_format(std::string_view word) {
  const std::vector<std::string_view> parts = split(word, ':');
  if (word == "bool") return {DataType::kUInt8, 1, 0, 0, 1};
  Format format = Format::of(checked_choice<DataType>(
      {"type", printable(word.substr(0, word.find(':')))}, {{"f32", DataType::kFloat32},
                                                            {"f16", DataType::kFloat16},
                                                            {"bf16", DataType::kBFloat16},
                                                            {"i8", DataType::kInt8},
                                                            {"u8", DataType::kUInt8},
                                                            {"i16", DataType::kInt16},
                                                            {"u16", DataType::kUInt16},
                                                            {"i4", DataType::kInt4},
                                                            {"u4", DataType::kUInt4}}));
  if (parts.size() == 1) return format;
  require(parts.size() == 3 && is_integer(format.type), "its type has a malformed grid");
  format.scale = to_number(parts[1]);
  require(format.scale > 0 && std::isnormal(format.scale) && std::isnormal(1 / format.scale),
          "its scale must be a positive number");
  format.zero = checked({"zero", to_integer(parts[2])}, format.lowest, format.highest);
  return format;
}

class Parser {
 public:
  Parser(Region& region, const Weights& weights) : region_(region), weights_(weights) {}

  void read_line(std::string_view line) {
    Step step;
    const int number = region_.steps.size();
    in_step(number, step.kind, [&] {
      const size_t bar = line.find(" |");
      std::vector<std::string_view> words = split(line.substr(0, bar), ' ');
      const auto kind = words.size() < 2 ? kinds().end() : kinds().find(words[1]);
      if (kind == kinds().end()) refuse("'", printable(line), "' starts no known kind of step");
      step.kind = kind->first;
      const auto [role, read] = kind->second;
      const std::string name = (role == kSize ? 's' : 't') + std::to_string(number);
      require(words[0] == name, "its name must be ", name);
      const bool is_typed = role == kSource || role == kCore;
      if (is_typed) step.format = read_format(words.size() > 2 ? words[2] : "");
      Settings settings(region_.steps, {words.begin() + 2 + is_typed, words.end()});
      step_ = &step, settings_ = &settings;
      (this->*read)();
      if (role == kView && step.x != kNone) step.format = x().format;
      if (role == kCore && settings.has("in")) read_format(settings.text("in"));
      settings.require_all_read();
      step.core_rank = step.rank;
      require(role == kCore || bar == line.npos, "it cannot have a program");
      if (bar != line.npos) read_program(line.substr(bar + 1));
      require(!step.is<Map>() || !step.program.empty(), "it needs a program");
      require(step.rank <= kMaxRank, "its result has more than ", kMaxRank, " axes");
    });
    region_.steps.push_back(std::move(step));
  }

 private:
  enum Role { kSource, kCore, kView, kSize };
  using Kinds = std::map<std::string_view, std::pair<Role, void (Parser::*)()>>;

  static const Kinds& kinds() {
    static const Kinds all = {
        {"input", {kSource, &Parser::input}},
        {"constant", {kSource, &Parser::constant}},
        {"output", {kView, &Parser::output}},
        {"map", {kCore, &Parser::map}},
        {"conv", {kCore, &Parser::conv}},
        {"conv_transpose", {kCore, &Parser::conv}},
        {"matmul", {kCore, &Parser::matmul}},
        {"shift", {kCore, &Parser::shift}},
        {"pool", {kCore, &Parser::pool}},
        {"reduce", {kCore, &Parser::reduce}},
        {"softmax", {kCore, &Parser::softmax}},
        {"batch_norm", {kCore, &Parser::batch_norm}},
        {"norm", {kCore, &Parser::norm}},
        {"product", {kCore, &Parser::product}},
        {"attention", {kCore, &Parser::attention}},
        {"roll", {kCore, &Parser::roll}},
        {"resize", {kCore, &Parser::resize}},
        {"pad", {kCore, &Parser::pad}},
        {"gather", {kCore, &Parser::gather}},
        {"reshape", {kView, &Parser::reshape}},
        {"transpose", {kView, &Parser::transpose}},
        {"slice", {kView, &Parser::slice}},
        {"expand", {kView, &Parser::expand}},
        {"concat", {kView, &Parser::concat}},
        {"dim", {kSize, &Parser::dim}},
        {"size", {kSize, &Parser::size}},
        {"scaled", {kSize, &Parser::scaled}},
    };
    return all;
  }

  const Step& x() const { return region_.steps[step_->x]; }

  // Gives its rank, which is the result's too unless the step says otherwise.
  int read_x(int least_rank = 0, int most_rank = kMaxRank) {
    step_->x = settings_->tensor("x");
    require(x().rank >= least_rank && x().rank <= most_rank, "x has ", x().rank,
            " axes, but needs from ", least_rank, " to ", most_rank);
    return step_->rank = x().rank;
  }

  int read_axis() { return settings_->integer("axis", 0, step_->rank - 1); }

  std::vector<int> read_axes(const char* name, std::optional<int> count) {
    const std::vector<int> axes = settings_->integers(name, count, 0, step_->rank - 1);
    unsigned seen = 0;
    for (int axis : axes) {
      require(!(seen >> axis & 1), "setting '", name, "' repeats an axis");
      seen |= 1 << axis;
    }
    return axes;
  }

  void input() {
    require(bits_of(step_->format.type) > 4, "four bits may not enter a region");
    step_->rank = settings_->integer("rank", 0, kMaxRank);
    step_->what = Input{int(region_.inputs.size())};
    region_.inputs.push_back(region_.steps.size());
  }

  void output() {
    read_x();
    require(bits_of(x().format.type) > 4, "four bits may not leave a region");
    step_->what = Output{int(region_.outputs.size())};
    region_.outputs.push_back(region_.steps.size());
  }

  void constant() {
    const DataType type = step_->format.type;
    require(
        step_->format == Format::of(type) && type != DataType::kUInt8 && type != DataType::kUInt16,
        "no constant has such a type");
    const std::vector<int> shape = settings_->integers("shape", std::nullopt, 0, kMaxElements);
    int64_t elements = 1;
    for (int size : shape) {
      elements *= size;
      require(elements <= kMaxElements, "it holds more than ", kMaxElements, " elements");
    }
    const Bank bank = !is_integer(type) ? Bank(type) : type == DataType::kInt16 ? kI16 : kI8;
    const int64_t bytes = ceil_div<int64_t>(elements * bits_of(type), 8);
    require(taken_[bank] + bytes <= weights_[bank].size, "it lies beyond the end of ",
            kBankNames[bank]);
    step_->rank = shape.size();
    step_->what = Constant{type,
                           {shape.begin(), shape.end()},
                           int(elements),
                           static_cast<const char*>(weights_[bank].data) + taken_[bank]};
    taken_[bank] += bytes;
  }

  void map() { step_->what = Map{}; }

  SlidingWindow read_window(const std::vector<int>& sizes) {
    const int rank = sizes.size();
    return {sizes, settings_->integers("strides", rank, 1),
            settings_->integers("dilations", rank, 1), settings_->integers("pads", 2 * rank, 0),
            !settings_->has("same") ? SlidingWindow::kExplicit
                                    : settings_->choice<SlidingWindow::Padding>(
                                          "same", {{"upper", SlidingWindow::kSameUpper},
                                                   {"lower", SlidingWindow::kSameLower}})};
  }

  std::vector<int> read_weights(Product& product, int rank) {
    product.weights = settings_->constant("w");
    const std::vector<int64_t>& shape = region_.constant(product.weights).shape;
    return checked(IntsAttribute{"w", shape}, rank, 1);
  }

  void conv() {
    const int rank = read_x(3, 5);
    Product conv{step_->kind == "conv" ? Product::kConv : Product::kTransposed};
    const std::vector<int> shape = read_weights(conv, rank);
    conv.groups = settings_->integer("group", 1);
    require(shape[0] % conv.groups == 0, "its group does not divide its weights");
    conv.filters = shape[0], conv.channels = checked({"w", int64_t{shape[1]} * conv.groups}, 1);
    conv.window = read_window({shape.begin() + 2, shape.end()});
    if (conv.kind == Product::kConv) {
      conv.window.slide();
    } else {
      std::swap(conv.filters, conv.channels);
      conv.window.slide_transposed(settings_->integers("output_padding", rank - 2, 0));
    }
    finish_product(conv);
  }

  void matmul() {
    read_x(2);
    const bool is_transposed = settings_->flag("transposed");
    Product product{is_transposed ? Product::kMatMulTransposed : Product::kMatMul};
    const std::vector<int> shape = read_weights(product, 2);
    product.channels = shape[is_transposed], product.filters = shape[!is_transposed];
    finish_product(product);
  }

  void finish_product(Product& product) {
    for (const auto& [name, number] : {std::pair{"scale", &product.scale},
                                       {"bias", &product.bias},
                                       {"w_zero", &product.zeros}}) {
      *number = settings_->has(name) ? settings_->constant(name) : kNone;
      if (*number == kNone) continue;
      const Constant& row = region_.constant(*number);
      require(row.type == DataType::kFloat32 && row.shape.size() == 1 &&
                  (row.elements == 1 || row.elements == product.filters),
              "setting '", name, "' must hold one f32, or one for each filter");
    }
    constexpr int kMaxByteDepth = 1 << 16;  // So many products of two bytes fit 32 bits.
    const Constant& weights = region_.constant(product.weights);
    if (is_integer(weights.type)) {
      require(is_integer(x().format.type) && product.window.rank() < 3,
              "integer weights need an x of integers, in up to two dimensions");
      require(bits_of(x().format.type) == 16 || weights.elements / product.filters <= kMaxByteDepth,
              "a filter may have ", kMaxByteDepth, " weights at most");
    }
    require(is_integer(weights.type) || product.zeros == kNone, "only integers have zero points");
    step_->what = product;
  }

  void shift() {
    read_x(4, 4);
    ShiftAttributes attributes;
    attributes.visit(*settings_);
    attributes.check();
    step_->what = Shift{std::make_shared<ShiftAttributes>(attributes)};
  }

  void pool() {
    const int rank = read_x(3, 5);
    Pool pool{settings_->choice<Reduction>(
                  "reduction", {{"max", Reduction::kMax}, {"average", Reduction::kAverage}}),
              settings_->has("count_padding") ? settings_->integer("count_padding", 0, 2) : 0,
              read_window(settings_->integers("kernel", rank - 2, 1))};
    pool.window.slide_pool(settings_->flag("ceil_mode"));
    step_->what = pool;
  }

  void reduce() {
    read_x();
    step_->what =
        Reduce{settings_->choice<Reducer>("reduction", {{"mean", Reducer::kMean},
                                                        {"sum", Reducer::kSum},
                                                        {"max", Reducer::kMax},
                                                        {"min", Reducer::kMin},
                                                        {"sum_squares", Reducer::kSumSquares}}),
               read_axes("axes", std::nullopt)};
  }

  void softmax() {
    read_x();
    step_->what = Reduce{settings_->flag("log") ? Reducer::kLogSoftmax : Reducer::kSoftmax,
                         read_axes("axes", std::nullopt)};
  }

  void batch_norm() {
    read_x(2, 4);
    step_->what = BatchNorm{settings_->number("epsilon")};
  }

  void norm() {
    const bool has_groups = settings_->has("groups");
    read_x(1 + has_groups, kMaxRank - has_groups);
    const Norm norm{settings_->choice<Measure>("measure", {{"deviation", Measure::kDeviation},
                                                           {"rms", Measure::kRms},
                                                           {"l2", Measure::kLength}}),
                    read_axes("axes", std::nullopt), settings_->number("epsilon"),
                    has_groups ? settings_->integer("groups", 1) : 0};
    require(!has_groups || !std::count(norm.axes.begin(), norm.axes.end(), 1),
            "with groups, axis 1 may not be among its axes");
    step_->what = norm;
  }

  int read_stacked(const char* name, int least_rank) {
    const int number = settings_->tensor(name), rank = region_.steps[number].rank;
    require(rank >= least_rank && rank <= kMaxStackedRank, name, " needs from ", least_rank, " to ",
            kMaxStackedRank, " axes");
    step_->rank = std::max(step_->rank, rank);
    return number;
  }

  int read_matrices(const char* name) {
    const int number = read_stacked(name, 2);
    require(!is_integer(x().format.type) && region_.steps[number].format == x().format, "x and ",
            name, " must be floats of one type");
    return number;
  }

  void product() {
    read_x(2, kMaxStackedRank);
    step_->what = Multiplication{read_matrices("y")};
  }

  void attention() {
    read_x(2, kMaxStackedRank);
    Attention attention{read_matrices("k"), read_matrices("v")};
    attention.scale = settings_->number("scale");
    if (settings_->has("bias")) attention.bias = read_stacked("bias", 0);
    if (settings_->has("mask")) {
      attention.mask = read_stacked("mask", 0), attention.fill = settings_->number("fill");
      require(region_.steps[attention.mask].format.is_truth(), "its mask must be of type bool");
    }
    attention.is_causal = settings_->flag("causal");
    attention.turns_nan_to_zero = settings_->flag("nan_to_zero");
    step_->what = attention;
  }

  void roll() {
    const int rank = read_x(1, kMaxSampledRank);
    step_->what = Roll{settings_->integers("shifts", rank, -kMaxElements, kMaxElements)};
  }

  void resize() {
    const int rank = read_x(1, kMaxSampledRank);
    Resize resize;
    AxisSampler& sampler = resize.sampler;
    sampler.sampling = settings_->choice<Sampling>("mode", {{"nearest", Sampling::kNearest},
                                                            {"linear", Sampling::kLinear},
                                                            {"cubic", Sampling::kCubic}});
    sampler.coordinates = settings_->choice<Coordinates>(
        "coordinates", {{"half_pixel", Coordinates::kHalfPixel},
                        {"half_pixel_symmetric", Coordinates::kSymmetric},
                        {"pytorch_half_pixel", Coordinates::kPytorch},
                        {"align_corners", Coordinates::kAlignCorners},
                        {"asymmetric", Coordinates::kAsymmetric}});
    sampler.rounding = !settings_->has("nearest")
                           ? Rounding::kPreferFloor
                           : settings_->choice<Rounding>(
                                 "nearest", {{"floor", Rounding::kFloor},
                                             {"ceil", Rounding::kCeil},
                                             {"round_prefer_floor", Rounding::kPreferFloor},
                                             {"round_prefer_ceil", Rounding::kPreferCeil}});
    sampler.cubic = settings_->has("cubic") ? settings_->number("cubic") : -0.75f;
    if (settings_->has("sizes")) {
      resize.sizes = settings_->sizes("sizes", rank);
    } else {
      for (std::string_view item : settings_->list("scales", rank))
        resize.scales.push_back(checked_factor(to_number(item)));
    }
    step_->what = resize;
  }

  static float checked_factor(float factor) {
    require(factor >= 1.f / kMaxAttribute && factor <= kMaxAttribute, "a factor of ", factor,
            " is out of range");
    return factor;
  }

  void pad() {
    const int rank = read_x(1, kMaxSampledRank);
    step_->what = Pad{settings_->choice<Sampling>("mode", {{"constant", Sampling::kConstant},
                                                           {"reflect", Sampling::kReflect},
                                                           {"edge", Sampling::kEdge},
                                                           {"wrap", Sampling::kWrap}}),
                      settings_->sizes("pads", 2 * rank),
                      settings_->has("value") ? settings_->number("value") : 0};
  }

  void gather() {
    read_x(1, kMaxSampledRank);
    step_->what = Gather{read_axis(),
                         settings_->integers("indices", std::nullopt, -kMaxElements, kMaxElements)};
  }

  void reshape() {
    read_x();
    const Reshape reshape{settings_->sizes("shape", std::nullopt), settings_->flag("allow_zero")};
    step_->rank = reshape.shape.size(), step_->what = reshape;
  }

  void transpose() {
    const int rank = read_x();
    step_->what = Transpose{read_axes("perm", rank)};
  }

  void slice() {
    read_x(1);
    const Slice slice{read_axis(), settings_->sizes("start", 1)[0], settings_->sizes("end", 1)[0],
                      settings_->integer("step", -kMaxElements, kMaxElements)};
    require(slice.step != 0, "its step is 0");
    step_->what = slice;
  }

  void expand() {
    const int rank = read_x();
    const Expand expand{settings_->sizes("shape", std::nullopt)};
    step_->rank = std::max<int>(rank, expand.shape.size()), step_->what = expand;
  }

  void concat() {
    std::vector<int> parts;
    for (std::string_view item : settings_->list("xs", std::nullopt))
      parts.push_back(settings_->tensor_named(item));
    require(!parts.empty(), "it has nothing to join");
    step_->format = region_.steps[parts[0]].format, step_->rank = region_.steps[parts[0]].rank;
    for (int part : parts) {
      require(
          region_.steps[part].format == step_->format && region_.steps[part].rank == step_->rank,
          "its parts differ in type or in rank");
    }
    step_->what = Concat{read_axis(), parts};
  }

  void dim() {
    read_x(1);
    step_->what = Dim{read_axis()};
  }

  void size() {
    const auto operands = settings_->sizes("of", 2);
    step_->what =
        Arithmetic{settings_->choice<Arithmetic::Kind>("op", {{"add", Arithmetic::kAdd},
                                                              {"sub", Arithmetic::kSub},
                                                              {"mul", Arithmetic::kMul},
                                                              {"min", Arithmetic::kMin},
                                                              {"max", Arithmetic::kMax},
                                                              {"div", Arithmetic::kDiv},
                                                              {"floor_div", Arithmetic::kFloorDiv},
                                                              {"mod", Arithmetic::kMod}}),
                   operands[0], operands[1]};
  }

  void scaled() {
    step_->what = Scaled{settings_->sizes("of", 1)[0], checked_factor(settings_->number("factor"))};
  }

  void read_program(std::string_view text) {
    std::vector<Instruction>& program = step_->program;
    std::vector<int> tensors;
    for (std::string_view word : split(text, ' ')) {
      if (word == "|") {
        require(program.size() < Program::kMaxInstructions, "its program has more than ",
                Program::kMaxInstructions, " instructions");
        program.push_back({kNoOp});
      } else if (program.empty()) {
        refuse("'", printable(word), "' is not an instruction");
      } else if (program.back().op == kNoOp) {
        program.back().op = read_op(word);
      } else {
        const Operand operand = program.back().operands.emplace_back(read_operand(word));
        if (operand.kind != Operand::kTensor) continue;
        step_->rank = std::max(step_->rank, region_.steps[operand.index].rank);
        if (!std::count(tensors.begin(), tensors.end(), operand.index))
          tensors.push_back(operand.index);
        require(tensors.size() < Program::kMaxTensors, "its program reads more than ",
                Program::kMaxTensors - 1, " tensors");
      }
    }
    for (const auto& [op, operands] : program) {
      require(op != kNoOp, "an instruction has no name");
      const auto& [name, count] = kOps[int(op)];
      require(int(operands.size()) == count, "'", name, "' takes ", count, " operands");
    }
  }

  static Op read_op(std::string_view word) {
    for (const OpInfo& info : kOps) {
      if (word == info.name) return Op(&info - kOps);
    }
    refuse("'", printable(word), "' is not an instruction");
  }

  Operand read_operand(std::string_view word) const {
    if (word.substr(0, 1) == "t") return {Operand::kTensor, settings_->tensor_named(word)};
    if (word.substr(0, 1) != "%") return {Operand::kNumber, 0, to_number(word)};
    const int64_t index = to_integer(word.substr(1));
    require(index >= step_->is<Map>() && index < int64_t(step_->program.size()), "%", index,
            " is not an earlier result");
    return {Operand::kResult, int(index)};
  }

  static constexpr Op kNoOp = Op(std::size(kOps));

  Region& region_;
  const Weights& weights_;
  int64_t taken_[kBanks] = {};
  Step* step_ = nullptr;
  Settings* settings_ = nullptr;
};

}  // namespace

Region Region::parse(std::string_view text, const Weights& weights) {
  require(text.size() <= kMaxText, "its steps take more than the limit of ", kMaxText, " bytes");
  const size_t count = std::count(text.begin(), text.end(), '\n');
  require(count <= kMaxSteps, "it has more than the limit of ", kMaxSteps, " steps");
  require(!text.empty() && text.back() == '\n', "step ", count, " is cut short");
  Region region;
  Parser parser(region, weights);
  for (std::string_view line : split(text.substr(0, text.size() - 1), '\n')) parser.read_line(line);
  require(!region.inputs.empty() && !region.outputs.empty(),
          "it needs an input and an output step");
  return region;
}

}  // namespace convpack::steps
