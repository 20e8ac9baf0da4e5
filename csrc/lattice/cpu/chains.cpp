#include "lattice/cpu/chains.h"

#include <vector>

namespace torchops::lattice {
namespace {

constexpr int64_t kStartsPerTask = 4096;
// How many chains ahead the second vertex is fetched.
constexpr int kAhead = 8;

// The chains that start in [begin, end).
std::vector<int32_t> follow(const int32_t* next, const uint8_t* has_previous, int32_t begin,
                            int32_t end) {
  int32_t starts[kStartsPerTask + 1];
  int count = 0;
  for (int32_t vertex = begin; vertex < end; ++vertex) {
    starts[count] = vertex;
    count += (next[vertex] != 0) & !has_previous[vertex];
  }
  std::vector<int32_t> links;
  links.reserve(4 * count);
  for (int index = 0; index < count; ++index) {
    __builtin_prefetch(next + next[starts[std::min(index + kAhead, count - 1)]]);
    int32_t vertex = starts[index];
    for (; next[vertex] != 0; vertex = next[vertex]) {
      links.push_back(vertex);
    }
    links.push_back(vertex | ~kVertexBits);
  }
  return links;
}

}  // namespace

void list_chains(const Topology& topology, const uint8_t* has_previous) {
  const int axes = topology.dims + 1;
  const int64_t rows = topology.vertices + 1;
  const int64_t blocks = ceil_div(rows, kStartsPerTask);
  std::vector<std::vector<int32_t>> found(blocks * axes);
  parallel_tasks(blocks * axes, [&](int64_t task) {
    const int axis = task % axes;
    const int64_t begin = task / axes * kStartsPerTask;
    found[task] = follow(topology.next_along(axis), has_previous + axis * rows, begin,
                         std::min(begin + kStartsPerTask, rows));
  });
  parallel_tasks(axes, [&](int64_t axis) {
    int32_t* const list = topology.previous_along(axis);
    int32_t* end = list + 1;
    for (int64_t block = 0; block < blocks; ++block) {
      end = std::copy(found[block * axes + axis].begin(), found[block * axes + axis].end(), end);
    }
    list[0] = end - (list + 1);
    std::fill(end, list + rows, 0);
  });
}

}  // namespace torchops::lattice
