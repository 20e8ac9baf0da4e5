// The grid terms' messages, for an update to add.
#pragma once

#include "common/runtime.h"
#include "crf/mean_field.h"

namespace torchops::crf {

template <class T>
class GridMessages {
 public:
  explicit GridMessages(const MeanField<T>& problem);

  // Writes their sum to the output, which may hold `probabilities` until then.
  void collect(const T* probabilities) const;

 private:
  const MeanField<T>& problem_;
  std::vector<Buffer<T>> filtered_;
};

}  // namespace torchops::crf
