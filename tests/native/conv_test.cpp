// Every convolution plan, and the epilogue gradient's, against the plain-loop reference.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "checker.h"
#include "cpu/runtime/moments.h"
#include "epilogue_grad_case.h"
#include "geometries.h"
#include "operands.h"
#include "reference.h"

namespace dilconv::test {
namespace {

using std::to_string;

// Emulation is slow.
#ifdef DILCONV_TEST_CUDA
constexpr int kCases = 264;
constexpr bool kOnCpu = false;
#else
constexpr int kCases = 480;
constexpr bool kOnCpu = true;
#endif

struct alignas(kWorkspaceAlignment) Aligned {
  char bytes[kWorkspaceAlignment];
};

void pack(Plan plan, const std::vector<Memory>& buffers) {
  plan.run = plan.packing.pack;
  execute(plan, buffers);
}

class ConvCase {
 public:
  explicit ConvCase(unsigned seed, ConvProblem (*draw)(Random&) = nullptr)
      : random_(seed), p_(draw ? draw(random_) : draw_geometry(seed % kFamilies, random_)) {
    p_.pass = static_cast<Pass>(seed / kFamilies % 3);
    for (bool& causal : p_.causal) causal = kOnCpu && random_.one_in(3);
    quantized_ = p_.pass == Pass::forward && random_.one_in(4);
    p_.dtype = quantized_ ? DType::int8 : draw_float_type(random_);
    integers_ = quantized_ || !random_.one_in(3);
    // Halves are as exact as integers, but only integers make the tiled algorithms count.
    unit_ = seed / (3 * kFamilies) % 3 == 1 ? 1 : 0.5;
    make_operands();
    make_epilogue();
    make_prologue();
    p_.epilogue.moments = kOnCpu && p_.pass == Pass::forward && random_.one_in(2);
    moment_rows_ = p_.epilogue.moments ? random_.pick<Index>({1, p_.batch}) : 0;
    frozen_ = kOnCpu && p_.pass != Pass::weight_grad && random_.one_in(3);
    compute_expected();
  }

  void run(const Configuration& configuration) {
    const char* pass =
        std::array{"forward", "input_grad", "weight_grad"}[static_cast<int>(p_.pass)];
    Settings settings = configuration.settings;
    const bool has_dot_products = quantized_ || p_.dtype == DType::bfloat16;
    if (!settings.dot_products && !has_dot_products) return;  // It would repeat the same kernels.
    settings.frozen = frozen_;
    // With a small cache, even these problems are cut every way.
    if (kOnCpu && random_.one_in(2)) settings.caches = {8 << 10, 64 << 10, 1 << 20, 2};
    if (frozen_ && random_.one_in(4)) settings.most_packed_bytes = random_.between(0, 20000);
    for_each_accepting(pass, pass + describe() + "\n  " + configuration.name,
                       backend::plan_conv(p_, settings), [&](const Plan& plan) {
                         if (plan.packing.bytes > (frozen_ ? settings.most_packed_bytes : 0)) {
                           fail("the packed weight is larger than allowed");
                         }
                         check(plan);
                       });
    if (!kOnCpu && p_.pass != Pass::weight_grad)
      require_refusal_of_prologue(configuration.settings);
  }

 private:
  void require_refusal_of_prologue(const Settings& settings) const {
    ConvProblem problem = p_;
    problem.prologue.activation = Activation::relu;
    for (const Plan& plan : backend::plan_conv(problem, settings)) {
      if (plan.refusal.empty()) fail(plan.algorithm + " would ignore a prologue");
    }
  }

  int written() const { return std::array{kOutput, kInput, kWeight}[static_cast<int>(p_.pass)]; }
  int source() const { return p_.pass == Pass::input_grad ? kOutput : kInput; }
  Index source_channels() const {
    return p_.groups * (source() == kInput ? p_.in_channels : p_.out_channels);
  }
  Index result_channels() const {
    return p_.groups * (p_.pass == Pass::forward ? p_.out_channels : p_.in_channels);
  }

