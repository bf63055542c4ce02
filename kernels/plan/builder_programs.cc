#include "kernels/families/copy/chain.h"
#include "kernels/plan/builder.h"

namespace convpack::plan {

using namespace steps;

// A chain's kernel needs all operands in y's type, and in whole runs. A constant can be stored so.
View Builder::operand_for(int tensor, const Program& program, const View& y) {
  const int source = graph_[tensor].is<Expand>() ? graph_[tensor].x : tensor;
  const auto* constant = graph_[source].as<Constant>();
  if (!constant || is_integer(y.format.type) || !cuda::Chain::of(program)) return view_of(tensor);
  const int64_t length = constant->shape.empty() ? 1 : constant->shape.back();
  const int64_t padded = round_up<int64_t>(length, 8);
  const bool pads = length > 1 && padded > length && y.width(y.shape.rank - 1) >= padded;
  const bool keeps_type = constant->type == y.format.type;
  if (keeps_type ? !pads : !packer_.is_exact_in(y.format.type, source)) return view_of(tensor);
  return constant_rows(source, y.format, pads ? padded : length);
}

// An operand that repeats over a large y is worth a launch, if it can then be read in runs.
View Builder::repeated_in_runs(const View& operand, const View& y) {
  constexpr int64_t kLarge = 1 << 20, kLeastRepeats = 8;
  if (y.shape.elements() < kLarge) return operand;
  const int axis = y.inner_axis();
  const int64_t width = y.width(axis);
  const std::optional<Tensor> tensor = operand.plain();
  if (!tensor || std::abs(tensor->strides[axis]) <= 1 || width % 8 != 0 ||
      !has_runs(y, axis, width)) {
    return operand;
  }
  View once = operand;
  for (int other = 0; other < y.shape.rank; ++other) {
    if (tensor->strides[other] == 0) once = *once.sliced(other, 0, 1);
  }
  if (once.shape.elements() * kLeastRepeats > y.shape.elements()) return operand;
  return expanded(arranged(once, axis, once.format, width), y.shape);
}

void Builder::map(const Program& program, const View& y, std::vector<View> tensors) {
  for (View& tensor : tensors) tensor = repeated_in_runs(expanded(tensor, y.shape), y);
  std::vector<Mapping> found = mappings(program, y, tensors);
  if (found.empty()) {
    for (View& tensor : tensors) tensor = plain(tensor);
    found = mappings(program, y, tensors);
  }
  for (Mapping& mapping : found) add(mapping);
}

void Builder::copy(const View& x, const View& y) {
  if (x.has_elements_of(y)) return;
  const bool quantizes_picture =
      x.format.type == DataType::kFloat32 && size_of(y.format.type) == 1 && y.format.fills_type() &&
      x.shape.rank == 4 && x.plain() && y.width(1) == 4 && has_runs(y, 1, 4);
  if (!quantizes_picture) return map(copying(), y, {x});
  for_each_piece({images_of(x, 1, x.shape[1]), images_of(y, 1, 4)}, 1, [&](const auto& images) {
    add(Requantizing{{images[0], x.format.type}, on_grid(images[1], y.format)});
  });
}

View Builder::build_program(int step, const std::optional<View>& core) {
  const Step& own = graph_[step];
  Program program = own.program.empty() ? copying() : Program{int(own.program.size())};
  std::vector<int> numbers;  // Of the tensors. kNone is the core's result.
  const auto index_of = [&](int number) -> uint8_t {
    const size_t index = std::find(numbers.begin(), numbers.end(), number) - numbers.begin();
    if (index == numbers.size()) numbers.push_back(number);
    return index;
  };
  if (core) index_of(kNone);
  for (size_t at = 0; at < own.program.size(); ++at) {
    Program::Instruction& instruction = program.instructions[at];
    Program::Operand* target = instruction.operands;
    instruction.op = own.program[at].op;
    for (const auto& [kind, index, number] : own.program[at].operands) {
      if (kind == Operand::kNumber) {
        *target++ = {Program::Operand::kNumber, 0, number};
      } else if (kind == Operand::kTensor || index == 0) {
        *target++ = {Program::Operand::kTensor, index_of(kind == Operand::kTensor ? index : kNone)};
      } else {
        *target++ = {Program::Operand::kResult, uint8_t(index - 1)};
        program.instructions[index - 1].is_kept |= size_t(index) < at;
      }
    }
  }

  const Shape& shape = graph_.shape(step);
  const auto found = std::find_if(numbers.begin(), numbers.end(), [&](int number) {
    return (number == kNone ? core->shape : graph_.shape(number)) == shape;
  });
  const View* whole = found == numbers.end() ? nullptr
                      : *found == kNone      ? &*core
                                             : &view_of(*found);
  const View y = placement_.room(step, whole ? whole->inner_axis() : std::max(shape.rank - 1, 0));
  if (program.length == 1 && program.instructions[0].op == Op::kCopy && whole &&
      numbers.size() == 1 &&
      program.instructions[0].operands[0].kind == Program::Operand::kTensor) {
    copy(*whole, y);
  } else if (!build_compiled_program(step, core, y)) {
    std::vector<View> tensors;
    for (int number : numbers)
      tensors.push_back(number == kNone ? *core : operand_for(number, program, y));
    map(program, y, tensors);
  }
  return y;
}

// A norm with its activation, between images or rows that need no arranging.
bool Builder::build_compiled_program(int step, const std::optional<View>& core, const View& y) {
  const int source = core ? kNone : source_of_map(graph_, step), axis = y.inner_axis();
  const DataType type = y.format.type;
  if ((!core && source == kNone) || is_integer(type) || y.shape.rank < 2 ||
      y.shape[axis] > kMaxAttribute) {
    return false;
  }
  const bool are_images = y.shape.rank == 4 && axis == 1;
  if (are_images && y.shape.elements(1) > kMaxElements / 64) return false;
  // Other programs without constants are chains, which have a kernel of their own.
  const std::vector<int> reads = graph_[step].reads();
  const auto is_constant = [&](int tensor) { return graph_[tensor].is<Constant>(); };
  if ((core || !are_images) && std::none_of(reads.begin(), reads.end(), is_constant)) return false;

  const View& x = core ? *core : view_of(source);
  const int64_t width = y.width(axis);
  const auto serves = [&](const View& view) {
    return view.format == y.format && view.shape == y.shape && has_runs(view, axis, width) &&
           (are_images || even_pitch(view, axis).value_or(INT64_MAX) <= kMaxAttribute);
  };
  if (width % 8 != 0 || (y.spare > 0 && width == y.shape[axis]) || !serves(x) || !serves(y))
    return false;
  const auto finish = match_finish(graph_, step, source, axis, Affine(y.shape[axis]));
  if (!finish || (finish->residual != kNone && !serves(view_of(finish->residual)))) return false;

  const auto images = [&](const View& view) {
    return are_images ? images_of(view, 1, width)
                      : ImageBatch{view.data,
                                   8 * size_of(type),
                                   {y.shape.elements() / y.shape[axis], width, 1, 1, 1},
                                   {*even_pitch(view, axis), 1}};
  };
  const View& residual = finish->residual != kNone ? view_of(finish->residual) : y;
  Epilogue epilogue = float_epilogue(*finish, in_order(y.shape[axis], width));
  for_each_piece({images(x), images(y), images(residual)}, 1, [&](const auto& pieces) {
    epilogue.y = pieces[1];
    if (finish->residual != kNone) epilogue.residual = pieces[2];
    add(Normalization{type, pieces[0], epilogue});
  });
  return true;
}

}  // namespace convpack::plan
