// The four float types. The 16-bit ones are storage only: kernels convert at load and store.
#pragma once

#include <cstdint>
#include <type_traits>

namespace torchops {

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type that arithmetic on a stored type is done in.
template <class Stored>
using Compute = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Calls `body.operator()<Stored>()`, where `dtype` is one of the types that compute in T.
template <class T, class Body>
void visit_stored(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<T, double>) {
    body.template operator()<double>();
  } else if (dtype == DType::kFloat16) {
    body.template operator()<Float16>();
  } else if (dtype == DType::kBFloat16) {
    body.template operator()<BFloat16>();
  } else {
    body.template operator()<float>();
  }
}

// Calls `body.operator()<Stored>()` with the C++ type of `dtype`.
template <class Body>
void visit_dtype(DType dtype, Body&& body) {
  if (dtype == DType::kFloat64) {
    visit_stored<double>(dtype, body);
  } else {
    visit_stored<float>(dtype, body);
  }
}

// Calls `body.operator()<T>()` with the type that `dtype` computes in.
template <class Body>
void visit_compute(DType dtype, Body&& body) {
  if (dtype == DType::kFloat64) {
    body.template operator()<double>();
  } else {
    body.template operator()<float>();
  }
}

}  // namespace torchops
