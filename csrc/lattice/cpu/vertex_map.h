// A map from key to vertex for finding neighbours. About half of those are missing, so a lookup
// compares a whole cache line at once and takes no branch on the outcome.
#pragma once

#include <algorithm>

#include "lattice/simplex.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace torchops::lattice {

struct alignas(64) Bucket {
  static constexpr int kSlots = 5;

  Key keys[kSlots];
  int32_t vertices[kSlots];
  int32_t count;  // kSlots + 1 once a key has gone on to the next bucket

  // One bit for each slot that holds `key`.
  TORCHOPS_INLINE unsigned matches(Key key) const {
#if defined(__AVX512F__)
    return _mm512_mask_cmpeq_epi64_mask(0x1f, _mm512_load_si512(this), _mm512_set1_epi64(key));
#elif defined(__AVX2__)
    const __m256i first_four = _mm256_load_si256(reinterpret_cast<const __m256i*>(keys));
    const __m256i equal = _mm256_cmpeq_epi64(first_four, _mm256_set1_epi64x(key));
    return _mm256_movemask_pd(_mm256_castsi256_pd(equal)) | (keys[4] == key) << 4;
#else
    unsigned bits = 0;
    for (int slot = 0; slot < kSlots; ++slot) {
      bits |= (keys[slot] == key) << slot;
    }
    return bits;
#endif
  }
};

// The buckets of one part. `place` is 32 bits of the key's hash that did not choose the part.
class VertexMap {
 public:
  // At two keys a bucket, fewer than 2% of the buckets overflow.
  static int64_t buckets_for(int64_t vertices) { return vertices / 2 + 1; }

  VertexMap() = default;
  VertexMap(Bucket* buckets, int64_t size) : buckets_(buckets), size_(size) {}

  void clear() { std::fill_n(buckets_, size_, Bucket{{kNoKey, kNoKey, kNoKey, kNoKey, kNoKey}}); }

  TORCHOPS_INLINE Bucket* home(uint32_t place) const { return buckets_ + (place * size_ >> 32); }

  TORCHOPS_INLINE void insert(uint32_t place, Key key, int32_t vertex) {
    Bucket* bucket = home(place);
    while (bucket->count >= Bucket::kSlots) {
      bucket->count = Bucket::kSlots + 1;
      bucket = after(bucket);
    }
    bucket->keys[bucket->count] = key;
    bucket->vertices[bucket->count++] = vertex;
  }

  // Starts at the key's home bucket, and returns 0 if it is missing. Few lookups need the map.
  template <class GetMap>
  TORCHOPS_INLINE static int32_t find(Bucket* bucket, Key key, GetMap map) {
    unsigned matches = bucket->matches(key);
    while (__builtin_expect(bucket->count > Bucket::kSlots, 0) && matches == 0) {
      bucket = map().after(bucket);
      matches = bucket->matches(key);
    }
    const int slot = __builtin_ctz(matches | 1 << (Bucket::kSlots - 1));
    return bucket->vertices[slot] & -static_cast<int32_t>(matches != 0);
  }

 private:
  Bucket* after(Bucket* bucket) const {
    return bucket + 1 == buckets_ + size_ ? buckets_ : bucket + 1;
  }

  Bucket* buckets_ = nullptr;
  uint64_t size_ = 0;
};

}  // namespace torchops::lattice
