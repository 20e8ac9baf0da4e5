// The build on the CPU: sight the vertices, number them, and find their neighbours.
#include <atomic>

#include "lattice/cpu/chains.h"
#include "lattice/cpu/numbering.h"
#include "lattice/cpu/vertex_map.h"
#include "lattice/verify.h"

namespace torchops::lattice {
namespace {

constexpr int64_t kVerticesPerTask = 1024;

struct VertexMaps {
  Buffer<Bucket> buckets;
  std::vector<VertexMap> parts;  // (items, parts)
  int part_bits;
};

TORCHOPS_INLINE uint32_t place_in_part(uint64_t hash, int part_bits) {
  return hash << part_bits >> 32;
}

VertexMaps map_vertices(const Sightings& sightings, const Owners& owners) {
  int64_t total = 0;
  for (const int32_t count : owners.count) {
    total += VertexMap::buckets_for(count);
  }
  VertexMaps maps{Buffer<Bucket>(total), {}, sightings.part_bits};
  Bucket* next = maps.buckets.data();
  for (const int32_t count : owners.count) {
    maps.parts.emplace_back(next, VertexMap::buckets_for(count));
    next += VertexMap::buckets_for(count);
  }
  parallel_for(maps.parts.size(), 1, [&](int64_t begin, int64_t end) {
    constexpr int kAhead = 16;
    const Sighting* all = sightings.all.data();
    const int part_bits = maps.part_bits;
    for (int64_t part = begin; part < end; ++part) {
      check_interrupt();
      VertexMap map = maps.parts[part];
      map.clear();
      const int32_t* listed = owners.sightings.data() + owners.begin[part];
      const int32_t count = owners.count[part];
      for (int32_t index = 0; index < count; ++index) {
        __builtin_prefetch(&all[listed[std::min(index + kAhead, count - 1)]]);
        const Sighting& owner = all[listed[index]];
        map.insert(place_in_part(hash_key(owner.key), part_bits), owner.key, owner.link);
      }
    }
  });
  return maps;
}

// Looks up the next vertex along one axis for [begin, end), which lie in one item, and flags each
// one found.
void find_along(const VertexMap* parts, int part_bits, const Key* keys, Key step, int32_t begin,
                int32_t end, int32_t* next, uint8_t* has_previous) {
  constexpr int kAhead = 24;  // lookups between fetching a bucket and reading it
  const int count = end - begin;
  uint64_t hashes[kVerticesPerTask];
  Bucket* homes[kVerticesPerTask + kAhead];
  for (int index = 0; index < count; ++index) {
    hashes[index] = hash_key(keys[begin + index] + step);
  }
  const auto start = [&](int index) {
    const uint64_t hash = hashes[std::min(index, count - 1)];
    homes[index] = parts[part_of(hash, part_bits)].home(place_in_part(hash, part_bits));
    __builtin_prefetch(homes[index]);
  };
  for (int index = 0; index < kAhead; ++index) {
    start(index);
  }
  for (int index = 0; index < count; ++index) {
    start(index + kAhead);
    const auto map = [&]() -> const VertexMap& { return parts[part_of(hashes[index], part_bits)]; };
    next[begin + index] = VertexMap::find(homes[index], keys[begin + index] + step, map);
  }
  uint8_t unused;
  for (int32_t vertex = begin; vertex < end; ++vertex) {
    uint8_t* const targets[] = {&unused, has_previous + next[vertex]};
    *targets[next[vertex] != 0] = 1;
  }
}

void find_neighbors(const Topology& topology, const Embedding& embedding, const VertexMaps& maps,
                    const Key* keys) {
  const int64_t rows = topology.vertices + 1;
  const Buffer<uint8_t> has_previous((topology.dims + 1) * rows);
  parallel_for(rows, kVerticesPerTask, [&](int64_t begin, int64_t end) {
    for (int axis = 0; axis <= topology.dims; ++axis) {
      check_interrupt();
      std::fill_n(&has_previous[axis * rows + begin], end - begin, 0);
      if (begin == 0) topology.next_along(axis)[0] = 0;
    }
  });

  const Schedule schedule(topology);
  const int64_t tiles_per_item = Tiling(topology).per_item();
  const auto item_begin = [&](int64_t item) {
    return schedule.first_vertex[item * tiles_per_item];
  };
  parallel_for(topology.vertices, kVerticesPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t item = 0; item < topology.items; ++item) {
      const int64_t last = std::min<int64_t>(item_begin(item + 1), end + 1);
      for (int64_t first = std::max<int64_t>(item_begin(item), begin + 1); first < last;
           first += kVerticesPerTask) {
        check_interrupt();
        for (int axis = 0; axis <= topology.dims; ++axis) {
          find_along(&maps.parts[item << maps.part_bits], maps.part_bits, keys,
                     embedding.step[axis], first, std::min(first + kVerticesPerTask, last),
                     topology.next_along(axis), &has_previous[axis * rows]);
        }
      }
    }
  });
  list_chains(topology, has_previous.data());
}

// Calls visit(0) .. visit(count - 1), in tasks that are short enough to stop between.
template <class Visit>
void for_each_index(int64_t count, Visit visit) {
  parallel_tasks(ceil_div(count, kVerticesPerTask), [&](int64_t task) {
    const int64_t end = std::min((task + 1) * kVerticesPerTask, count);
    for (int64_t index = task * kVerticesPerTask; index < end; ++index) {
      visit(index);
    }
  });
}

}  // namespace

void connect(Topology& topology, const PointSet (&sets)[2], const Embedding& embedding,
             const Allocators& allocate, int64_t* cells) {
  Buffer<Key> keys;
  VertexMaps maps;
  {
    Sightings sightings = sight_vertices(topology, sets, embedding, cells);
    const Owners owners = link_sightings(topology, sightings);
    keys = number_rows(topology, sightings, allocate);
    maps = map_vertices(sightings, owners);
  }
  topology.neighbors = allocate.neighbors(2 * (topology.dims + 1) * (topology.vertices + 1));
  find_neighbors(topology, embedding, maps, keys.data());
}

std::optional<Bounds> connect_and_measure(Topology&, const PointSet (&)[2], const Embedding&,
                                          const Allocators&) {
  return std::nullopt;
}

bool verify(const Topology& topology, const int64_t* cells) {
  const Buffer<int32_t> witnesses(topology.vertices + 1);
  const Verifier verifier{topology, cells, Schedule(topology).spill_vertices, witnesses.data()};
  const int64_t points = topology.corner_count() / (topology.dims + 1);
  for_each_index(points, [&](int64_t point) {
    verifier.for_each_corner(point, [&](int32_t vertex, int32_t witness) {
      __atomic_store_n(&verifier.witnesses[vertex], witness, __ATOMIC_RELAXED);
    });
  });
  std::atomic<bool> right{true};
  for_each_index(points, [&](int64_t point) {
    if (!verifier.corners_are_right(point)) right = false;
  });
  for_each_index(topology.vertices, [&](int64_t index) {
    if (!verifier.neighbors_are_right(index + 1)) right = false;
  });
  return right;
}

}  // namespace torchops::lattice
