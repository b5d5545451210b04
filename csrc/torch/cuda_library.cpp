// The CUDA back end, on torch's streams and caching allocator. It is a library of its own.
#include <cuda_runtime_api.h>

#include <memory>

#include "cuda/conv/backend.h"
#include "cuda/window/backend.h"
#include "torch/backend.h"

namespace dilconv::ops {
namespace {

void require(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Makes a device current for as long as it lives.
class OnDevice {
 public:
  explicit OnDevice(Device device) {
    CUDAGuardHandle guard = nullptr;
    require_success(aoti_torch_create_cuda_guard(device.index, &guard), "select a GPU");
    guard_.reset(guard);
    require_success(aoti_torch_get_current_cuda_stream(device.index, &stream_), "find a stream");
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_); }

 private:
  std::unique_ptr<CUDAGuardOpaque, decltype(&aoti_torch_delete_cuda_guard)> guard_{
      nullptr, aoti_torch_delete_cuda_guard};
  void* stream_ = nullptr;
};

auto recorded_event(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  require(cudaEventCreate(&event));
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owned(event, cudaEventDestroy);
  require(cudaEventRecord(event, stream));
  return owned;
}

class CudaBackend : public Backend {
 public:
  CudaBackend()
      : Backend({cuda::plan_conv, cuda::plan_epilogue_grad, cuda::plan_window, cuda::plan_scatter,
                 cuda::plan_scan}) {
    register_backend(aoti_torch_device_type_cuda(), this);
  }

  void run(const Step& step, std::size_t workspace, const Buffers& buffers,
           Device device) const override {
    const OnDevice current(device);
    // The caching allocator reuses the block only for later work on this same stream.
    const Tensor memory({{static_cast<Index>(workspace)}, {1}, aoti_torch_dtype_uint8(), device});
    step(buffers, {memory.mutable_data(), nullptr, current.stream()});
  }

  double seconds(const std::function<void()>& work, Device device) const override {
    const OnDevice current(device);
    const auto start = recorded_event(current.stream());
    work();
    const auto end = recorded_event(current.stream());
    require(cudaEventSynchronize(end.get()));
    float milliseconds = 0;
    require(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    return milliseconds * 1e-3;
  }

  bool is_capturing(Device device) const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    require(cudaStreamIsCapturing(OnDevice(device).stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  void describe(Device device, Settings& settings) const override {
    require(cudaDeviceGetAttribute(&settings.multiprocessors, cudaDevAttrMultiProcessorCount,
                                   device.index));
  }
};

[[maybe_unused]] const Backend* const kRegistered = new CudaBackend;

}  // namespace
}  // namespace dilconv::ops
