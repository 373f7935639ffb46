// Tells a CPU-only PyTorch that it has two CUDA devices and cuDNN.
// The interfaces are c10/core/impl/DeviceGuardImplInterface.h and ATen/detail/CUDAHooksInterface.h.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr c10::DeviceIndex kDeviceCount = 2;
thread_local c10::DeviceIndex selected = 0;

c10::Device selected_device() { return {c10::kCUDA, selected}; }

// Each device has one stream, on which work is done at once. So every event has happened.
struct DeviceSwitch final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return selected_device(); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    selected = device.has_index() ? device.index() : selected;
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = selected_device();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : selected_device());
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, DeviceSwitch);

// The CPU's kernels draw from these, so they are the CPU's own kind, and only this list tells.
std::vector<at::Generator>& device_generators() {
  static auto* generators = new std::vector<at::Generator>;
  return *generators;
}

namespace at {

// PyTorch looks this class up by its name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}

  Generator getNewGenerator(DeviceIndex) const override {
    return *device_generators().insert(device_generators().end(), detail::createCPUGenerator());
  }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }

  int getNumGPUs() const override { return kDeviceCount; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex current_device() const override { return selected; }
  DeviceIndex getCurrentDevice() const override { return selected; }

  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  bool supportsBFloat16RNNWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 92400; }
  long versionRuntimeCuDNN() const override { return versionCuDNN(); }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" int selected_index() { return selected; }
extern "C" void select_index(int index) { selected = index; }
