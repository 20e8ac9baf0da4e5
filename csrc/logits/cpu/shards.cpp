#include "logits/shards.h"

#include <stdexcept>

namespace torchops::logits {

void write_report(const Report& known, Labels labels, int64_t rows, Report* report) {
  *report = known;
  for (int64_t row = 0; row < rows; ++row) {
    report->labels.add(labels, row);
  }
}

void place_shard(const Placing& placing) {
  const Place place = placing.locate();
  if (!place.is_agreed) throw std::invalid_argument("the ranks' calls or labels do not fit");
  visit_compute(placing.weight.dtype, [&]<class T>() {
    for (int64_t index = 0; index < placing.steps(); ++index) {
      placing.step<T>(place, index);
    }
  });
}

}  // namespace torchops::logits
