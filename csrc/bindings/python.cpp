#include "bindings/python.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <stdexcept>

#ifdef __linux__
#include <sys/syscall.h>
#endif

namespace pybind11 {

// Torch lets pybind11 turn an operator's C++ exception into a Python one, and this is pybind11's
// base class for those that choose their own. Its header would need Python's. A caller that does
// not know the class sees a std::runtime_error.
class __attribute__((visibility("default"))) builtin_exception : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  virtual void set_error() const = 0;
};

}  // namespace pybind11

namespace torchops {
namespace {

// Taking the GIL can mean a wait of 5 ms for another Python thread.
constexpr std::chrono::milliseconds kInterval{100};

template <class Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Functions of CPython's stable ABI. They are looked up, not linked, since a process may load the
// library without Python; then they are null.
struct Python {
  int (*is_initialized)() = find<int()>("Py_IsInitialized");
  int (*take_gil)() = find<int()>("PyGILState_Ensure");
  void (*release_gil)(int) = find<void(int)>("PyGILState_Release");
  int (*check_signals)() = find<int()>("PyErr_CheckSignals");
  void (*fetch_error)(void**, void**, void**) = find<void(void**, void**, void**)>("PyErr_Fetch");
  void (*restore_error)(void*, void*, void*) = find<void(void*, void*, void*)>("PyErr_Restore");
  void* (*import_module)(const char*) = find<void*(const char*)>("PyImport_ImportModule");
  void* (*call_method)(void*, const char*, const char*, ...) =
      find<void*(void*, const char*, const char*, ...)>("PyObject_CallMethod");
  void (*release)(void*) = find<void(void*)>("Py_DecRef");
};

const Python python;

// Holds a handler's exception while the operator unwinds.
class Interrupted : public pybind11::builtin_exception {
 public:
  // Both need the GIL.
  Interrupted() : builtin_exception("torchops was interrupted by a signal") {
    python.fetch_error(&type_, &value_, &traceback_);
  }
  void set_error() const override { python.restore_error(type_, value_, traceback_); }

 private:
  void* type_;
  void* value_;
  void* traceback_;
};

// Python finds the cause once the operator has unwound: its threads could not all take the GIL.
class FailedAllocation : public pybind11::builtin_exception {
 public:
  FailedAllocation(const std::string& device, const std::string& shape, int element_bytes)
      : builtin_exception("torchops could not allocate " + shape + " elements: " + device +
                          " is out of memory, or has failed"),
        device_(device),
        shape_(shape),
        element_bytes_(element_bytes) {}

  void set_error() const override {
    void* const module = python.import_module("torchops._harness.allocation");
    if (module == nullptr) return;
    python.call_method(module, "raise_failure", "ssi", device_.c_str(), shape_.c_str(),
                       element_bytes_);
    python.release(module);
  }

 private:
  std::string device_;
  std::string shape_;
  int element_bytes_;
};

// No other thread runs handlers, and one that took the GIL while Python exits would be killed.
bool is_main_thread() {
#if defined(__linux__)
  return syscall(SYS_gettid) == getpid();
#elif defined(__APPLE__)
  return pthread_main_np() != 0;
#else
  return false;
#endif
}

}  // namespace

void throw_failed_allocation(const std::string& device, const std::string& shape,
                             int element_bytes) {
  throw FailedAllocation(device, shape, element_bytes);
}

// Python only runs a signal's handler between bytecodes, or when a long C function asks it to.
void run_signal_handlers() {
  thread_local std::chrono::steady_clock::time_point due;
  const auto now = std::chrono::steady_clock::now();
  if (now < due) return;
  due = now + kInterval;
  if (!is_main_thread() || !python.is_initialized || !python.is_initialized()) return;

  const int state = python.take_gil();
  if (python.check_signals() == 0) return python.release_gil(state);
  const Interrupted interrupted;
  python.release_gil(state);
  throw interrupted;
}

}  // namespace torchops
