// Preloaded into Python, this fails one chosen allocation: of torch's tensors, which come from
// posix_memalign, or of a `new` in torchops' own library.
#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <new>

namespace {

std::atomic<long> allowed{-1};
std::atomic<int> failed_thread{0};

bool must_fail() {
  if (allowed < 0 || allowed-- != 0) return false;
  failed_thread = gettid();
  return true;
}

bool is_in_torchops(void* address) {
  dl_find_object found;
  return _dl_find_object(address, &found) == 0 && strstr(found.dlfo_link_map->l_name, "/_cpu_");
}

}  // namespace

// With -1, nothing fails. Returns the thread whose allocation failed since the last call, or 0.
extern "C" int fail_after(long count) {
  allowed = count;
  return failed_thread.exchange(0);
}

extern "C" int posix_memalign(void** result, size_t alignment, size_t bytes) {
  *result = must_fail() ? nullptr : memalign(alignment, bytes);
  return *result ? 0 : ENOMEM;
}

void* operator new(size_t bytes) {
  const bool fails = allowed >= 0 && is_in_torchops(__builtin_return_address(0)) && must_fail();
  if (void* memory = fails ? nullptr : malloc(bytes)) return memory;
  throw std::bad_alloc();
}
