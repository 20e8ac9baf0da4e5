// Runs the checks of verify.h, for a lattice whose keys are only hashes.
#include "common/cuda/launch.h"
#include "lattice/verify.h"

namespace torchops::lattice {
namespace {

constexpr int kThreads = 256;

// Any corner may win the race to be a vertex's witness.
__global__ void record_witnesses(Verifier verifier, int64_t points) {
  if (cuda::global_thread() >= points) return;
  verifier.for_each_corner(cuda::global_thread(), [&](int32_t vertex, int32_t witness) {
    atomicExch(&verifier.witnesses[vertex], witness);
  });
}

// A thread for each point, then one for each vertex.
__global__ void check_matches(Verifier verifier, int64_t points, int32_t* failed) {
  const int64_t index = cuda::global_thread();
  if (index >= points + verifier.topology.vertices) return;
  const bool right = index < points ? verifier.corners_are_right(index)
                                    : verifier.neighbors_are_right(index - points + 1);
  if (!right) atomicExch(failed, 1);
}

}  // namespace

bool verify(const Topology& topology, const int64_t* cells) {
  const Buffer<int32_t> witnesses(topology.vertices + 1);
  const Buffer<int32_t> failed(1);
  const Verifier verifier{topology, cells, nullptr, witnesses.data()};
  const int64_t points = topology.corner_count() / (topology.dims + 1);
  cuda::fill_bytes(failed.data(), 0, 1);
  cuda::launch(record_witnesses, cuda::covering(points, kThreads), verifier, points);
  cuda::launch(check_matches, cuda::covering(points + topology.vertices, kThreads), verifier,
               points, failed.data());
  return !cuda::read_back(failed.data());
}

}  // namespace torchops::lattice
