// One kind of device, as the executor sees it. A library registers its own when it is loaded.
#pragma once

#include "core/plan.h"
#include "torch/tensor.h"

namespace dilconv::ops {

// A back end's entry points, one for each kind of problem.
struct Planners {
  template <class Problem>
  using For = std::vector<Plan> (*)(const Problem&, const Settings&);

  For<ConvProblem> conv;
  For<EpilogueGradProblem> epilogue_grad;
  For<WindowProblem> window;
  For<ScatterProblem> scatter;
  For<ScanProblem> scan;
  For<MomentsProblem> moments = nullptr;
};

class Backend {
 public:
  explicit Backend(Planners planners) : planners_(planners) {}
  virtual ~Backend() = default;

  // Every algorithm's answer, refusals included. None where no kernel takes the dtype.
  std::vector<Plan> plan(const Work::Problem& problem, Settings settings, Device device) const;

  // To its end on CPU, and on the current stream on CUDA.
  virtual void run(const Step& step, std::size_t workspace, const Buffers& buffers,
                   Device device) const = 0;
  // How long the device takes over what `work` runs on it. By default, the time that `work` takes.
  virtual double seconds(const std::function<void()>& work, Device device) const;
  // Whether kernels are being recorded into a graph, and so cannot be timed.
  virtual bool is_capturing(Device) const { return false; }

 private:
  // Fills in the settings that only the device knows.
  virtual void describe(Device, Settings&) const {}

  Planners planners_;
};

// Replaces any other for this type of device. It must outlive every op call.
void register_backend(std::int32_t device_type, const Backend* backend);
// Null if there is none.
const Backend* backend_for(Device device);

// The CPU back end's ParallelFor, and its number of threads.
void on_torch_threads(int count, const std::function<void(int)>& body);
int torch_threads();

}  // namespace dilconv::ops
