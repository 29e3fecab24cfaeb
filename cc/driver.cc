#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>

namespace jax_cutlass {
namespace {

void* Find(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (!function) throw std::runtime_error(std::string("the CUDA driver is too old: it has no ") + name);
  return function;
}

}  // namespace

Driver::Driver(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error(std::string("cannot open the CUDA driver: ") + dlerror());
#define JAX_CUTLASS_QUOTE(name) #name
#define JAX_CUTLASS_FIND(name) name = reinterpret_cast<decltype(name)>(Find(handle, JAX_CUTLASS_QUOTE(name)));
  JAX_CUTLASS_DRIVER_FUNCTIONS(JAX_CUTLASS_FIND)
}

void Driver::Check(CUresult status, const char* action) const {
  if (status == CUDA_SUCCESS) return;
  const char *name = nullptr, *text = nullptr;
  cuGetErrorName(status, &name);
  cuGetErrorString(status, &text);
  throw std::runtime_error(std::string(action) + " failed with " + (name ? name : std::to_string(status)) + ": " +
                           (text ? text : "unknown error"));
}

ScopedContext::ScopedContext(const Driver& driver, CUstream stream) : driver_(driver) {
  CUcontext context;
  driver.Check(driver.cuStreamGetCtx(stream, &context), "finding the stream's context");
  driver.Check(driver.cuCtxGetId(context, &id_), "identifying the context");
  driver.Check(driver.cuCtxPushCurrent(context), "entering the context");
}

ScopedContext::~ScopedContext() {
  CUcontext context;
  driver_.cuCtxPopCurrent(&context);
}

}  // namespace jax_cutlass
