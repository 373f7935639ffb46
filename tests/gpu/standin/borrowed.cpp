// Runs an operator's CPU kernel for CUDA tensors, whose memory is the host's.
// Like a real kernel, it refuses tensors that lie on different devices.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <set>

extern "C" int selected_index();
std::vector<at::Generator>& device_generators();

namespace {

using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Storage;

// Hands out host memory under a device's name. Copy-on-write needs an allocator of its own kind.
struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(Device(c10::kCUDA, selected_index()));
    return memory;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} device_allocator;

// Returns a tensor with the layout of `model`, on `storage` and so on that storage's device.
Tensor header(const Tensor& model, Storage storage) {
  const auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// A zero tensor has no memory to lend.
Tensor zeros_on(Device device, const Tensor& model) {
  return at::_efficientzerotensor(model.sizes(), model.options().device(device));
}

// Gives `target` the memory of a storage that a CPU kernel has made, and leaves that one borrowing.
void take_over(const Storage& target, const Storage& host, Device device) {
  void* address = host.mutable_data();
  c10::DataPtr memory = host.set_data_ptr(c10::DataPtr(address, c10::kCPU));
  memory.unsafe_set_device(device);
  target.set_data_ptr_noswap(std::move(memory));
  target.set_nbytes(host.nbytes());
}

IValue with_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t place = 0; place < items.size(); ++place) {
    items.set(place, with_tensors(items.get(place), change));
  }
  return items;
}

bool contains(const std::string& text, const char* part) { return text.find(part) != text.npos; }

// The tensors of one call, as the CPU's kernel sees them.
class Loan {
 public:
  Tensor to_host(const Tensor& tensor, bool is_written) {
    if (tensor._is_zerotensor()) return zeros_on(c10::kCPU, tensor);
    for (auto& entry : tensors_) {
      if (entry.device.is_same(tensor)) {
        entry.is_written |= is_written;
        return entry.host;
      }
    }
    tensors_.push_back({tensor, header(tensor, host_storage(tensor.storage(), is_written)), is_written});
    return tensors_.back().host;
  }

  // A kernel may have resized the tensors that it wrote.
  void settle() {
    for (auto& [device, host] : storages_) {
      if (device.data() != host.data()) take_over(device, host, device.device());
    }
    for (auto& [device, host, is_written] : tensors_) {
      if (is_written && (device.sizes() != host.sizes() || device.strides() != host.strides())) {
        device.unsafeGetTensorImpl()->set_sizes_and_strides(
            host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

  Tensor from_host(const Tensor& result, Device device) {
    for (auto& entry : tensors_) {
      if (entry.host.is_same(result)) return entry.device;
    }
    if (!result.is_cpu() || !result.has_storage()) return result;
    if (result._is_zerotensor()) return zeros_on(device, result);
    for (auto& [own, host] : storages_) {
      if (host.is_alias_of(result.storage())) return header(result, own);
    }
    if (!device.is_cuda()) return result;
    Storage own(Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device), &device_allocator, true);
    take_over(own, result.storage(), device);
    storages_.emplace_back(own, result.storage());
    return header(result, own);
  }

 private:
  Storage host_storage(const Storage& own, bool is_written) {
    void* address = is_written ? own.mutable_data() : const_cast<void*>(own.data());
    for (auto& [device, host] : storages_) {
      if (device.is_alias_of(own)) return host;
    }
    Storage host(Storage::use_byte_size_t(), own.nbytes(), c10::DataPtr(address, c10::kCPU),
                 c10::GetCPUAllocator(), true);
    storages_.emplace_back(own, host);
    return host;
  }

  struct Entry {
    Tensor device, host;
    bool is_written;
  };
  std::vector<Entry> tensors_;
  std::vector<std::pair<Storage, Storage>> storages_;
};

// The devices draw from a state of their own, so code that restores only the CPU's is caught.
Tensor& device_random_state() {
  static Tensor* state = new Tensor(at::detail::createCPUGenerator(1).get_state());
  return *state;
}

class DrawingOnDevice {
 public:
  DrawingOnDevice() : lock_(mutex_), generator_(at::detail::getDefaultCPUGenerator()) {
    of_host_ = generator_.get_state();
    generator_.set_state(device_random_state());
  }

  ~DrawingOnDevice() {
    device_random_state() = generator_.get_state();
    generator_.set_state(of_host_);
  }

 private:
  static inline std::recursive_mutex mutex_;
  std::lock_guard<std::recursive_mutex> lock_;
  at::Generator generator_;
  Tensor of_host_;
};

// Whether CUDA's kernel takes this argument from any device, by the `device_check: NoCheck`
// entries of native_functions.yaml.
bool may_lie_anywhere(const std::string& name, const std::string& argument) {
  static const std::set<std::string> names = {"copy_", "_to_copy", "is_set_to", "_ctc_loss"};
  const bool reads_no_element = contains(name, "_like") || name.starts_with("new_");
  const bool is_index = argument == "indices" && contains(name, "index");
  return names.contains(name) || reads_no_element || is_index ||
         (argument == "lengths" && contains(name, "pack"));
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(std::strlen("aten::"));
  const size_t first = stack->size() - schema.arguments().size();
  std::optional<Device> common, any, requested;
  Loan loan;
  for (size_t place = first; place < stack->size(); ++place) {
    IValue& value = (*stack)[place];
    const auto& argument = schema.arguments()[place - first];
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    if (value.isDevice() && (requested = value.toDevice())->is_cuda()) {
      if (!requested->has_index()) requested->set_index(selected_index());
      value = Device(c10::kCPU);
    }
    TORCH_CHECK(!value.isGenerator() || std::ranges::count(device_generators(), value.toGenerator()),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    value = with_tensors(value, [&](const Tensor& tensor) {
      const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !is_written;
      if (!is_number && !may_lie_anywhere(name, argument.name())) {
        TORCH_CHECK(tensor.is_cuda() && common.value_or(tensor.device()) == tensor.device(),
                    "Expected all tensors to be on the same device, but ", name, " got ",
                    argument.name(), " on ", tensor.device());
        common = tensor.device();
      }
      if (!tensor.is_cuda()) return tensor;
      any = any.value_or(tensor.device());
      return loan.to_host(tensor, is_written);
    });
  }
  const Device device = requested.value_or(any.value_or(Device(c10::kCUDA, selected_index())));
  {
    c10::impl::ExcludeDispatchKeyGuard only_the_kernel(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    std::optional<DrawingOnDevice> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  loan.settle();
  for (size_t place = first; place < stack->size(); ++place) {
    const bool stays = schema.returns()[place - first].alias_info() ||
                       (name == "_pack_padded_sequence" && place > first);  // The batch sizes.
    (*stack)[place] = with_tensors((*stack)[place], [&](const Tensor& result) {
      return loan.from_host(result, stays ? Device(c10::kCPU) : device);
    });
  }
}

}  // namespace

extern "C" void borrow_cpu_kernel(const char* name) {
  static auto* aten = new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

extern "C" void* random_state_address() { return device_random_state().data_ptr(); }
