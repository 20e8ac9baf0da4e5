// The grid terms' messages, for an update to add.
#pragma once

#include "common/runtime.h"
#include "crf/cuda/update.h"

namespace torchops::crf {

template <class T>
class GridMessages {
 public:
  explicit GridMessages(const MeanField<T>& problem);

  // Filters `step.planes`. The step's update is left one term that has no matrix. The sum of the
  // others' messages goes to the output, which may hold those planes until then.
  void send(Update<T>& step) const;

 private:
  const MeanField<T>& problem_;
  std::vector<Buffer<T>> filtered_;
};

}  // namespace torchops::crf