  Tensor make_tensor(int buffer) {
    const auto& [d, h, w] = p_.axes;
    const Shape shape =
        buffer == kWeight
            ? Shape{p_.groups * p_.out_channels, p_.in_channels, d.taps, h.taps, w.taps}
        : buffer == kInput || (buffer == kSide && written() == kInput)
            ? Shape{p_.batch, p_.groups * p_.in_channels, d.input, h.input, w.input}
            : Shape{p_.batch, p_.groups * p_.out_channels, d.output, h.output, w.output};
    const bool quads = quantized_ && buffer != kWeight && shape[1] % 4 == 0 && random_.one_in(2);
    Tensor tensor(p_.dtype, shape,
                  quads ? Format::quads : draw_format(format_, buffer == written(), random_),
                  random_);
    // The ends of the int8 range are where 16-bit partial sums saturate.
    const bool ends = random_.one_in(3);
    if (buffer != written()) {
      tensor.fill([&]() -> double {
        if (quantized_) return ends ? random_.pick({-128, 127}) : random_.between(-128, 127);
        return integers_ ? unit_ * random_.between(-3, 3) : random_.normal();
      });
    }
    return tensor;
  }

  void make_operands() {
    format_ = random_.pick({Format::channels_first, Format::channels_last});
    for (int buffer : {kInput, kWeight, kOutput}) tensors_[buffer] = make_tensor(buffer);
    p_.input = tensors_[kInput].strides();
    p_.weight = tensors_[kWeight].strides();
    p_.output = tensors_[kOutput].strides();
    if (p_.pass != Pass::weight_grad && !quantized_ && random_.one_in(5)) {
      Tensor& read = tensors_[source()];
      read.set(random_.between(0, read.values().size() - 1), NAN);
    }
  }

  // Powers of two keep integer cases exact, and make ties for int8 to round.
  double draw_scale(double unit) {
    const bool exact = quantized_ ? random_.one_in(2) : integers_;
    return unit * (exact ? random_.pick({0.5, 1.0, -2.0}) : static_cast<float>(random_.normal()));
  }

  void make_vector_of(int buffer, Index size, double unit) {
    tensors_[buffer] = make_vector(p_.dtype, size, random_);
    tensors_[buffer].fill([&] { return draw_scale(unit); });
  }

  void make_epilogue() {
    if (p_.pass == Pass::weight_grad) return;
    if (random_.one_in(2)) make_vector_of(kBias, result_channels(), 2);
    if (!quantized_ && random_.one_in(3)) return;
    const double unit = quantized_ ? 0x1p-9 : 0.25;
    // Snake, the last of the CPU's activations, needs the operands that only a prologue has.
    const int activations = quantized_ ? 2 : kOnCpu ? kActivations - 1 : kCommonActivations;
    p_.epilogue = {static_cast<Activation>(random_.between(0, activations - 1)), 0.25,
                   draw_scale(unit), draw_scale(1)};
    if (random_.one_in(2)) make_vector_of(kConvScale, result_channels(), unit);
    if (random_.one_in(2)) {
      tensors_[kSide] = make_tensor(kSide);
      p_.side = tensors_[kSide].strides();
      if (random_.one_in(2)) make_vector_of(kSideScale, 1, 1);
      p_.epilogue.side_after_activation = random_.one_in(2);
    }
    if (!quantized_ && random_.one_in(3)) tensors_[kPreactivation] = tensors_[written()].twin();
    if (kOnCpu && !quantized_ && random_.one_in(2)) make_vector_of(kSlope, 1, 0.25);
  }

