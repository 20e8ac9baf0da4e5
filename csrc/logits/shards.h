// How the ranks of a sharded loss agree without a wait for the host. Each writes a report of one
// fixed size, and all gather them. A kernel then finds this rank's place among the classes, and
// stops every rank if the reports differ, before a collective whose size depends on them.
#pragma once

#include "logits/kernels.h"

namespace torchops::logits {

// What a rank's labels are compared by. Ignored ones count only in the checksum.
struct LabelSummary {
  int64_t lowest = 0;
  int64_t highest = 0;
  uint64_t checksum = 0;

  TORCHOPS_INLINE void add(const Labels& labels, int64_t row) {
    const int64_t label = labels[row];
    // Multiply and shift, as in Fibonacci hashing, so that the order matters.
    constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
    const uint64_t mixed = (label + row * kGolden) * kGolden;
    checksum += (mixed ^ mixed >> 29) * kGolden;
    if (label == labels.ignored) return;
    lowest = label < lowest ? label : lowest;
    highest = label > highest ? label : highest;
  }
};

constexpr int64_t kNoWeight = -1;

// torchops/logits/_ranks.py reads it in this order.
struct Report {
  int64_t mistake;  // Negative for none.
  int64_t digest;   // Of all that must be the same on every rank, but the labels.
  int64_t classes;
  int64_t weights;  // The length of the class weights, or kNoWeight.
  LabelSummary labels;
  char text[1024];  // For an error's message: the mistake, or what the digest covers.
};

// Copies `known` to `report`, with a summary of the labels.
void write_report(const Report& known, Labels labels, int64_t rows, Report* report);

struct Place {
  int64_t first_class;
  int64_t all_classes;
  bool is_agreed;
};

// Turns arguments that cover all classes into this rank's own.
struct Placing {
  const Report* reports;
  int ranks;
  int rank;
  Labels labels;
  int64_t rows;  // 0 for probabilities.
  Source weight;
  int64_t weights;
  int64_t classes;

  int64_t* own_labels;  // A class of the shard, kIgnored or kElsewhere.
  void* own_weight;
  int64_t* all_classes;

  TORCHOPS_INLINE Place locate() const {
    Place place{0, 0, reports[rank].classes == classes && reports[rank].weights == weights};
    for (int other = 0; other < ranks; ++other) {
      if (other == rank) place.first_class = place.all_classes;
      place.all_classes += reports[other].classes;
    }
    for (int other = 0; other < ranks; ++other) {
      const Report& report = reports[other];
      const bool weights_fit = report.weights == kNoWeight || report.weights == report.classes ||
                               report.weights == place.all_classes;
      place.is_agreed &= report.mistake < 0 && report.digest == reports->digest &&
                         report.labels.checksum == reports->labels.checksum && weights_fit &&
                         report.classes >= 0 && report.labels.lowest >= 0 &&
                         report.labels.highest < place.all_classes;
    }
    return place;
  }

  TORCHOPS_INLINE int64_t steps() const { return rows > classes ? rows : classes + 1; }

  // Fills one index of each result.
  template <class T>
  TORCHOPS_INLINE void step(const Place& place, int64_t index) const {
    if (index == 0) *all_classes = place.all_classes;
    if (index < rows) {
      const int64_t label = labels[index];
      const bool is_here = label >= place.first_class && label < place.first_class + classes;
      own_labels[index] = label == labels.ignored ? kIgnored
                          : is_here               ? label - place.first_class
                                                  : kElsewhere;
    }
    if (index < classes && weights != kNoWeight) {
      const int64_t first = weights == classes ? 0 : place.first_class;
      static_cast<T*>(own_weight)[index] = weight.as<T>()[first + index];
    }
  }
};

// If the reports differ or a label is out of range, it throws std::invalid_argument on the CPU and
// fails a device-side assertion on CUDA.
void place_shard(const Placing& placing);

}  // namespace torchops::logits
