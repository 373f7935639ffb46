// A zero tensor has no memory, and its product with infinity is zero. Forward mode relies on that.
// It follows _efficientzerotensor_cuda in ATen/native/cuda/TensorFactories.cu.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/TensorFactories.h>
#include <torch/library.h>

extern "C" int selected_index();

namespace {

at::Tensor zero_tensor(
    at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool>) {
  const int index = device && device->has_index() ? device->index() : selected_index();
  static at::native::ZeroTensorAllocator allocators[] = {{{c10::kCUDA, 0}}, {{c10::kCUDA, 1}}};
  const c10::DispatchKeySet keys({c10::DispatchKey::CUDA, c10::DispatchKey::ZeroTensor});
  return at::detail::empty_generic(size, &allocators[index], keys, c10::dtype_or_default(dtype), {});
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("_efficientzerotensor", zero_tensor); }
