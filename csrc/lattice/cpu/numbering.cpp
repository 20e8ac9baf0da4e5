// Threads merge the sightings part by part to find each vertex's owner, then number the rows tile
// by tile. tiling.h explains owners and spill rows.
#include "lattice/cpu/numbering.h"

#include <atomic>
#include <numeric>

namespace torchops::lattice {
namespace {

struct Range {
  int32_t begin;
  int32_t end;

  bool holds(int32_t index) const {
    return static_cast<uint32_t>(index - begin) < static_cast<uint32_t>(end - begin);
  }
};

// For sightings that are far away or in another core's cache, and will be read in no order.
void prefetch(const Sighting* all, Range range) {
  for (int32_t index = range.begin; index < range.end; index += 64 / sizeof(Sighting)) {
    __builtin_prefetch(all + index, 1);
  }
}

struct MergeSlot {
  Key key;
  int32_t owner;   // the vertex's first sighting
  int32_t latest;  // its first sighting in the latest tile to touch it
};

// Links one tile's sightings of one part, and appends the new vertices to `owners`.
int32_t* link_range(Sighting* all, Range range, MergeSlot* slots, int slot_bits, int part_bits,
                    int32_t* owners) {
  const uint64_t wrap = (uint64_t{1} << slot_bits) - 1;
  for (int32_t index = range.begin; index < range.end; ++index) {
    const Key key = all[index].key;
    uint64_t place = hash_key(key) << part_bits >> (64 - slot_bits);
    // One branch for both tests: it is only taken on a collision.
    while (std::min(slots[place].key ^ key, slots[place].key ^ kNoKey) != 0) {
      place = (place + 1) & wrap;
    }
    MergeSlot& slot = slots[place];
    const bool is_new = slot.key == kNoKey;
    const bool is_repeat = range.holds(slot.latest);
    slot.key = key;
    slot.owner = choose(is_new, index, slot.owner);
    slot.latest = choose(is_repeat, slot.latest, index);
    all[index].link = choose(is_repeat, slot.latest, slot.owner);
    *owners = index;
    owners += is_new;
  }
  return owners;
}

// Gives rows to a tile's sightings in the order they were made, which keeps the vertices of nearby
// points nearby in memory. rows[n] is the row of the nth. Each spill notes its owner's sighting.
void number_tile(const Topology& topology, const Schedule& schedule, int64_t tile, Range range,
                 Sighting* all, Key* vertex_keys, int32_t* rows) {
  const int32_t spill_base = topology.vertices + 1;
  int32_t vertex = schedule.first_vertex[tile];
  int32_t spill = schedule.first_spill[tile];
  Key unused_key;
  int32_t unused_owner;
  rows[0] = 0;
  prefetch(all, range);
  for (int32_t nth = range.begin; nth < range.end; ++nth) {
    const int32_t index = all[nth].nth_made;
    const int32_t link = all[index].link;
    const bool owns = link == index;
    const bool spills = !range.holds(link);
    Key* const key_targets[] = {&unused_key, vertex_keys + vertex};
    int32_t* const owner_targets[] = {&unused_owner, schedule.spill_vertices + spill};
    *key_targets[owns] = all[index].key;
    *owner_targets[spills] = link;
    const int32_t repeated_row = all[choose(spills, index, link)].link;
    const int32_t row = choose(owns, vertex, choose(spills, spill_base + spill, repeated_row));
    all[index].link = row;
    rows[nth - range.begin + 1] = row;
    vertex += owns;
    spill += spills;
  }
}

void renumber_corners(const Topology& topology, const Tile& tile, const int32_t* __restrict rows) {
  const int corners = topology.dims + 1;
  for (int corner = 0; corner < corners; ++corner) {
    int32_t* __restrict line = topology.corners_of(tile.side) +
                               (tile.item * corners + corner) * topology.points[tile.side];
#pragma GCC unroll 8
    for (int64_t point = tile.begin; point < tile.end; ++point) {
      line[point] = rows[line[point]];
    }
  }
}

// Resolves each spill to its vertex, and sorts the spills into merge tasks by counting.
void schedule_merges(const Topology& topology, const Schedule& schedule, const Sighting* all) {
  constexpr int kTasks = Schedule::kMergeTasks;
  constexpr int64_t kShareLength = 4096;
  const int shift = ceil_log2(ceil_div(topology.vertices + 1, kTasks));
  const int64_t shares = ceil_div(schedule.spills, kShareLength);
  std::vector<int32_t> cursors(kTasks * shares + 1);  // (tasks, shares)
  const auto for_each_share = [&](auto visit) {
    parallel_for(shares, 1, [&](int64_t begin, int64_t end) {
      for (int64_t share = begin; share < end; ++share) {
        check_interrupt();
        int32_t own[kTasks];
        for (int task = 0; task < kTasks; ++task) {
          own[task] = cursors[task * shares + share];
        }
        const int64_t last = std::min((share + 1) * kShareLength, schedule.spills);
        for (int64_t spill = share * kShareLength; spill < last; ++spill) {
          visit(spill, own);
        }
        for (int task = 0; task < kTasks; ++task) {
          cursors[task * shares + share] = own[task];
        }
      }
    });
  };

  int32_t* vertices = schedule.spill_vertices;
  for_each_share([&](int64_t spill, int32_t*) { vertices[spill] = all[vertices[spill]].link; });
  for_each_share([&](int64_t spill, int32_t* counts) { ++counts[vertices[spill] >> shift]; });
  std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), 0);
  for (int task = 0; task <= kTasks; ++task) {
    schedule.first_merge[task] = cursors[task * shares];
  }
  for_each_share([&](int64_t spill, int32_t* places) {
    schedule.merge_order[places[vertices[spill] >> shift]++] = spill;
  });
}

}  // namespace

