#include "kernels/steps/settings.h"

#include <charconv>

namespace convpack::steps {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; !text.empty() && start <= text.size();) {
    parts.push_back(text.substr(start, text.find(separator, start) - start));
    start += parts.back().size() + 1;
  }
  return parts;
}

std::string printable(std::string_view text) {
  std::string result(text.substr(0, 40));
  for (char& letter : result) letter = letter >= ' ' && letter <= '~' ? letter : '?';
  return result;
}

int64_t to_integer(std::string_view word) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  if (error != std::errc() || end != word.end())
    refuse("'", printable(word), "' is not an integer");
  return value;
}

// By way of fp64, as Python reads it.
float to_number(std::string_view word) {
  double value = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  if (error != std::errc() || end != word.end()) refuse("'", printable(word), "' is not a number");
  return value;
}

Settings::Settings(const std::vector<Step>& earlier, const std::vector<std::string_view>& words)
    : earlier_(earlier) {
  for (std::string_view word : words) {
    const size_t sign = word.find('=');
    if (sign == word.npos || !unread_.emplace(word.substr(0, sign), word.substr(sign + 1)).second)
      refuse("'", printable(word), "' is not a setting, or repeats one");
  }
}

void Settings::require_all_read() const {
  if (!unread_.empty()) refuse("it has no setting '", printable(unread_.begin()->first), "'");
}

std::string_view Settings::text(const char* name) {
  auto found = unread_.extract(name);
  require(!found.empty(), "setting '", name, "' is missing");
  return found.mapped();
}

int Settings::integer(const char* name, int64_t lowest, int64_t highest) {
  return checked({name, to_integer(text(name))}, lowest, highest);
}

std::vector<std::string_view> Settings::list(const char* name, std::optional<int> count) {
  auto items = split(text(name), ',');
  require(!count || items.size() == size_t(*count), "setting '", name, "' has ", items.size(),
          " values, but needs ", count.value_or(0));
  return items;
}

std::vector<int> Settings::integers(const char* name, std::optional<int> count, int64_t lowest,
                                    int64_t highest) {
  std::vector<int> values;
  for (std::string_view item : list(name, count))
    values.push_back(checked({name, to_integer(item)}, lowest, highest));
  return values;
}

void Settings::operator()(const char* name, std::vector<int64_t>& values) {
  for (std::string_view item : list(name, std::nullopt)) values.push_back(to_integer(item));
}

int Settings::step_named(std::string_view word, char letter) const {
  const int64_t number = word.size() > 1 && word[0] == letter ? to_integer(word.substr(1)) : -1;
  if (number < 0 || number >= int64_t(earlier_.size()) || earlier_[number].is<Output>() ||
      earlier_[number].is_size() != (letter == 's')) {
    refuse("'", printable(word), "' is not an earlier ", letter == 's' ? "size" : "tensor");
  }
  return number;
}

int Settings::tensor_named(std::string_view word) const {
  const int number = step_named(word, 't');
  require(!earlier_[number].is<Constant>() || !is_integer(earlier_[number].format.type), "t",
          number, " is a constant of integers, which serve only as weights");
  return number;
}

int Settings::constant(const char* name) {
  const int number = step_named(text(name), 't');
  require(earlier_[number].is<Constant>(), "setting '", name, "' is not a constant");
  return number;
}

std::vector<SizeOperand> Settings::sizes(const char* name, std::optional<int> count) {
  std::vector<SizeOperand> values;
  for (std::string_view item : list(name, count)) {
    values.push_back(item.substr(0, 1) == "s" ? SizeOperand{step_named(item, 's')}
                                              : SizeOperand{kNone, to_integer(item)});
  }
  return values;
}

}  // namespace convpack::steps
