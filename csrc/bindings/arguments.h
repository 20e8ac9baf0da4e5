// Reads an operator's flat arguments back into the named values that Python declared.
#pragma once

#include <torch/csrc/stable/library.h>

#include <concepts>
#include <stdexcept>
#include <string>
#include <tuple>

namespace torchops {

template <class T>
T taken(StableIValue value) {
  return torch::stable::detail::to<T>(value);
}

// torch's own conversion leaks a copy of the string.
template <>
inline std::string taken(StableIValue value) {
  const auto handle = taken<StringHandle>(value);
  const char* text = "";
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &text));
  const std::string result = text;
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return result;
}

struct Stack {
  StableIValue* next;
  StableIValue* end;
};

// A named value derives from this, and gives each field `= next<Type>()`, in Python's order.
struct Named {
  Stack& stack;

  template <class T>
  T next() {
    if constexpr (std::derived_from<T, Named>) {
      return T{{stack}};
    } else {
      if (stack.next == stack.end) throw std::logic_error("the schema has too few arguments");
      return taken<T>(*stack.next++);
    }
  }
};

template <class Results, class Inputs>
Inputs inputs_of(Results (*)(Inputs&));

// `Kernel` takes one named value, and returns a tensor or a tuple of them.
template <auto Kernel>
void boxed(StableIValue* values, uint64_t count, uint64_t result_count) {
  Stack stack{values, values + count};
  auto inputs = Named{stack}.next<decltype(inputs_of(Kernel))>();
  if (stack.next != stack.end) throw std::logic_error("the schema has too many arguments");
  std::apply(
      [&](const auto&... results) {
        if (sizeof...(results) != result_count)
          throw std::logic_error("the schema's results differ");
        ((*values++ = torch::stable::detail::from(results)), ...);
      },
      std::tuple(Kernel(inputs)));
}

}  // namespace torchops
