#include <algorithm>

#include "logits/cuda/pack.h"
#include "logits/cuda/plan.h"
#include "logits/cuda/team.h"

namespace torchops::logits {
namespace {

// These follow from the registers and shared memory of an H100; they are not tuned by measurement.
constexpr int kLog2LeastThreads = 7;
// Contiguous rows. A thread's packs pay for its share of the work that is done once a row.
constexpr int kPacksPerThreadInWarp = 4;
constexpr int kPacksPerThread = 16;
// The same for two visits, and how many blocks divide a multiprocessor's shared memory.
constexpr int kKeptPacksPerThread = 8;
constexpr int kLargestKeepingTeam = 512;
constexpr int kKeepingBlocks = 2;
// A tile is small enough for several blocks to overlap their loading and their arithmetic.
constexpr int kTileKiB = 24;
constexpr int kMostTileRows = 256;
constexpr int kLeastTileRows = 32;
// What the system and the reductions take from a block's shared memory.
constexpr int kReservedSharedBytes = 2048;

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  cuda::check(cudaGetDevice(&device));
  cuda::check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int floor_log2(int64_t value) {
  return ceil_log2(value + 1) - 1;
}

void cover_rows(Plan& plan) {
  plan.blocks = ceil_div(plan.geometry.rows(), int64_t{1} << plan.log2_rows);
}

// The bytes that a reduction across warps needs, in the walks with strided teams.
int scratch_bytes(const Plan& plan) {
  return plan.log2_team > 0 ? plan.threads() * sizeof(double) : 0;
}

bool rows_are_aligned(const Geometry& geometry, const Needs& needs) {
  return (geometry.classes | geometry.gap) * needs.element_bytes % kPackBytes == 0;
}

int packed_team(int packs, const Needs& needs) {
  const int per_thread = needs.visits_twice ? kKeptPacksPerThread : kPacksPerThread;
  const int largest = std::min(needs.visits_twice ? kLargestKeepingTeam : kLargestTeam,
                               max_threads(needs.element_bytes));
  // Up to a warp, a wider team costs no barrier. Two threads cover a 32-byte sector.
  const int in_warp =
      std::clamp<int>(ceil_div(packs, kPacksPerThreadInWarp), std::min(packs, 2), cuda::kWarpSize);
  return std::clamp<int>(ceil_div(packs, per_thread), in_warp, largest);
}

Plan plan_packed(const Geometry& geometry, const Needs& needs) {
  Plan plan{geometry, WalkKind::kPacked};
  const int pack_width = kPackBytes / needs.element_bytes;
  const int packs = geometry.classes / pack_width;
  // A ragged row needs a thread for each class at its two ends.
  const int loose = rows_are_aligned(geometry, needs) ? 0 : 2 * pack_width;
  const int team = std::max(packed_team(packs, needs), loose);
  plan.log2_team = ceil_log2(team);
  plan.log2_rows = team > cuda::kWarpSize ? 0 : kLog2LeastThreads - plan.log2_team;
  if (needs.visits_twice) {
    const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / kKeepingBlocks;
    const int bytes_per_pack = pack_width * needs.read_bytes << plan.log2_rows;
    plan.kept_packs =
        std::min(packs, std::min(max_shared_bytes(), room - kReservedSharedBytes) / bytes_per_pack);
    plan.shared_bytes = plan.kept_packs * bytes_per_pack;
  }
  cover_rows(plan);
  return plan;
}

Plan plan_staged(const Geometry& geometry, const Needs& needs, int log2_rows) {
  Plan plan{geometry, WalkKind::kStaged};
  plan.log2_rows = log2_rows;
  plan.log2_team = std::max(kLog2LeastThreads - log2_rows, 0);
  plan.shared_bytes = scratch_bytes(plan) + (geometry.classes * needs.tile_bytes << log2_rows);
  if (geometry.inner == 1) {
    cover_rows(plan);
  } else {
    plan.tiles_per_slab = ceil_div(geometry.inner, int64_t{1} << log2_rows);
    plan.blocks = geometry.outer * plan.tiles_per_slab;
  }
  return plan;
}

// Rows are split among threads only as far as it takes to fill the device.
Plan plan_strided(const Geometry& geometry, const Needs& needs) {
  constexpr int64_t kThreadsToFillDevice = 1 << 18;
  constexpr int kLeastClassesPerThread = 16;
  constexpr int kLog2Warp = 5;
  Plan plan{geometry, WalkKind::kStrided};
  const int64_t team = std::min<int64_t>(kThreadsToFillDevice / geometry.rows(),
                                         geometry.classes / kLeastClassesPerThread);
  const int threads = max_threads(needs.element_bytes, needs.read_bytes > needs.element_bytes);
  plan.log2_team = floor_log2(std::clamp<int64_t>(team, 1, threads / cuda::kWarpSize));
  plan.log2_rows = std::max(8 - plan.log2_team, kLog2Warp);
  plan.shared_bytes = scratch_bytes(plan);
  cover_rows(plan);
  return plan;
}

}  // namespace

const int kAlignment = kPackBytes;
const bool kSkipsRowGaps = true;

bool needs_contiguous_rows(const Geometry& geometry) {
  // Up to here, the strided walk would have no more than two blocks.
  return geometry.inner > 1 && geometry.rows() <= 64 && geometry.classes >= 4096;
}

int max_shared_bytes() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kReservedSharedBytes / 2;
}

Plan make_packed_plan(const Geometry& geometry, const Needs& needs) {
  return plan_packed(geometry, needs);
}

Plan make_plan(const Geometry& geometry, const Needs& needs) {
  const int64_t rows_that_fit = kTileKiB * 1024 / (int64_t{geometry.classes} * needs.tile_bytes);
  const int64_t tile_rows = std::min<int64_t>(rows_that_fit, kMostTileRows);
  if (geometry.inner == 1) {
    // Aligned rows would also crowd into few banks of a tile.
    const bool staged =
        tile_rows >= kLeastTileRows && !rows_are_aligned(geometry, needs) && geometry.gap == 0;
    return staged ? plan_staged(geometry, needs, floor_log2(tile_rows))
                  : plan_packed(geometry, needs);
  }
  const int64_t run = std::min(tile_rows, geometry.inner);
  const bool staged =
      run >= kLeastTileRows && geometry.inner * needs.element_bytes % kPackBytes == 0;
  return staged ? plan_staged(geometry, needs, floor_log2(run)) : plan_strided(geometry, needs);
}

}  // namespace torchops::logits
