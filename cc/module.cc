// The XLA FFI handlers, and their Python binding.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "invocation.h"
#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutlass {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Undoes `compressed` of runtime/ffi.py. The attributes of functions that 0.1.0 exported are plain.
//
// Only a call's first run comes here. JAX has then released the GIL, as it must for its own callbacks. Both decoders
// are written in C, so no Python code runs inside XLA.
std::string Unpack(std::string_view attribute) {
  constexpr std::string_view kPrefix = "zlib:";
  if (attribute.substr(0, kPrefix.size()) != kPrefix) return std::string(attribute);
  attribute.remove_prefix(kPrefix.size());
  nb::gil_scoped_acquire acquire;
  try {
    const auto stream =
        nb::module_::import_("binascii").attr("a2b_base64")(nb::bytes(attribute.data(), attribute.size()));
    return std::string(View(nb::cast<nb::bytes>(nb::module_::import_("zlib").attr("decompress")(stream))));
  } catch (const nb::python_error& error) {
    throw std::runtime_error(std::string("the call is damaged: ") + nb::str(error.value()).c_str());
  }
}

Launcher& TheLauncher() {
  static auto* launcher = new Launcher("libcuda.so.1", Unpack);  // XLA's threads may outlive static destructors
  return *launcher;
}

// Aligner in backends/collective/handler.cuh.
const char* Align(CUstream stream, Buffer* buffers, size_t count, const char* (*action)(void*), void* context) {
  thread_local std::string message;
  try {
    TheLauncher().RunStaged(stream, Invocation::Current().site(), buffers, count, [&] {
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
  return Guarded(kernel, [&](Launcher& launcher) {
    launcher.Prepare(stream, Invocation::Current().site(), {kernel, cubin, recipe});
  });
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
    launcher.Launch(stream, Invocation::Current().site(), {kernel, cubin, recipe}, std::move(buffers));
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

// The handlers of collective kernels' libraries, by the attribute `source` of the calls that they serve.
class Libraries {
 public:
  static Libraries& Get() {
    static auto* libraries = new Libraries;  // XLA's threads may outlive static destructors
    return *libraries;
  }

  void Add(const std::string& source, XLA_FFI_Handler* initialize, XLA_FFI_Handler* execute) {
    std::unique_lock lock(mutex_);
    handlers_.try_emplace(source, initialize, execute);
  }

  static XLA_FFI_Error* Forward(XLA_FFI_CallFrame* frame) {
    std::shared_lock lock(Get().mutex_);
    const auto found = Get().handlers_.find(Invocation::Current().Last());
    if (found == Get().handlers_.end())
      return ffi::internal::CreateError(frame->api, ffi::Error::Internal("the call is damaged: its source is unknown"));
    lock.unlock();
    return (frame->stage == XLA_FFI_ExecutionStage_EXECUTE ? found->second.second : found->second.first)(frame);
  }

 private:
  std::shared_mutex mutex_;
  std::map<std::string, std::pair<XLA_FFI_Handler*, XLA_FFI_Handler*>, std::less<>> handlers_;
};

// Runs `Handler` inside an Invocation. XLA's question about a handler's version and traits goes to `Model`.
template <XLA_FFI_Handler* Model, XLA_FFI_Handler* Handler>
XLA_FFI_Error* Invoke(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) return Model(frame);
  Invocation invocation(*frame);
  return Handler(frame);
}

XLA_FFI_Error* InitializeKernel(XLA_FFI_CallFrame* frame) { return kInitialize(frame); }
XLA_FFI_Error* ExecuteKernel(XLA_FFI_CallFrame* frame) { return kExecute(frame); }

template <XLA_FFI_Handler* Initialize, XLA_FFI_Handler* Execute>
nb::dict Stages() {
  nb::dict stages;
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(Invoke<InitializeKernel, Initialize>));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(Invoke<ExecuteKernel, Execute>));
  return stages;
}

// A Python object with the methods `allocate(size)` and `free(address, size)`, in place of XLA's allocator.
class PythonPool final : public Pool {
 public:
  explicit PythonPool(nb::handle pool) : pool_(pool) {}

  CUdeviceptr Allocate(uint64_t size) override {
    nb::gil_scoped_acquire acquire;
    return nb::cast<CUdeviceptr>(pool_.attr("allocate")(size));
  }

  void Free(CUdeviceptr address, uint64_t size) override {
    nb::gil_scoped_acquire acquire;
    if (!pool_.is_none()) pool_.attr("free")(address, size);
  }

 private:
  nb::handle pool_;
};

void LaunchFromPython(Launcher& launcher, uintptr_t stream, const std::string& kernel, nb::bytes cubin,
                      nb::bytes recipe, const std::vector<std::tuple<uintptr_t, uint64_t, bool>>& spans,
                      std::optional<nb::bytes> staging, nb::handle allocator, uintptr_t site_id) {
  const Call call{kernel, View(cubin), View(recipe)};
  std::vector<Buffer> buffers;
  for (const auto& [address, size, is_result] : spans) buffers.push_back({address, size, is_result});
  PythonPool pool(allocator);
  const Site site{reinterpret_cast<void*>(site_id), pool,
                  staging ? std::optional(Hints::Decode(View(*staging))) : std::nullopt};
  nb::gil_scoped_release release;
  launcher.Prepare(reinterpret_cast<CUstream>(stream), site, call);
  launcher.Launch(reinterpret_cast<CUstream>(stream), site, call, buffers);
}

}  // namespace

NB_MODULE(_jax_cutlass_launcher, module) {
  module.def("handlers", Stages<InitializeKernel, ExecuteKernel>);

  // Takes the addresses of a library's own handlers, and returns those to register for it.
  module.def("library_handlers", [](const std::string& source, uintptr_t initialize, uintptr_t execute) {
    Libraries::Get().Add(source, reinterpret_cast<XLA_FFI_Handler*>(initialize),
                         reinterpret_cast<XLA_FFI_Handler*>(execute));
    return Stages<Libraries::Forward, Libraries::Forward>();
  });

  module.def("aligner", [] { return reinterpret_cast<uintptr_t>(&Align); });

  // The same launcher on any driver library, which lets it be tested without XLA or a GPU.
  using namespace nb::literals;
  nb::class_<Launcher>(module, "Launcher")
      .def("__init__", [](Launcher* self, const std::string& driver) { new (self) Launcher(driver, Unpack); })
      .def("launch", LaunchFromPython, "stream"_a, "kernel"_a, "cubin"_a, "recipe"_a, "buffers"_a,
           "staging"_a.none() = nb::none(), "pool"_a.none() = nb::none(), "site"_a = 0);
}

}  // namespace jax_cutlass
