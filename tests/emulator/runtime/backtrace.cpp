#include "backtrace.h"

#include <execinfo.h>

#include <cstdio>
#include <filesystem>
#include <iomanip>
#include <iterator>
#include <sstream>

#include "image.h"

namespace emulator {
namespace {

bool is_kernel_source(const std::string& location) {
  for (const char* noise : {":?", "??", "emulator/include/", "emulator/runtime/", "/usr/"}) {
    if (location.find(noise) != std::string::npos) return false;
  }
  return true;
}

}  // namespace

Backtrace capture_backtrace() {
  Backtrace result;
  result.depth = backtrace(result.frames, std::size(result.frames));
  return result;
}

std::string describe(const Backtrace& backtrace) {
  const Image image = find_image();
  const std::string path =
      *image.path ? image.path : std::filesystem::read_symlink("/proc/self/exe").string();
  std::ostringstream command;
  command << "addr2line --inlines --exe " << std::quoted(path) << std::hex << " 0";
  for (int index = 0; index < backtrace.depth; ++index) {
    // A frame holds the address after its call.
    const char* call = static_cast<const char*>(backtrace.frames[index]) - 1;
    if (image.mapped.contains(call)) command << ' ' << uintptr_t(call) - image.load_bias;
  }
  FILE* output = popen(command.str().c_str(), "r");
  if (output == nullptr) return "";
  std::string description;
  for (char line[1024]; fgets(line, sizeof(line), output);) {
    std::string location = line;
    location = location.substr(0, std::min(location.find(" (discr"), location.find('\n')));
    if (is_kernel_source(location)) description += "\n  at " + location;
  }
  pclose(output);
  return description;
}

std::string describe(const void* function) {
  return describe(Backtrace{{const_cast<char*>(static_cast<const char*>(function)) + 1}, 1});
}

}  // namespace emulator
