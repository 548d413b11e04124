// Stand-ins for what an extension usually asks of PyTorch's CUDA libraries. They lead to the stand-in runtime.
// Where PyTorch's releases differ in a function's parameters, each form is here.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/cuda/CUDAStream.h>

namespace c10::cuda {

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex current_device() { return 0; }
DeviceIndex ExchangeDevice(DeviceIndex) { return 0; }
DeviceIndex MaybeExchangeDevice(DeviceIndex) { return 0; }
cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device) { return cudaSetDevice(device); }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
void device_synchronize() {}

CUDAStream getDefaultCUDAStream(DeviceIndex) {
    return CUDAStream(CUDAStream::UNCHECKED, Stream(Stream::DEFAULT, Device(kCUDA, 0)));
}
CUDAStream getCurrentCUDAStream(DeviceIndex) { return getDefaultCUDAStream(0); }
CUDAStream getStreamFromPool(bool, DeviceIndex) { return getDefaultCUDAStream(0); }
void setCurrentCUDAStream(CUDAStream) {}
cudaStream_t CUDAStream::stream() const { return nullptr; }

void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool) {
    TORCH_CHECK(!error, "CUDA error: ", cudaGetErrorString(cudaGetLastError()));
}
void c10_cuda_check_implementation(int32_t error, const char* file, const char* function, int line, bool) {
    c10_cuda_check_implementation(error, file, function, uint32_t(line), false);
}

}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp* getCurrentDeviceProperties() {
    static cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties, 0);
    return &properties;
}
cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) { return getCurrentDeviceProperties(); }
int warp_size() { return 32; }

}  // namespace at::cuda

// Guards that serve any kind of device look CUDA's up, which PyTorch has only where it has a GPU.
__attribute__((constructor)) static void add_device_guard() {
    auto& registered = c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)];
    if (!registered.load() || !registered.load()->deviceCount()) {
        registered.store(new c10::impl::NoOpDeviceGuardImpl<c10::kCUDA>);
    }
}
