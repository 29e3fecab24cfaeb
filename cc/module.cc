// The XLA FFI handlers, and their Python binding.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutlass {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

Launcher& TheLauncher() {
  static auto* launcher = new Launcher("libcuda.so.1");  // XLA's threads may outlive static destructors
  return *launcher;
}

// Aligner in kernels/collective/handler.cuh.
const char* Align(CUstream stream, Buffer* buffers, size_t count, const char* (*action)(void*), void* context) {
  thread_local std::string message;
  try {
    TheLauncher().RunAligned(stream, buffers, count, [&] {
      if (const char* error = action(context)) throw std::runtime_error(error);
    });
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

// Runs `action` on the process's launcher. No exception may cross into XLA.
template <class Action>
ffi::Error Guarded(std::string_view kernel, Action action) {
  try {
    action(TheLauncher());
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string(kernel) + ": " + error.what());
  }
}

// XLA packs items of four bits two to a byte, but counts a byte for each.
uint64_t StoredBytes(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  const bool packed = type == ffi::DataType::S4 || type == ffi::DataType::U4 || type == ffi::DataType::F4E2M1FN;
  return packed ? (buffer.element_count() + 1) / 2 : buffer.size_bytes();
}

ffi::Error Initialize(CUstream stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view kernel,
                      std::string_view cubin, std::string_view recipe) {
  return Guarded(kernel, [&](Launcher& launcher) { launcher.Prepare(stream, {kernel, cubin, recipe}); });
}

ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view kernel,
                   std::string_view cubin, std::string_view recipe) {
  return Guarded(kernel, [&](Launcher& launcher) {
    std::vector<Buffer> buffers;
    const auto add = [&](const ffi::AnyBuffer& buffer, bool is_result) {
      buffers.push_back({reinterpret_cast<uintptr_t>(buffer.untyped_data()), StoredBytes(buffer), is_result});
    };
    for (size_t i = 0; i < operands.size(); ++i) add(operands.get<ffi::AnyBuffer>(i).value(), false);
    for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value(), true);
    launcher.Launch(stream, {kernel, cubin, recipe}, std::move(buffers));
  });
}

template <ffi::ExecutionStage Stage>
auto Binding() {
  return ffi::Ffi::Bind<Stage>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("kernel")
      .template Attr<std::string_view>("cubin")
      .template Attr<std::string_view>("recipe");
}

XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, Binding<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute, Binding<ffi::ExecutionStage::kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});

std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

}  // namespace

NB_MODULE(_jax_cutlass_launcher, module) {
  module.def("handlers", [] {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(kInitialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(kExecute));
    return stages;
  });

  module.def("aligner", [] { return reinterpret_cast<uintptr_t>(&Align); });

  // The same launcher on any driver library, which lets it be tested without XLA or a GPU.
  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<const std::string&>())
      .def("launch", [](Launcher& launcher, uintptr_t stream, const std::string& kernel, nb::bytes cubin,
                        nb::bytes recipe, const std::vector<std::tuple<uintptr_t, uint64_t, bool>>& spans) {
        const Call call{kernel, View(cubin), View(recipe)};
        std::vector<Buffer> buffers;
        for (const auto& [address, size, is_result] : spans) buffers.push_back({address, size, is_result});
        nb::gil_scoped_release release;
        launcher.Prepare(reinterpret_cast<CUstream>(stream), call);
        launcher.Launch(reinterpret_cast<CUstream>(stream), call, buffers);
      });
}

}  // namespace jax_cutlass