Owners link_sightings(const Topology& topology, Sightings& sightings) {
  const Tiling tiling(topology);
  const int64_t parts = topology.items * sightings.parts();
  Owners owners{{}, std::vector<int32_t>(parts), std::vector<int32_t>(parts)};
  int64_t total = 0;
  for (int64_t tile = 0; tile < tiling.size(); ++tile) {
    total += sightings.end(tile) - sightings.begin(tile);
  }
  owners.sightings = Buffer<int32_t>(total);
  std::atomic<int32_t> claimed{0};

  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    std::vector<MergeSlot> slots;
    std::vector<Range> ranges(tiling.per_item());
    for (int64_t part = begin; part < end; ++part) {
      check_interrupt();
      const int64_t first_tile = part / sightings.parts() * tiling.per_item();
      int32_t count = 0;
      for (size_t tile = 0; tile < ranges.size(); ++tile) {
        const int32_t* starts = sightings.starts(first_tile + tile) + part % sightings.parts();
        ranges[tile] = {starts[0], starts[1]};
        count += starts[1] - starts[0];
      }
      const int slot_bits = ceil_log2(count) + 2;
      slots.assign(size_t{1} << slot_bits, {kNoKey, -1, -1});
      owners.begin[part] = claimed.fetch_add(count);
      int32_t* const first = owners.sightings.data() + owners.begin[part];
      int32_t* last = first;
      for (size_t tile = 0; tile < ranges.size(); ++tile) {
        if (tile + 1 < ranges.size()) prefetch(sightings.all.data(), ranges[tile + 1]);
        last = link_range(sightings.all.data(), ranges[tile], slots.data(), slot_bits,
                          sightings.part_bits, last);
      }
      owners.count[part] = last - first;
    }
  });
  return owners;
}

Buffer<Key> number_rows(Topology& topology, Sightings& sightings, const Allocators& allocate) {
  const Tiling tiling(topology);
  const int64_t tiles = tiling.size();
  Sighting* all = sightings.all.data();
  const auto range_of = [&](int64_t tile) {
    return Range{sightings.begin(tile), sightings.end(tile)};
  };

  std::vector<int32_t> first_vertex(tiles + 1);
  std::vector<int32_t> first_spill(tiles + 1);
  parallel_for(tiles, 1, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const Range range = range_of(tile);
      int32_t owned = 0;
      int32_t spilled = 0;
      for (int32_t index = range.begin; index < range.end; ++index) {
        owned += all[index].link == index;
        spilled += !range.holds(all[index].link);
      }
      first_vertex[tile] = owned;
      first_spill[tile] = spilled;
    }
  });
  std::exclusive_scan(first_vertex.begin(), first_vertex.end(), first_vertex.begin(), 1);
  std::exclusive_scan(first_spill.begin(), first_spill.end(), first_spill.begin(), 0);

  topology.vertices = first_vertex[tiles] - 1;
  topology.schedule = allocate.schedule(Schedule::length(tiles, first_spill[tiles]));
  std::copy(first_spill.begin(), first_spill.end(), topology.schedule);
  const Schedule schedule(topology);
  std::copy(first_vertex.begin(), first_vertex.end(), schedule.first_vertex);

  const Buffer<Key> vertex_keys(topology.vertices + 1);
  parallel_for(tiles, 1, [&](int64_t begin, int64_t end) {
    std::vector<int32_t> rows;
    for (int64_t tile = begin; tile < end; ++tile) {
      check_interrupt();
      const Range range = range_of(tile);
      rows.resize(range.end - range.begin + 1);
      number_tile(topology, schedule, tile, range, all, vertex_keys.data(), rows.data());
      renumber_corners(topology, tiling[tile], rows.data());
    }
  });
  schedule_merges(topology, schedule, all);
  return vertex_keys;
}

}  // namespace torchops::lattice
