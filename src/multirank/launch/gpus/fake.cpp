// A device that is not the CPU, though its memory and its kernels are the CPU's.
// As a GPU does, it refuses to compute with a tensor that is on the host. There is one of it, and
// asking for another is an error.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

// From ATen/autocast_mode.h, which includes every operator and takes a minute to compile.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

namespace {

using at::Tensor;
using c10::Device;
using c10::Stream;
using std::optional;
const Device HERE(c10::kPrivateUse1, 0);
const Stream ONLY(Stream::DEFAULT, HERE);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

void must_exist(optional<Device> device) {
  TORCH_CHECK(!device || device->index() <= 0, "invalid device ordinal: there is no ", *device);
}

// It caches nothing and counts nothing, but `torch.accelerator` wants one that could.
struct Memory final : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    return {data, data, &c10::free_cpu, HERE};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} memory;

// Everything is synchronous, so streams and events have nothing to do.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return HERE.type(); }
  Device exchangeDevice(Device device) const override { return must_exist(device), HERE; }
  Device getDevice() const override { return HERE; }
  void setDevice(Device device) const override { must_exist(device); }
  void uncheckedSetDevice(Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Stream getStream(Device) const noexcept override { return ONLY; }
  Stream getDefaultStream(Device) const override { return ONLY; }
  Stream getNewStream(Device, int) const override { return ONLY; }
  Stream getStreamFromGlobalPool(Device, bool) const override { return ONLY; }
  Stream exchangeStream(Stream) const noexcept override { return ONLY; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr fresh = memory.allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

const bool registered = [] {
  c10::SetAllocator(HERE.type(), &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  must_exist(device);
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device> device, optional<bool>) {
  must_exist(device);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS,
                                           c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& self, at::IntArrayRef size, optional<at::MemoryFormat>) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (self.storage_offset() + self.numel()) * self.itemsize();
  if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  return self;
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size,
                    at::IntArrayRef stride) {
  auto* inner = self.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  stride.empty() ? inner->set_sizes_contiguous(size) : inner->set_sizes_and_strides(size, stride);
  return self;
}

Tensor on_the_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_the_host(to).copy_(on_the_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, to.resize_(from.sizes()), false);
}

void record_stream(Tensor&, Stream) {}

// So that `parameter.data = ...` can move it to the host and back, as offloading does.
bool can_swap_data(const Tensor&, const Tensor&) { return true; }

void as_a_gpu_would(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto refuse = [&](const Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, op.schema().name(),
                " expected all tensors to be on the same device, and one is on the CPU");
  };
  for (const auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
    if (value.isTensor()) refuse(value.toTensor());
    if (value.isTensorList()) for (const Tensor& tensor : value.toTensorVector()) refuse(tensor);
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

template <bool narrow>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::AutocastPrivateUse1);
  auto dtype = narrow ? at::autocast::get_autocast_dtype(HERE.type()) : at::kFloat;
  auto cast = [&](const Tensor& tensor) {
    return at::autocast::cached_cast(dtype, tensor, HERE.type());
  };
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isTensor()) *value = cast(value->toTensor());
    if (value->isTensorList()) *value = c10::fmap(value->toTensorVector(), cast);
  }
  op.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("record_stream", record_stream);
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", static_cast<Tensor (*)(const Tensor&, at::IntArrayRef)>(at::native::view));
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&as_a_gpu_would>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

// The operators of CUDA's two lists that a transformer uses.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  for (auto name : {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv1d",
                    "conv2d", "scaled_dot_product_attention"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<true>>());
  for (auto name : {"layer_norm", "group_norm", "softmax.int", "log_softmax.int", "nll_loss",
                    "mse_loss", "exp", "log", "rsqrt", "pow.Tensor_Scalar"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<false>>());
}

}  // namespace
