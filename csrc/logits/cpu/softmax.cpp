// Softmax and log-softmax. A row comes from memory once; later passes find it in a cache, and the
// pass that computes most fetches the next row meanwhile.
#include "logits/cpu/transposed.h"

namespace torchops::logits {
namespace {

// A row whose sums are known, to be written in pieces.
template <class In, class Out, class T = Compute<In>>
struct FinishedRow {
  const In* input = nullptr;
  const T* exponentials = nullptr;  // Null for the log-softmax.
  Out* output = nullptr;
  int classes = 0;
  Native<T> max{};
  Native<T> normaliser{};
  int written = 0;

  // Writes at least the first `count` classes, and stops at the end of a cache line.
  TORCHOPS_INLINE void write_up_to(int count, bool streams) {
    const int to_line_end =
        -(reinterpret_cast<uintptr_t>(output) + count * sizeof(Out)) % kCacheLine / sizeof(Out);
    const int size = std::min(count + to_line_end, classes) - written;
    if (size <= 0) return;
    const FinishedRow row = *this;
    Out* const piece = output + written;
    write_run(piece, size, streams, [&](auto place) TORCHOPS_LOOP_BODY {
      place.write(piece, row.exponentials
                             ? place.load(row.exponentials + row.written) * row.normaliser
                             : (place.load(row.input + row.written) - row.max) - row.normaliser);
    });
    written += size;
  }
};

// Each row is written piece by piece during the next one's exponentials, just ahead of their taking
// its place in the buffer, so that reading, computing and writing all overlap.
template <class In, class Out, class T = Compute<In>>
void softmax_rows(const In* input, Out* output, int64_t rows, int classes, bool log, bool streams) {
  using V = Native<T>;
  const Buffer<T> buffer(log ? 0 : classes + kLanes<T>);
  T* const exponentials = log ? nullptr : buffer.data();
  const int ahead = std::max(classes, kLookAhead<In>);
  FinishedRow<In, Out> previous;
  for (int64_t row = 0; row < rows; ++row, input += classes, output += classes) {
    const V max = simd::fold_max(
        max_of_run<T>(0, classes, broadcast<V>(kLowest<T>),
                      [&](auto place) TORCHOPS_LOOP_BODY { return place.load(input); }));
    V sum{};
    for (int first = 0; first < classes; first += kBlock) {
      const int last = std::min(first + kBlock, classes);
      previous.write_up_to(last, streams);
      sum += sum_of_run<T>(first, last, [&](auto place) TORCHOPS_LOOP_BODY {
        prefetch(input + place.index, ahead);
        const V exponential = Math::exp(place.load(input) - max);
        if (!log) simd::store(exponentials + place.index, exponential);
        return exponential;
      });
    }
    sum = simd::fold_sum(sum);
    previous = {input, exponentials, output, classes, max, log ? Math::log(sum) : 1 / sum};
  }
  previous.write_up_to(classes, streams);
}

template <class V>
void softmax_group(V* values, int classes, bool log) {
  V max = broadcast<V>(kLowest<simd::Element<V>>);
  for (int c = 0; c < classes; ++c) {
    max = larger(values[c], max);
  }
  const V sum = sum_over_classes(classes, [&](int c) TORCHOPS_LOOP_BODY {
    const V shifted = values[c] - max;
    const V exponential = Math::exp(shifted);
    values[c] = log ? shifted : exponential;
    return exponential;
  });
  const V normaliser = log ? Math::log(sum) : 1 / sum;
  for (int c = 0; c < classes; ++c) {
    values[c] = log ? values[c] - normaliser : values[c] * normaliser;
  }
}

template <class Stored>
void softmax_backward_row(const Stored* output, const Stored* upstream, Stored* gradient,
                          int classes, bool log, bool streams) {
  using T = Compute<Stored>;
  const auto sum = simd::fold_sum(sum_of_run<T>(0, classes, [&](auto place) TORCHOPS_LOOP_BODY {
    return log ? place.load(upstream) : place.load(upstream) * place.load(output);
  }));
  const int ahead = std::max(classes, kLookAhead<Stored>);
  write_run(gradient, classes, streams, [&](auto place) TORCHOPS_LOOP_BODY {
    prefetch(output + place.index, ahead);
    prefetch(upstream + place.index, ahead);
    place.write(gradient,
                softmax_gradient<Math>(place.load(output), place.load(upstream), sum, log));
  });
}

// A span in planes, each class of which is a run of `rows`. There is too little arithmetic here to
// hide the copies of a transpose, so the runs are read where they lie. The next span starts `ahead`
// later.
template <class Stored>
void softmax_backward_span(const Spans& spans, const Stored* output, const Stored* upstream,
                           Stored* gradient, int rows, int64_t ahead, bool log) {
  using T = Compute<Stored>;
  const Geometry geometry = spans.geometry();
  alignas(kCacheLine) T sums[kMaxSpanRows];
  alignas(kCacheLine) T block_sums[kMaxSpanRows];
  std::fill_n(sums, rows, T(0));
  for (int first = 0; first < geometry.classes; first += kTermsPerBlock) {
    std::fill_n(block_sums, round_up(rows, kLanes<T>), T(0));
    for (int c = first; c < std::min(first + kTermsPerBlock, geometry.classes); ++c) {
      const int64_t plane = c * geometry.inner;
      for_each_vector<T>(0, rows, [&](auto place) TORCHOPS_LOOP_BODY {
        const Native<T> term = place.load(upstream + plane);
        const Whole<T> whole{place.index};
        whole.store(block_sums,
                    whole.load(block_sums) + (log ? term : term * place.load(output + plane)));
      });
    }
    std::transform(sums, sums + rows, block_sums, sums, std::plus<T>());
  }
  for (int c = 0; c < geometry.classes; ++c) {
    const int64_t plane = c * geometry.inner;
    write_run(gradient + plane, rows, spans.streams(), [&](auto place) TORCHOPS_LOOP_BODY {
      prefetch(output + plane + place.index, ahead);
      prefetch(upstream + plane + place.index, ahead);
      place.write(gradient + plane,
                  softmax_gradient<Math>(place.load(output + plane), place.load(upstream + plane),
                                         place.load(sums), log));
    });
  }
}

// Leaves the gradient in `upstream`.
template <class V>
void softmax_backward_group(const V* output, V* upstream, int classes, bool log) {
  const V sum = sum_over_classes(classes, [&](int c) TORCHOPS_LOOP_BODY {
    return log ? upstream[c] : upstream[c] * output[c];
  });
  for (int c = 0; c < classes; ++c) {
    upstream[c] = softmax_gradient<Math>(output[c], upstream[c], sum, log);
  }
}

template <class T>
void softmax_transposed(const Spans& spans, bool log, Source input, Sink output) {
  spans.in_parallel([&](int64_t begin, int64_t end) {
    TransposedSpan<T> transposed(spans);
    for (int64_t span = begin; span < end; ++span) {
      transposed.load(input, span);
      for (int row = 0, rows = spans[span].count; row < rows; row += kLanes<T>) {
        softmax_group(transposed.group(row), spans.geometry().classes, log);
      }
      transposed.store(output, span);
    }
  });
}

template <class Stored>
void softmax_backward_rows(const Spans& spans, bool log, const Stored* output,
                           const Stored* upstream, Stored* gradient) {
  const int classes = spans.geometry().classes;
  spans.rows_in_parallel([&](int64_t start, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row, start += classes) {
      softmax_backward_row(output + start, upstream + start, gradient + start, classes, log,
                           spans.streams());
    }
  });
}

template <class Stored>
void softmax_backward_planes(const Spans& spans, bool log, const Stored* output,
                             const Stored* upstream, Stored* gradient) {
  spans.in_parallel([&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Span span = spans[index];
      const int64_t start = spans.geometry().start(span.first);
      const int64_t ahead = spans.geometry().start(span.first + span.count) - start;
      softmax_backward_span(spans, output + start, upstream + start, gradient + start, span.count,
                            ahead, log);
    }
  });
}

