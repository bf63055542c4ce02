#include <vector>

#include "kernels/problem/any_type.h"
#include "kernels/reference/kernels.h"

namespace convpack::reference {
namespace {

using Row = std::vector<float>;

template <class T>
std::vector<Row> read(const Matrices& matrices, Stack::Position position, int rows, int columns) {
  std::vector<Row> result;
  for (int row = 0; row < rows; ++row) {
    const T* first = position.row<const T>(matrices, row);
    result.emplace_back(first, first + columns);
  }
  return result;
}

float dot(const Row& a, const Row& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

void write(Row values, DataType type, const Matrices& y, Stack::Position position, int row) {
  values.resize(round_up<size_t>(values.size(), 8));
  with_float_type(type, [&](auto element) {
    using T = decltype(element);
    T* target = position.row<T>(y, row);
    for (float value : values) *target++ = T(value);
  });
}

template <class T>
Row scores_of(const Attention& a, Stack::Position position, int query, const Row& q,
              const std::vector<Row>& k) {
  Row scores;
  for (int key = 0; key < a.keys; ++key) {
    float score = dot(q, k[key]) * a.scale;
    if (a.bias.data != nullptr) {
      score += a.bias_type == a.type ? float(position.row<const T>(a.bias, query)[key])
                                     : position.row<const float>(a.bias, query)[key];
    }
    if (a.mask.data != nullptr &&
        !position.row<const uint8_t>(a.mask, query)[int64_t{key} * a.mask.column_stride]) {
      score = a.fill;
    }
    scores.push_back(a.is_causal && key > query ? -INFINITY : score);
  }
  return scores;
}

Row weighted(const Attention& a, const Row& scores, const std::vector<Row>& v) {
  float top = -INFINITY;
  for (float score : scores) top = larger(top, score);
  std::vector<double> sums(a.columns);
  double total = 0;
  for (int key = 0; key < a.keys; ++key) {
    const double weight = std::exp(scores[key] - top);
    total += weight;
    for (int column = 0; column < a.columns; ++column) sums[column] += weight * v[key][column];
  }
  Row result;
  for (double sum : sums) result.push_back(a.turns_nan_to_zero && !(total > 0) ? 0 : sum / total);
  return result;
}

}  // namespace

void run(const Multiplication& m) {
  with_float_type(m.type, [&](auto element) {
    using T = decltype(element);
    for (int index = 0; index < m.stack.count; ++index) {
      const Stack::Position position = m.stack.at(index);
      const auto a = read<T>(m.a, position, m.rows, m.depth),
                 b = read<T>(m.b, position, m.columns, m.depth);
      for (int row = 0; row < m.rows; ++row) {
        Row values;
        for (const Row& column : b) values.push_back(m.scale * dot(a[row], column));
        write(values, m.y_type, m.y, position, row);
      }
    }
  });
}

void run(const Attention& a) {
  with_float_type(a.type, [&](auto element) {
    using T = decltype(element);
    for (int index = 0; index < a.stack.count; ++index) {
      const Stack::Position position = a.stack.at(index);
      const auto q = read<T>(a.q, position, a.queries, a.depth),
                 k = read<T>(a.k, position, a.keys, a.depth),
                 v = read<T>(a.v, position, a.keys, a.columns);
      for (int query = 0; query < a.queries; ++query) {
        write(weighted(a, scores_of<T>(a, position, query, q[query], k), v), a.type, a.y, position,
              query);
      }
    }
  });
}

}  // namespace convpack::reference
