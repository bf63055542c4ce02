// Attributes that know their names, so that visitors and error messages spell them alike.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "kernels/problem/require.h"

namespace convpack {

// The owner of some attributes names each once, to one of these, which may fill it in or list it.
class AttributeVisitor {
 public:
  virtual ~AttributeVisitor() = default;
  virtual void operator()(const char* name, int64_t& value) = 0;
  virtual void operator()(const char* name, float& value) = 0;
  virtual void operator()(const char* name, std::string& value) = 0;
  virtual void operator()(const char* name, std::vector<int64_t>& values) = 0;
};

// Far above any real model, and low enough that sums and products of attributes cannot overflow.
constexpr int64_t kMaxAttribute = 1 << 20;

template <class Value>
struct Attribute {
  const char* name;
  Value value{};
};

using IntAttribute = Attribute<int64_t>;
using IntsAttribute = Attribute<std::vector<int64_t>>;
using FloatAttribute = Attribute<float>;
using StringAttribute = Attribute<std::string>;

template <class... Attributes>
void visit_each(AttributeVisitor& visit, Attributes&... attributes) {
  (visit(attributes.name, attributes.value), ...);
}

inline int checked(const IntAttribute& attribute, int64_t lowest, int64_t highest = kMaxAttribute) {
  require(attribute.value >= lowest && attribute.value <= highest, "attribute '", attribute.name,
          "' holds ", attribute.value, ", but must be from ", lowest, " to ", highest);
  return static_cast<int>(attribute.value);
}

// A count of channels that fills whole runs of 16 bytes.
inline int checked_runs(const IntAttribute& attribute, int64_t highest = kMaxAttribute) {
  require(attribute.value % 8 == 0, "attribute '", attribute.name, "' holds ", attribute.value,
          ", but must be a multiple of 8");
  return checked(attribute, 8, highest);
}

inline bool checked_flag(const IntAttribute& attribute) { return checked(attribute, 0, 1); }

inline std::vector<int> checked(const IntsAttribute& attribute, size_t count, int64_t lowest) {
  require(attribute.value.size() == count, "attribute '", attribute.name, "' has ",
          attribute.value.size(), " values, but needs ", count);
  std::vector<int> values;
  for (int64_t value : attribute.value) values.push_back(checked({attribute.name, value}, lowest));
  return values;
}

template <class Value>
Value checked_choice(const StringAttribute& attribute,
                     std::initializer_list<std::pair<const char*, Value>> choices) {
  std::string known;
  for (const auto& [spelling, value] : choices) {
    if (attribute.value == spelling) return value;
    known += (known.empty() ? "" : ", ") + std::string(spelling);
  }
  refuse("attribute '", attribute.name, "' is '", attribute.value, "', but must be one of ", known);
}

}  // namespace convpack