  void make_prologue() {
    if (!kOnCpu || quantized_ || !random_.one_in(3)) return;
    // Only the piecewise linear activations keep integer cases exact.
    const int last = integers_ ? static_cast<int>(Activation::leaky_relu) : kActivations - 1;
    p_.prologue = {!random_.one_in(4), static_cast<Activation>(random_.between(0, last)), 0.25};
    const int operands = operand_count(p_.prologue.activation);
    if (operands > 1 && random_.one_in(2)) make_vector_of(kInputSlopes, source_channels(), 1);
    if (operands > 2) make_vector_of(kInputGains, source_channels(), 1);
    if (!p_.prologue.scaled) return;
    p_.prologue.per_sample = random_.one_in(2);
    const Index size = source_channels() * (p_.prologue.per_sample ? p_.batch : 1);
    make_vector_of(kInputScale, size, 1);
    make_vector_of(kInputShift, size, 1);
    if (random_.one_in(2)) make_vector_of(kInputCentre, size, 1);
  }

  void apply_prologue(std::array<Values, kConvBuffers>& values) const {
    const Index cells = source() == kInput ? p_.input_cells() : p_.output_cells();
    const auto at = [&](int buffer, Index i, double otherwise) {
      return tensors_[buffer] ? values[buffer][i] : otherwise;
    };
    Values& read = values[source()];
    for (std::size_t i = 0; p_.prologue.any() && i < read.size(); ++i) {
      const Index channel = i / cells % source_channels();
      const Index own = p_.prologue.per_sample ? i / cells : channel;
      const double scaled =
          (read[i] - at(kInputCentre, own, 0)) * at(kInputScale, own, 1) + at(kInputShift, own, 0);
      read[i] = evaluate(p_.prologue.activation, scaled,
                         at(kInputSlopes, channel, p_.prologue.negative_slope),
                         at(kInputGains, channel, 0));
    }
  }

  void compute_expected() {
    std::array<Values, kConvBuffers> values;
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = tensors_[i].values();
    apply_prologue(values);
    const Sums sums = convolve(p_, values[kInput], values[kWeight], values[kOutput]);
    const Index cells = p_.pass == Pass::forward ? p_.output_cells() : p_.input_cells();
    const auto at = [&](int buffer, std::size_t i, double otherwise) {
      return tensors_[buffer] ? values[buffer][i] : otherwise;
    };
    const double slope = at(kSlope, 0, p_.epilogue.negative_slope);
    double largest_scale = 0;
    for (std::size_t i = 0; i < sums.values.size(); ++i) {
      const Index channel = i / cells % result_channels();
      const double scale = at(kConvScale, channel, p_.epilogue.conv_scale);
      const double side = at(kSide, i, 0), bias = at(kBias, channel, 0);
      const double side_scale = at(kSideScale, 0, p_.epilogue.side_scale);
      const double late_side = p_.epilogue.side_after_activation ? side : 0;
      const double early_side = p_.epilogue.side_after_activation ? 0 : side;
      double t = scale * sums.values[i] + side_scale * early_side + bias;
      if (quantized_) {
        const float scaled = static_cast<float>(sums.values[i]) * static_cast<float>(scale);
        t = std::fmaf(early_side, side_scale, scaled) + static_cast<float>(bias);
      }
      argument_.push_back(t);
      t = activate(p_.epilogue.activation, slope, t);
      expected_.push_back(
          quantized_
              ? std::clamp(std::nearbyintf(std::fmaf(late_side, side_scale, t)), -128.f, 127.f)
              : t + side_scale * late_side);
      largest_scale = std::max(largest_scale, std::fabs(scale));
    }
    least_norm_ = std::max(largest_scale * sums.norm, norm_of(argument_));
  }

  void execute_once(const Plan& plan) {
    tensors_[written()].poison();
    tensors_[kPreactivation].poison();
    std::vector<Memory> buffers;
    for (const Tensor& tensor : tensors_) buffers.push_back(tensor.memory());
    if (plan.packing.bytes > 0) buffers[kPackedWeight] = packed_weight(plan, buffers);
    sums_.assign(moment_rows_ * result_channels(), {});
    cpu::Moments moments(sums_.data(), moment_rows_, result_channels());
    if (plan.gives_moments) buffers[kMoments] = {&moments, sizeof moments};
    execute(plan, buffers);
  }

