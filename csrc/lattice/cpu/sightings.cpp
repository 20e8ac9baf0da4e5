// Neighbouring points share most corners, so a direct-mapped cache of recent keys drops most
// duplicates. It needs no probing; the ones that it misses are merged later.
#include "lattice/cpu/sightings.h"

#include <atomic>
#include <numeric>

#include "lattice/cpu/positions.h"

namespace torchops::lattice {
namespace {

constexpr int kMaxCacheBits = 13;
// Sized so that the hash table which merges one part stays in the L2 cache.
constexpr int64_t kCornersPerPart = 16384;
constexpr int kMaxPartBits = 10;

class KeyCache {
 public:
  explicit KeyCache(int64_t corners)
      : shift_(64 - std::clamp(ceil_log2(corners), 1, kMaxCacheBits)),
        slots_(int64_t{1} << (64 - shift_)),
        missed_(corners + 2) {
    std::fill_n(slots_.data(), int64_t{1} << (64 - shift_), Slot{kNoKey, 0});
  }

  // Numbers a chunk of keys; `present` has a bit for each one that counts. Hits are found first,
  // without writing to the cache, so that no lookup waits for the one before it.
  __attribute__((noinline)) void look_up(const Key* keys, uint64_t present,
                                         int32_t* __restrict numbers) {
    Slot* __restrict slots = slots_.data();
    Key* __restrict missed = missed_.data();
    const int shift = shift_;
    uint64_t misses = 0;
#pragma GCC unroll 16
    for (int point = kChunk - 1; point >= 0; --point) {
      const Slot& slot = slots[keys[point] >> shift];
      numbers[point] = slot.number;
      misses = 2 * misses + (slot.key != keys[point]);
    }
    int64_t next = next_;
    for (misses &= present; misses != 0; misses &= misses - 1) {
      const int point = __builtin_ctzll(misses);
      const Key key = keys[point];
      Slot& slot = slots[key >> shift];
      const bool is_new = slot.key != key;
      numbers[point] = slot.number = choose(is_new, next, slot.number);
      missed[next] = slot.key = key;
      next += is_new;
    }
    next_ = next;
    for (uint64_t absent = ~present; absent != 0; absent &= absent - 1) {
      numbers[__builtin_ctzll(absent)] = 0;
    }
  }

  const Key* missed() const { return missed_.data() + 1; }
  int32_t misses() const { return next_ - 1; }

 private:
  struct Slot {
    Key key;
    int32_t number;
  };

  int shift_;
  Buffer<Slot> slots_;
  Buffer<Key> missed_;
  int32_t next_ = 1;
};

uint64_t present_points(const uint8_t* mask, int count) {
  static_assert(kChunk == 64);
  if (!mask) return ~uint64_t{0} >> (kChunk - count);
  uint64_t present = 0;
  for (int point = 0; point < count; ++point) {
    present |= uint64_t{mask[point] != 0} << point;
  }
  return present;
}

// A stable counting sort of the cache's misses into all[first ...].
void group_by_part(const KeyCache& cache, int part_bits, int32_t first, Sighting* all,
                   int32_t* starts) {
  const Key* keys = cache.missed();
  const int32_t count = cache.misses();
  const int64_t parts = int64_t{1} << part_bits;
  for (int32_t index = 0; index < count; ++index) {
    __builtin_prefetch(all + first + index, 1);  // The scatter below comes in no order.
    ++starts[part_of(hash_key(keys[index]), part_bits)];
  }
  std::exclusive_scan(starts, starts + parts + 1, starts, first);
  int32_t cursors[1 << kMaxPartBits];
  std::copy_n(starts, parts, cursors);
  for (int32_t index = 0; index < count; ++index) {
    const int32_t place = cursors[part_of(hash_key(keys[index]), part_bits)]++;
    all[place].key = keys[index];
    all[first + index].nth_made = place;
  }
}

}  // namespace

Sightings sight_vertices(const Topology& topology, const PointSet (&sets)[2],
                         const Embedding& embedding, int64_t* cells) {
  const Tiling tiling(topology);
  const int corners = topology.dims + 1;
  const int64_t item_corners = corners * (topology.points[kPoints] + topology.points[kQueries]);
  // Room for the worst case. Tiles claim it from the front, so the rest is never paged in.
  Sightings sightings{Buffer<Sighting>(topology.corner_count()),
                      std::min(ceil_log2(item_corners / kCornersPerPart), kMaxPartBits)};
  sightings.part_starts.resize(tiling.size() * (sightings.parts() + 1));
  std::atomic<int32_t> claimed{0};

  parallel_tasks(tiling.size(), [&](int64_t index) {
    const Tile tile = tiling[index];
    const PointSet& set = sets[tile.side];
    const int64_t points = topology.points[tile.side];
    KeyCache cache((tile.end - tile.begin) * corners);
    ChunkKeys keys{};
    tile.for_each_chunk([&](const Chunk& chunk) {
      locate_chunk(topology, tile.side, set, embedding, chunk, keys, cells);
      const uint64_t present = present_points(chunk_mask(set, points, chunk), chunk.count);
      for (int corner = 0; corner < corners; ++corner) {
        int32_t* line =
            topology.corners_of(tile.side) + (tile.item * corners + corner) * points + chunk.begin;
        prefetch_next_chunk(line);
        int32_t padded[kChunk];
        cache.look_up(keys.values[corner], present, chunk.count == kChunk ? line : padded);
        if (chunk.count < kChunk) std::copy_n(padded, chunk.count, line);
      }
    });
    group_by_part(cache, sightings.part_bits, claimed.fetch_add(cache.misses()),
                  sightings.all.data(), &sightings.part_starts[index * (sightings.parts() + 1)]);
  });
  return sightings;
}

}  // namespace torchops::lattice
