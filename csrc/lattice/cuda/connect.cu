// The build on CUDA. Every corner goes into one hash table. Vertices are numbered in the order of
// the first point on each, which is the same on every run and keeps nearby vertices nearby in
// memory. Until then, Topology::corners holds each corner's slot.
#include <algorithm>

#include "common/cuda/primitives.h"
#include "lattice/cuda/hash_table.h"
#include "lattice/cuda/measure.h"
#include "lattice/cuda/schedule.h"
#include "lattice/verify.h"

namespace torchops::lattice {
namespace {

constexpr int kThreads = 256;

// One side's points, one to a thread.
struct Points {
  uint32_t per_item;
  uint32_t total;
  uint32_t first_id;
  int corners;
  uint32_t* slots;  // (items, D+1, per_item)

  Points(const Topology& topology, int side)
      : per_item(topology.points[side]),
        total(topology.items * topology.points[side]),
        first_id(topology.point_id(side, 0, 0)),
        corners(topology.dims + 1),
        slots(reinterpret_cast<uint32_t*>(topology.corners_of(side))) {}

  // Where a point's value on `line` lies in an (items, lines, per_item) array.
  __device__ uint32_t place(uint32_t index, int lines, int line) const {
    return (index / per_item * lines + line) * per_item + index % per_item;
  }