  // Packed by the first plan with this layout, so that plans which wrongly share one fail.
  Memory packed_weight(const Plan& plan, const std::vector<Memory>& buffers) {
    std::vector<Aligned>& packed = packed_[plan.packing.layout];
    if (!packed.empty()) return {packed.data(), plan.packing.bytes};
    packed.resize(ceil_div(plan.packing.bytes, sizeof(Aligned)));
    std::memset(packed.data(), 0xff, plan.packing.bytes);
    std::vector<Memory> only_weights(kConvBuffers);
    only_weights[kWeight] = buffers[kWeight];
    only_weights[kPackedWeight] = {packed.data(), plan.packing.bytes};
    pack(plan, only_weights);
    return only_weights[kPackedWeight];
  }

  void check(const Plan& plan) {
    execute_once(plan);
    const Tensor& result = tensors_[written()];
    const bool exact = quantized_ || (integers_ && (unit_ == 1 || !transforms_tiles(plan)));
    const bool piecewise_linear = p_.epilogue.activation <= Activation::leaky_relu;
    const double limit = error_limit(p_.dtype, plan);
    compare("result", result, expected_, p_.dtype, exact && piecewise_linear ? 0 : limit,
            least_norm_);
    if (tensors_[kPreactivation]) {
      compare("preactivation", tensors_[kPreactivation], argument_, p_.dtype, exact ? 0 : limit,
              least_norm_);
    }
    if (plan.gives_moments) check_moments();
    if (!integers_ && random_.one_in(3)) {
      const Values first = result.values();
      execute_once(plan);
      compare("repeated result", result, first, p_.dtype, 0);
    }
    const int axis = kOnCpu ? random_.between(kAxes - p_.rank, kAxes - 1) : 0;
    if (p_.causal[axis] && !integers_ && p_.pass != Pass::weight_grad) check_causality(plan, axis);
  }

  void check_moments() {
    const Index channels = result_channels(), count = moment_rows_ * channels;
    const Values result = tensors_[kOutput].values();
    Tensor actual = make_vector(DType::float32, 2 * count, random_);
    float* const means = static_cast<float*>(actual.memory().data);
    cpu::Moments(sums_.data(), moment_rows_, channels)
        .write(channels, 1.0 * result.size() / count, means, means + count);
    compare("moments", actual, moments_of(result, p_.batch, channels, channels, moment_rows_ > 1),
            DType::float32, 1e-5);
  }

  // Changes the source from some cell on. No bit may change in the results that come before it.
  void check_causality(const Plan& plan, int a) {
    Tensor &read = tensors_[source()], &result = tensors_[written()];
    const Axis& axis = p_.axes[a];
    const bool forward = p_.pass == Pass::forward;
    if (read.strides().spatial[a] == 0) return;
    const auto position = [&](Index element, bool in_input) {
      const auto size = in_input ? &Axis::input : &Axis::output;
      for (int inner = kAxes - 1; inner > a; --inner) element /= p_.axes[inner].*size;
      return element % axis.*size;
    };
    const Index cut = random_.between(0, (forward ? axis.input : axis.output) - 1);
    const Values original = read.values(), before = result.values();
    for (std::size_t i = 0; i < original.size(); ++i) {
      if (position(i, forward) >= cut) read.set(i, 1 - original[i]);
    }
    execute_once(plan);
    Values expected = result.values();
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const Index at = position(i, !forward);
      if (forward ? axis.source(at, axis.taps - 1) < cut : at < axis.source(cut, 0)) {
        expected[i] = before[i];
      }
    }
    compare("result before a change", result, expected, p_.dtype, 0);
    for (std::size_t i = 0; i < original.size(); ++i) read.set(i, original[i]);
  }

