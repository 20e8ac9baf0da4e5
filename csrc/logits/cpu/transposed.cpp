#include "logits/cpu/transposed.h"

namespace torchops::logits {

template <class T>
TransposedSpan<T>::TransposedSpan(const Spans& spans)
    : spans_(spans), classes_(spans.geometry().classes) {
  // Transposes move whole squares; an odd pitch spreads the groups over the sets of the cache.
  pitch_ = spans.in_planes() ? classes_ | 1 : round_up(classes_, kLanes<T>);
  const int64_t groups = ceil_div(spans.max_rows(), kLanes<T>);
  const int64_t flat_vectors = spans.in_planes() ? 0 : groups * classes_ + 1;
  memory_ = Buffer<Native<T>>(groups * pitch_ + flat_vectors);
  groups_ = memory_.data();
  flat_ = reinterpret_cast<T*>(groups_ + groups * pitch_);
}

template <class T>
void TransposedSpan<T>::load(Source source, int64_t span_index) {
  const Geometry geometry = spans_.geometry();
  const Span span = spans_[span_index];
  visit_stored<T>(source.dtype, [&]<class Stored>() {
    const auto* const array = static_cast<const Stored*>(source.data);
    const Stored* const first = array + geometry.start(span.first);
    const int64_t next_row = span.first + span.count;
    const int64_t run = spans_.in_planes() ? spans_.max_rows() : int64_t{span.count} * classes_;
    next_ = {reinterpret_cast<uintptr_t>(array) + geometry.start(next_row) * sizeof(Stored),
             run * sizeof(Stored), geometry.inner * sizeof(Stored), 0,
             int64_t{classes_} * kLanes<T> * sizeof(Stored)};
    if (!spans_.in_planes()) {
      T* const flat = flat_;
      for_each_vector<T>(0, span.count * geometry.classes, [&](auto place) TORCHOPS_LOOP_BODY {
        simd::store(flat + place.index, place.load(first));
      });
      return;
    }
    const int64_t pitch = pitch_;
    for (int c = 0; c < geometry.classes; ++c) {
      const Stored* const run = first + c * geometry.inner;
      Native<T>* target = groups_ + c;
      for_each_vector<T>(0, span.count, [&](auto place) TORCHOPS_LOOP_BODY {
        *target = place.load(run);
        target += pitch;
      });
    }
  });
  if (!spans_.in_planes()) load_flat(span);
}

template <class T>
void TransposedSpan<T>::store(Sink sink, int64_t span_index) {
  const Geometry geometry = spans_.geometry();
  const Span span = spans_[span_index];
  if (!spans_.in_planes()) store_flat(span);
  visit_stored<T>(sink.dtype, [&]<class Stored>() {
    Stored* const first = static_cast<Stored*>(sink.data) + geometry.start(span.first);
    if (!spans_.in_planes()) {
      const T* const flat = flat_;
      write_run(first, span.count * geometry.classes, spans_.streams(),
                [&](auto place) TORCHOPS_LOOP_BODY { place.write(first, place.load(flat)); });
      return;
    }
    const int64_t pitch = pitch_;
    for (int c = 0; c < geometry.classes; ++c) {
      Stored* const run = first + c * geometry.inner;
      const Native<T>* source = groups_ + c;
      // A group is one vector, so a run cannot start with a partial one.
      const bool streams = spans_.streams() && reinterpret_cast<uintptr_t>(run) % kCacheLine == 0;
      write_run(run, span.count, streams, [&](auto place) TORCHOPS_LOOP_BODY {
        place.write(run, *source);
        source += pitch;
      });
    }
  });
}

template <class T>
void TransposedSpan<T>::load_flat(Span span) {
  using V = Native<T>;
  const Geometry geometry = spans_.geometry();
  const int classes = classes_;
  const int groups = ceil_div(span.count, kLanes<T>);
  if (geometry.inner > 1) {
    std::fill_n(groups_ + (groups - 1) * pitch_, classes, V{});
    for (int row = 0; row < span.count; ++row) {
      const T* const source = flat_ + geometry.start(row);
      V* const target = groups_ + row / kLanes<T> * pitch_;
      for (int c = 0; c < classes; ++c) {
        target[c][row % kLanes<T>] = source[c * geometry.inner];
      }
    }
    return;
  }
  std::fill(flat_ + span.count * classes, flat_ + (groups * classes + 1) * kLanes<T>, T(0));
  for (int group = 0; group < groups; ++group) {
    const T* const rows = flat_ + group * kLanes<T> * classes;
    V* const target = groups_ + group * pitch_;
    for (int first = 0; first < classes; first += kLanes<T>) {
      V square[kLanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = simd::load<V>(rows + i * classes + first);
      }
      simd::transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        target[first + i] = square[i];
      }
    }
  }
}

template <class T>
void TransposedSpan<T>::store_flat(Span span) {
  using V = Native<T>;
  const Geometry geometry = spans_.geometry();
  const int classes = classes_;
  if (geometry.inner > 1) {
    for (int row = 0; row < span.count; ++row) {
      T* const target = flat_ + geometry.start(row);
      const V* const source = groups_ + row / kLanes<T> * pitch_;
      for (int c = 0; c < classes; ++c) {
        target[c * geometry.inner] = source[c][row % kLanes<T>];
      }
    }
    return;
  }
  for (int group = 0; group * kLanes<T> < span.count; ++group) {
    T* const rows = flat_ + group * kLanes<T> * classes;
    const V* const source = groups_ + group * pitch_;
    // The last square goes first: it spills into the start of each next row, which is written
    // later.
    for (int first = pitch_ - kLanes<T>; first >= 0; first -= kLanes<T>) {
      V square[kLanes<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = source[first + i];
      }
      simd::transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<T>; ++i) {
        simd::store(rows + i * classes + first, square[i]);
      }
    }
  }
}

template class TransposedSpan<float>;
template class TransposedSpan<double>;

}  // namespace torchops::logits
