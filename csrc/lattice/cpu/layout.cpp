// Channels move four at a time: as they lie if they are adjacent, and through a 4 x 4 transpose in
// registers if points are. Other strides, and the last few points, move one value at a time.
#include "lattice/cpu/layout.h"

#include "common/cpu/half.h"

namespace torchops::lattice {
namespace {

template <class T>
using Quad = simd::Vec<T, 4>;

// Reads `Lines` channels of `count` points into four columns, as load_columns describes.
template <int Lines, class T, class Stored>
void gather_lines(const Stored* source, int64_t stride, int count, T last, int width,
                  T* __restrict rows) {
  for (int point = 0; point < count; point += 4) {
    Quad<T> block[4] = {{}, {}, {}, simd::broadcast<Quad<T>>(last)};
    for (int line = 0; line < Lines; ++line) {
      block[line] = simd::load<Quad<T>>(source + line * stride + point);
    }
    simd::transpose4(block);
    for (int row = 0; row < 4; ++row) {
      simd::store(rows + (point + row) * width, block[row]);
    }
  }
}

template <int Lines, class T, class Stored>
void scatter_lines(const T* rows, int width, int count, Stored* __restrict target, int64_t stride) {
  for (int point = 0; point < count; point += 4) {
    Quad<T> block[4];
    for (int row = 0; row < 4; ++row) {
      block[row] = simd::load<Quad<T>>(rows + (point + row) * width);
    }
    simd::transpose4(block);
    for (int line = 0; line < Lines; ++line) {
      simd::store(target + line * stride + point, block[line]);
    }
  }
}

// Calls `body.operator()<lines>()` for 0 to 4 lines.
template <int Lines = 4, class Body>
TORCHOPS_INLINE void visit_lines(int lines, Body&& body) {
  if constexpr (Lines == 0) {
    body.template operator()<0>();
  } else if (lines == Lines) {
    body.template operator()<Lines>();
  } else {
    visit_lines<Lines - 1>(lines, body);
  }
}

// Fills four columns with `lines` channels, then zeros, and `last` in the fourth if it is free.
template <class T, class Stored>
void load_columns(const Channels data, const Stored* source, int lines, int count, T last,
                  int width, T* __restrict rows) {
  int point = 0;
  if (data.point_stride == 1 || lines == 0) {
    point = count / 4 * 4;
    visit_lines(lines, [&]<int Lines>() {
      gather_lines<Lines>(source, data.channel_stride, point, last, width, rows);
    });
  } else if (data.channel_stride == 1 && lines == 4) {
    for (; point < count; ++point) {
      simd::store(rows + point * width, simd::load<Quad<T>>(source + point * data.point_stride));
    }
  }
  // A broadcast, such as the gradient of a sum, repeats its first row.
  const int distinct = data.point_stride == 0 && point == 0 ? 1 : count;
  for (int row = point; row < distinct; ++row) {
    simd::store(rows + row * width, Quad<T>{0, 0, 0, last});
  }
  for (int line = 0; line < lines; ++line) {
    for (int row = point; row < distinct; ++row) {
      rows[row * width + line] =
          simd::load_one(source + line * data.channel_stride + row * data.point_stride);
    }
  }
  for (int row = distinct; row < count; ++row) {
    simd::store(rows + row * width, simd::load<Quad<T>>(rows));
  }
}

template <class T, class Stored>
void store_columns(const T* rows, int width, int lines, int count, const Channels data,
                   Stored* __restrict target) {
  int point = 0;
  if (data.point_stride == 1) {
    point = count / 4 * 4;
    visit_lines(lines, [&]<int Lines>() {
      scatter_lines<Lines>(rows, width, point, target, data.channel_stride);
    });
  } else if (data.channel_stride == 1 && lines == 4) {
    for (; point < count; ++point) {
      simd::store(target + point * data.point_stride, simd::load<Quad<T>>(rows + point * width));
    }
  }
  for (int line = 0; line < lines; ++line) {
    for (int row = point; row < count; ++row) {
      simd::store_one(target + line * data.channel_stride + row * data.point_stride,
                      rows[row * width + line]);
    }
  }
}

}  // namespace

template <class T>
void load_rows(const PointRows<T>& source, int64_t batch, int64_t points, const Chunk& chunk,
               int width, T* rows) {
  const Channels& data = source.data;
  visit_stored<T>(data.dtype, [&]<class Stored>() {
    for (int column = 0; column < width; column += 4) {
      const int lines = std::clamp(data.count - column, 0, 4);
      const T last = source.ones && column + 4 == width ? 1 : 0;
      load_columns(data, data.at<const Stored>(batch, lines ? column : 0, chunk.begin), lines,
                   chunk.count, last, width, rows + column);
    }
  });
  for (int point = 0; source.last && point < chunk.count; ++point) {
    rows[point * width + width - 1] = source.last[batch * points + chunk.begin + point];
  }
}

template <class T>
void store_rows(const T* rows, int width, const Chunk& chunk, int64_t batch,
                const Channels& target) {
  visit_stored<T>(target.dtype, [&]<class Stored>() {
    for (int column = 0; column < target.count; column += 4) {
      store_columns(rows + column, width, std::min(target.count - column, 4), chunk.count, target,
                    target.at<Stored>(batch, column, chunk.begin));
    }
  });
}

template void load_rows(const PointRows<float>&, int64_t, int64_t, const Chunk&, int, float*);
template void load_rows(const PointRows<double>&, int64_t, int64_t, const Chunk&, int, double*);
template void store_rows(const float*, int, const Chunk&, int64_t, const Channels&);
template void store_rows(const double*, int, const Chunk&, int64_t, const Channels&);

}  // namespace torchops::lattice
