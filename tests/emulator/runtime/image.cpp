#include "image.h"

#include <link.h>

namespace emulator {
namespace {

int keep_if_ours(dl_phdr_info* object, size_t, void* result) {
  Image image{object->dlpi_name, object->dlpi_addr, {}, {}};
  for (int index = 0; index < object->dlpi_phnum; ++index) {
    const auto& segment = object->dlpi_phdr[index];
    const uintptr_t begin = object->dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_LOAD) {
      if (image.mapped.bytes == 0) image.mapped.begin = begin;
      image.mapped.bytes = begin + segment.p_memsz - image.mapped.begin;
    } else if (segment.p_type == PT_TLS) {
      image.thread_locals = {uintptr_t(object->dlpi_tls_data), segment.p_memsz};
    }
  }
  if (!image.mapped.contains(reinterpret_cast<const void*>(&keep_if_ours))) return 0;
  *static_cast<Image*>(result) = image;
  return 1;
}

}  // namespace

Image find_image() {
  Image image{};
  dl_iterate_phdr(keep_if_ours, &image);
  return image;
}

}  // namespace emulator
