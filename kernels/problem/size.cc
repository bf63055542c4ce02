#include "kernels/problem/size.h"

#include <algorithm>

#include "kernels/problem/require.h"

namespace convpack {

Size Size::combine(SizeOp op, Size a, Size b) {
  require(op != SizeOp::kFloorDiv || !b.is(0), "a size is divided by zero");
  if (!a.is_known() || !b.is_known()) {
    // Steps that change nothing are left out, so that the runtime can see which sizes are equal.
    const bool scales = op == SizeOp::kMul || op == SizeOp::kFloorDiv;
    if (scales ? b.is(1) : (op == SizeOp::kAdd || op == SizeOp::kSub) && b.is(0)) return a;
    if ((op == SizeOp::kMul && a.is(1)) || (op == SizeOp::kAdd && a.is(0))) return b;
    if (op == SizeOp::kMul && (a.is(0) || b.is(0))) return 0;
    SizeAlgebra& algebra = *(a.is_known() ? b : a).algebra_;
    return {algebra, algebra.combine(op, a.symbol(algebra), b.symbol(algebra))};
  }
  const int64_t x = a.value_, y = b.value_;
  int64_t result = 0;
  bool overflows = false;
  if (op == SizeOp::kAdd) overflows = __builtin_add_overflow(x, y, &result);
  if (op == SizeOp::kSub) overflows = __builtin_sub_overflow(x, y, &result);
  if (op == SizeOp::kMul) overflows = __builtin_mul_overflow(x, y, &result);
  if (op == SizeOp::kMin) result = std::min(x, y);
  if (op == SizeOp::kMax) result = std::max(x, y);
  if (op == SizeOp::kLess) result = x < y;
  if (op == SizeOp::kFloorDiv) {
    overflows = x == INT64_MIN && y == -1;
    if (!overflows) result = x / y - (x % y != 0 && (x < 0) != (y < 0));
  }
  require(!overflows, "a size overflows 64 bits");
  return result;
}

std::ostream& operator<<(std::ostream& out, const SymbolicShape& shape) {
  out << '[';
  for (const Size& size : shape) {
    if (&size != shape.data()) out << ", ";
    size.is_known() ? out << size.value() : out << '?';
  }
  return out << ']';
}

}  // namespace convpack