  std::string describe() const {
    std::string text = std::string(" ") + name_of(p_.dtype) +
                       (integers_ ? " integers" : " normal") + " batch=" + to_string(p_.batch) +
                       " groups=" + to_string(p_.groups) +
                       " channels=" + to_string(p_.in_channels) + ">" + to_string(p_.out_channels) +
                       " activation=" + to_string(static_cast<int>(p_.epilogue.activation)) +
                       (p_.epilogue.side_after_activation ? " then side" : "") +
                       (p_.prologue.any() ? " prologue" : "") + (frozen_ ? " frozen" : "");
    for (const bool* causal = p_.causal; const Axis& a : p_.axes) {
      text += " (" + to_string(a.input) + ">" + to_string(a.output) + " k" + to_string(a.taps) +
              " s" + to_string(a.stride) + " d" + to_string(a.dilation) + " p" + to_string(a.pad) +
              (*causal++ ? " causal)" : ")");
    }
    return text + "\n  strides: input " + tensors_[kInput].describe() + "; weight " +
           tensors_[kWeight].describe() + "; output " + tensors_[kOutput].describe() + "; side " +
           tensors_[kSide].describe();
  }

  Random random_;
  ConvProblem p_;
  bool quantized_, integers_, frozen_;
  std::map<std::string, std::vector<Aligned>> packed_;
  double unit_;
  Format format_;
  std::array<Tensor, kConvBuffers> tensors_;
  Values argument_, expected_;
  double least_norm_;
  Index moment_rows_;
  std::vector<cpu::Moments::Sums> sums_;
};

// Every plan that packs a frozen weight takes its subnormal values for zeros.
void run_subnormal_case(unsigned seed) {
  Random random(seed);
  ConvProblem p = draw_ordinary(random);
  const auto& [d, h, w] = p.axes;
  const auto make = [&](Shape shape, double value) {
    Tensor tensor(DType::float32, shape, Format::channels_last, random);
    tensor.fill([&] { return value; });
    return tensor;
  };
  Tensor input = make({p.batch, p.groups * p.in_channels, d.input, h.input, w.input}, 0x1p100);
  Tensor weight =
      make({p.groups * p.out_channels, p.in_channels, d.taps, h.taps, w.taps}, 0x1p-130);
  Tensor output = make({p.batch, p.groups * p.out_channels, d.output, h.output, w.output}, 0);
  p.input = input.strides();
  p.weight = weight.strides();
  p.output = output.strides();
  const Values zeros = output.values();
  Settings settings = configurations(seed).back().settings;
  settings.frozen = true;
  const auto check = [&](const Plan& plan) {
    if (plan.packing.bytes == 0) return;
    std::vector<Aligned> packed(ceil_div(plan.packing.bytes, sizeof(Aligned)));
    std::vector<Memory> buffers{input.memory(), weight.memory(), output.memory()};
    buffers.resize(kConvBuffers);
    buffers[kPackedWeight] = {packed.data(), plan.packing.bytes};
    pack(plan, buffers);
    output.poison();
    execute(plan, buffers);
    compare("result of subnormal weights", output, zeros, DType::float32, 0);
  };
  for_each_accepting("forward", "subnormal weights", backend::plan_conv(p, settings), check);
}

void run_case(unsigned seed) {
  ConvCase conv(seed);
  for (const Configuration& configuration : configurations(seed / (3 * kFamilies))) {
    conv.run(configuration);
  }
  if (!kOnCpu) ConvCase(seed, draw_aligned_depthwise).run(configurations(seed)[0]);
  if (kOnCpu && seed % 3 == 0) {
    ConvCase ordinary(seed, draw_ordinary);
    for (const Configuration& configuration : configurations(seed)) ordinary.run(configuration);
  }
  if (kOnCpu && seed % 5 == 0) {
    ConvCase long_kernel(seed, draw_long_kernel);
    for (const Configuration& configuration : configurations(seed)) long_kernel.run(configuration);
  }
  if (kOnCpu && seed % 16 == 0) run_subnormal_case(seed);
  if (seed % 7 == 0) run_epilogue_grad_case(seed);
}

}  // namespace
}  // namespace dilconv::test

int main(int argc, char** argv) {
  return dilconv::test::run_cases(argc, argv, dilconv::test::kCases, dilconv::test::run_case);
}