  // Calls visit(slot) for each vertex that a point owns.
  template <class Visit>
  __device__ void for_each_owned(uint32_t index, const HashTable& table, Visit visit) const {
    for (int corner = 0; corner < corners; ++corner) {
      const uint32_t slot = slots[place(index, corners, corner)];
      if (slot == kNoSlot) return;
      const bool owns = table.slots[slot].first_corner == (first_id + index) * corners + corner;
      if (owns) visit(table.slots[slot]);
    }
  }
};

template <int Dims>
__global__ void __launch_bounds__(kThreads, 4)
    locate_and_insert(Points points, PointSet set, const __grid_constant__ Embedding embedding,
                      HashTable table, int64_t* cells) {
  // Threads past the end stay on for their warp's sake.
  const bool exists = cuda::global_thread() < points.total;
  const uint32_t index = exists ? cuda::global_thread() : 0;
  const bool present = exists && (!set.mask || set.mask[index]);
  const uint32_t item = index / points.per_item;
  const uint32_t point = index % points.per_item;
  const int dims = embedding.dims;
  const uint32_t first_corner = (points.first_id + index) * (dims + 1);

  const auto position = [&](int axis) -> double {
    if (!present) return 0;
    if (set.positions.dtype == DType::kFloat64) return *set.positions.at<double>(item, axis, point);
    return *set.positions.at<float>(item, axis, point);
  };
  const auto emit_axis = [&](int axis, double cell, double rank) {
    if (!exists) return;
    set.ranks[points.place(index, dims, axis)] = static_cast<uint8_t>(rank);
    if (cells) cells[first_corner + axis] = pack_cell(cell, rank);
  };
  const auto emit_corner = [&](int corner, Key key, double weight) {
    const uint32_t slot =
        table.insert(present ? key + item * embedding.item_step : kNoKey, first_corner + corner);
    if (!exists) return;
    const uint32_t place = points.place(index, dims + 1, corner);
    points.slots[place] = slot;
    if (set.weight_dtype == DType::kFloat64) {
      static_cast<double*>(set.weights)[place] = present ? weight : 0;
    } else {
      static_cast<float*>(set.weights)[place] = present ? weight : 0;
    }
  };
  locate<Dims, double, Key>(embedding, position, emit_axis, emit_corner);
  if (exists && cells) cells[first_corner + dims] = item;
}

// owned[1 + point_id] is how many vertices the point owns.
__global__ void count_owned(Points points, HashTable table, int32_t* owned) {
  const int64_t index = cuda::global_thread();
  if (index >= points.total) return;
  int32_t count = 0;
  points.for_each_owned(index, table, [&](const Slot&) { ++count; });
  owned[1 + points.first_id + index] = count;
  if (points.first_id + index == 0) owned[0] = 0;
}

__global__ void number_vertices(Points points, HashTable table, const int32_t* owned_before,
                                Key* vertex_keys) {
  const int64_t index = cuda::global_thread();
  if (index >= points.total) return;
  int32_t vertex = owned_before[points.first_id + index];
  if (vertex == owned_before[points.first_id + index + 1]) return;
  points.for_each_owned(index, table, [&](Slot& slot) {
    slot.vertex = ++vertex;
    vertex_keys[vertex] = slot.key;
  });
}

// Also counts 0, 1, 2, ... into `indices`, for the sort.
__global__ void slots_to_vertices(int32_t* corners, int64_t count, HashTable table,
                                  int32_t* indices) {
  const int64_t index = cuda::global_thread();
  if (index >= count) return;
  const uint32_t slot = corners[index];
  corners[index] = slot == kNoSlot ? 0 : table.slots[slot].vertex;
  indices[index] = index;
}

// Only the next vertex is looked up: it is told who its previous one is.
__global__ void find_neighbors(Topology topology, const __grid_constant__ Embedding embedding,
                               HashTable table, const Key* vertex_keys) {
  const int axis = blockIdx.x % (topology.dims + 1);
  const int64_t vertex = int64_t{blockIdx.x / (topology.dims + 1)} * kThreads + threadIdx.x + 1;
  if (vertex > topology.vertices) return;
  const int32_t next = table.find(vertex_keys[vertex] + embedding.step[axis]);
  if (next == 0) return;
  topology.next_along(axis)[vertex] = next;
  topology.previous_along(axis)[next] = vertex;
}

// All that the host needs of a build, so that one wait serves.
struct Findings {
  Extremes sides[2];
  int32_t vertices;
};

// Waits for the number of vertices, which is on the device. Fills `bounds` too, unless it is null.
int32_t read_vertex_count(const int32_t* count, const Topology& topology, const PointSet (&sets)[2],
                          Bounds* bounds) {
  if (!bounds) return cuda::read_back(count);
  const Buffer<Findings> buffer(1);
  Findings* const on_device = buffer.data();
  cuda::fill_bytes(on_device, 0, 1);
  for (const int side : {kPoints, kQueries}) {
    find_extremes(topology, side, sets[side], on_device->sides + side);
  }
  cuda::copy(count, &on_device->vertices, 1);
  const Findings findings = cuda::read_back(on_device);
  *bounds = {findings.sides[kPoints].box(), findings.sides[kQueries].box()};
  return findings.vertices;
}

// Leaves vertices in Topology::corners, and 0, 1, 2, ... in the buffer that it returns.
Buffer<int32_t> find_vertices(Topology& topology, const PointSet (&sets)[2],
                              const Embedding& embedding, const Allocators& allocate,
                              int64_t* cells, Bounds* bounds) {
  const int64_t corner_count = topology.corner_count();
  const int64_t point_count = corner_count / (topology.dims + 1);
  const Points sides[] = {{topology, kPoints}, {topology, kQueries}};
  const auto grid = [&](int side) { return cuda::covering(sides[side].total, kThreads); };

  const int64_t table_size = HashTable::size_for(corner_count);
  const Buffer<Slot> slots(table_size);
  const HashTable table{slots.data(), static_cast<uint32_t>(table_size)};
  cuda::fill_bytes(table.slots, 0xff, table_size);
  for (const int side : {kPoints, kQueries}) {
    visit_dims(topology.dims, [&]<int Dims>() {
      cuda::launch(locate_and_insert<Dims>, grid(side), sides[side], sets[side], embedding, table,
                   cells);
    });
  }

  const Buffer<int32_t> owned(point_count + 1);
  if (point_count == 0) cuda::fill_bytes(owned.data(), 0, 1);
  for (const int side : {kPoints, kQueries}) {
    cuda::launch(count_owned, grid(side), sides[side], table, owned.data());
  }
  cuda::inclusive_sum_in_place(owned.data(), point_count + 1);
  const Buffer<int32_t> indices(corner_count);
  topology.vertices = read_vertex_count(owned.data() + point_count, topology, sets, bounds);

  const Buffer<Key> vertex_keys(topology.vertices + 1);
  for (const int side : {kPoints, kQueries}) {
    cuda::launch(number_vertices, grid(side), sides[side], table, owned.data(), vertex_keys.data());
  }
  cuda::launch(slots_to_vertices, cuda::covering(corner_count, kThreads), topology.corners,
               corner_count, table, indices.data());

  const int64_t neighbor_count = 2 * (topology.dims + 1) * (topology.vertices + 1);
  topology.neighbors = allocate.neighbors(neighbor_count);
  cuda::fill_bytes(topology.neighbors, 0, neighbor_count);
  cuda::launch(find_neighbors,
               {ceil_div(topology.vertices, kThreads) * (topology.dims + 1), kThreads}, topology,
               embedding, table, vertex_keys.data());
  return indices;
}

void sort_corners(Topology& topology, const Buffer<int32_t>& indices, const Allocators& allocate) {
  topology.schedule = allocate.schedule(SortedCorners::schedule_length(topology));
  const int vertex_bits = std::max(ceil_log2(topology.vertices + 1), 1);
  for (const int side : {kPoints, kQueries}) {
    const SortedCorners sorted(topology, side);
    if (sorted.count == 0) continue;
    cuda::sort_pairs(topology.corners_of(side), indices.data(), sorted.count, vertex_bits,
                     sorted.vertices, sorted.corners);
  }
}

}  // namespace

void connect(Topology& topology, const PointSet (&sets)[2], const Embedding& embedding,
             const Allocators& allocate, int64_t* cells) {
  sort_corners(topology, find_vertices(topology, sets, embedding, allocate, cells, nullptr),
               allocate);
}

std::optional<Bounds> connect_and_measure(Topology& topology, const PointSet (&sets)[2],
                                          const Embedding& embedding, const Allocators& allocate) {
  Bounds bounds;
  sort_corners(topology, find_vertices(topology, sets, embedding, allocate, nullptr, &bounds),
               allocate);
  return bounds;
}

}  // namespace torchops::lattice
