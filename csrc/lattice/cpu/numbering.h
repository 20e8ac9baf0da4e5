// The second step of the build: the tiles' sightings become numbered vertices and spill rows.
#pragma once

#include "lattice/cpu/sightings.h"

namespace torchops::lattice {

// The first sighting of each vertex, listed by part.
struct Owners {
  Buffer<int32_t> sightings;
  std::vector<int32_t> begin;  // (items * parts)
  std::vector<int32_t> count;  // (items * parts)
};

// Links each sighting to itself if it is the vertex's first, else to its tile's first sighting of
// that vertex, and if it is that one, to the vertex's first.
Owners link_sightings(const Topology& topology, Sightings& sightings);

// Turns those links and the corners into table rows, sets the vertex count and makes the schedule.
// Returns the key of each vertex.
Buffer<Key> number_rows(Topology& topology, Sightings& sightings, const Allocators& allocate);

}  // namespace torchops::lattice
