// The words of one step. Each setting is read once, and one that nothing reads is an error.
#pragma once

#include <map>
#include <optional>

#include "kernels/steps/step.h"

namespace convpack::steps {

// Empty text has no parts.
std::vector<std::string_view> split(std::string_view text, char separator);

// Short and printable, for an error's message.
std::string printable(std::string_view text);

int64_t to_integer(std::string_view word);
float to_number(std::string_view word);

class Settings final : public AttributeVisitor {
 public:
  Settings(const std::vector<Step>& earlier, const std::vector<std::string_view>& words);

  bool has(const char* name) const { return unread_.count(name) > 0; }
  void require_all_read() const;

  std::string_view text(const char* name);
  std::vector<std::string_view> list(const char* name, std::optional<int> count);
  int integer(const char* name, int64_t lowest, int64_t highest = kMaxAttribute);
  bool flag(const char* name) { return has(name) && integer(name, 0, 1); }
  float number(const char* name) { return to_number(text(name)); }
  std::vector<int> integers(const char* name, std::optional<int> count, int64_t lowest,
                            int64_t highest = kMaxAttribute);

  template <class Value>
  Value choice(const char* name, std::initializer_list<std::pair<const char*, Value>> choices) {
    return checked_choice<Value>({name, printable(text(name))}, choices);
  }

  int tensor(const char* name) { return tensor_named(text(name)); }
  int constant(const char* name);
  std::vector<SizeOperand> sizes(const char* name, std::optional<int> count);

  int tensor_named(std::string_view word) const;

  void operator()(const char* name, int64_t& value) override { value = to_integer(text(name)); }
  void operator()(const char* name, float& value) override { value = number(name); }
  void operator()(const char* name, std::string& value) override { value = printable(text(name)); }
  void operator()(const char* name, std::vector<int64_t>& values) override;

 private:
  int step_named(std::string_view word, char letter) const;

  const std::vector<Step>& earlier_;
  std::map<std::string_view, std::string_view> unread_;
};

}  // namespace convpack::steps