template <class T>
void softmax_backward_transposed(const Spans& spans, bool log, Source output, Source upstream,
                                 Sink gradient) {
  spans.in_parallel([&](int64_t begin, int64_t end) {
    TransposedSpan<T> outputs(spans);
    TransposedSpan<T> gradients(spans);
    for (int64_t span = begin; span < end; ++span) {
      outputs.load(output, span);
      gradients.load(upstream, span);
      for (int row = 0, rows = spans[span].count; row < rows; row += kLanes<T>) {
        softmax_backward_group(outputs.group(row), gradients.group(row), spans.geometry().classes,
                               log);
      }
      gradients.store(gradient, span);
    }
  });
}

}  // namespace

void softmax(const Geometry& geometry, bool log, Source input, Sink output) {
  const Spans spans(geometry, input.dtype, /*least_vectors=*/2);
  if (spans.along_rows()) {
    visit_dtype_pair(input.dtype, output.dtype, [&]<class In, class Out>() {
      spans.rows_in_parallel([&](int64_t start, int64_t rows) {
        softmax_rows(input.as<In>() + start, output.as<Out>() + start, rows, geometry.classes, log,
                     spans.streams());
      });
    });
  } else {
    visit_compute(input.dtype,
                  [&]<class T>() { softmax_transposed<T>(spans, log, input, output); });
  }
}

void softmax_backward(const Geometry& geometry, bool log, Source output, Source upstream,
                      Sink gradient) {
  const Spans spans(geometry, output.dtype, /*least_vectors=*/1,
                    /*least_planar_rows=*/kMaxSpanRows);
  if (spans.along_rows() || spans.in_planes()) {
    visit_dtype(output.dtype, [&]<class Stored>() {
      const auto kernel =
          spans.along_rows() ? softmax_backward_rows<Stored> : softmax_backward_planes<Stored>;
      kernel(spans, log, output.as<Stored>(), upstream.as<Stored>(), gradient.as<Stored>());
    });
  } else {
    visit_compute(output.dtype, [&]<class T>() {
      softmax_backward_transposed<T>(spans, log, output, upstream, gradient);
    });
  }
}

}  // namespace torchops::logits
