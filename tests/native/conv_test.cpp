// Every convolution plan, and the epilogue gradient's, against the plain-loop reference.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>

#include "checker.h"
#include "geometries.h"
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

DType draw_float_type(Random& random) {
  return random.pick({DType::float32, DType::float32, DType::float32, DType::bfloat16,
                      DType::bfloat16, DType::float16, DType::float64});
}

DType scalar_type(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

// Mostly the format that the case's other tensors have.
Format draw_format(Format usual, bool written, Random& random) {
  if (!random.one_in(4)) return usual;
  return random.pick({Format::channels_first, Format::channels_last, Format::scattered,
                      written ? Format::scattered : Format::broadcast});
}

Tensor make_vector(DType dtype, Index size, Random& random) {
  return Tensor(scalar_type(dtype), {1, size, 1, 1, 1}, Format::channels_first, random);
}

double norm_of(const Values& values) {
  double sum = 0;
  for (double value : values) sum += std::isnan(value) ? 0 : value * value;
  return std::sqrt(sum);
}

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
    quantized_ = p_.pass == Pass::forward && random_.one_in(4);
    p_.dtype = quantized_ ? DType::int8 : draw_float_type(random_);
    integers_ = quantized_ || !random_.one_in(3);
    // Halves are as exact as integers, but only integers make Winograd count.
    unit_ = seed / (3 * kFamilies) % 3 == 1 ? 1 : 0.5;
    make_operands();
    make_epilogue();
    make_prologue();
    frozen_ = kOnCpu && p_.pass != Pass::weight_grad && random_.one_in(3);
    compute_expected();
  }

  void run(const Configuration& configuration) {
    const char* pass =
        std::array{"forward", "input_grad", "weight_grad"}[static_cast<int>(p_.pass)];
    Settings settings = configuration.settings;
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
  int source() const { return p_.pass == Pass::forward ? kInput : kOutput; }
  Index source_channels() const {
    return p_.groups * (p_.pass == Pass::forward ? p_.in_channels : p_.out_channels);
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
    p_.epilogue = {static_cast<Activation>(random_.between(0, quantized_ ? 1 : 9)), 0.25,
                   draw_scale(unit), draw_scale(1)};
    if (random_.one_in(2)) make_vector_of(kConvScale, result_channels(), unit);
    if (random_.one_in(2)) {
      tensors_[kSide] = make_tensor(kSide);
      p_.side = tensors_[kSide].strides();
      if (random_.one_in(2)) make_vector_of(kSideScale, 1, 1);
      p_.epilogue.side_after_activation = random_.one_in(2);
    }
    if (!quantized_ && random_.one_in(3)) tensors_[kPreactivation] = tensors_[written()].twin();
  }

  void make_prologue() {
    if (!kOnCpu || p_.pass == Pass::weight_grad || quantized_ || !random_.one_in(3)) return;
    // Only the piecewise linear activations keep integer cases exact.
    p_.prologue = {!random_.one_in(4),
                   static_cast<Activation>(random_.between(0, integers_ ? 3 : 9)), 0.25};
    if (!p_.prologue.scaled) return;
    make_vector_of(kInputScale, source_channels(), 1);
    make_vector_of(kInputShift, source_channels(), 1);
  }

  void apply_prologue(std::array<Values, kConvBuffers>& values) const {
    const Index cells = p_.pass == Pass::forward ? p_.input_cells() : p_.output_cells();
    Values& read = values[source()];
    for (std::size_t i = 0; p_.prologue.any() && i < read.size(); ++i) {
      const Index channel = i / cells % source_channels();
      if (p_.prologue.scaled) {
        read[i] = read[i] * values[kInputScale][channel] + values[kInputShift][channel];
      }
      read[i] = activate(p_.prologue.activation, p_.prologue.negative_slope, read[i]);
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
      t = activate(p_.epilogue.activation, p_.epilogue.negative_slope, t);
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
    const bool exact = quantized_ || (integers_ && (unit_ == 1 || plan.algorithm != "winograd"));
    const bool piecewise_linear = p_.epilogue.activation <= Activation::leaky_relu;
    const double limit = error_limit(p_.dtype, plan);
    compare("result", result, expected_, p_.dtype, exact && piecewise_linear ? 0 : limit,
            least_norm_);
    if (tensors_[kPreactivation]) {
      compare("preactivation", tensors_[kPreactivation], argument_, p_.dtype, exact ? 0 : limit,
              least_norm_);
    }
    if (!integers_ && random_.one_in(3)) {
      const Values first = result.values();
      execute_once(plan);
      compare("repeated result", result, first, p_.dtype, 0);
    }
  }

  std::string describe() const {
    std::string text = std::string(" ") + name_of(p_.dtype) +
                       (integers_ ? " integers" : " normal") + " batch=" + to_string(p_.batch) +
                       " groups=" + to_string(p_.groups) +
                       " channels=" + to_string(p_.in_channels) + ">" + to_string(p_.out_channels) +
                       " activation=" + to_string(static_cast<int>(p_.epilogue.activation)) +
                       (p_.epilogue.side_after_activation ? " then side" : "") +
                       (p_.prologue.any() ? " prologue" : "") + (frozen_ ? " frozen" : "");
    for (const Axis& a : p_.axes) {
      text += " (" + to_string(a.input) + ">" + to_string(a.output) + " k" + to_string(a.taps) +
              " s" + to_string(a.stride) + " d" + to_string(a.dilation) + " p" + to_string(a.pad) +
              ")";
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
};

void run_epilogue_grad_case(unsigned seed) {
  Random random(seed);
  EpilogueGradProblem p;
  p.dtype = draw_float_type(random);
  p.activation = static_cast<Activation>(random.between(0, 9));
  p.negative_slope = 0.25;
  p.batch = random.between(1, 3);
  p.channels = random.pick({1, 3, 8, 16, 17, 33, 64, 300});
  p.size[2] = random.between(1, 8000 / p.channels);
  for (int a = random.between(0, 1); a < 2 && random.one_in(2); ++a) {
    p.size[a] = random.between(2, 5);
    p.size[2] = ceil_div(p.size[2], p.size[a]);
  }
  const Shape shape{p.batch, p.channels, p.size[0], p.size[1], p.size[2]};
  const Format format = random.pick({Format::channels_first, Format::channels_last});
  Tensor grad(p.dtype, shape, draw_format(format, false, random), random), saved, result, bias_grad;
  grad.fill([&]() -> double { return random.between(-3, 3); });
  if (p.activation != Activation::none) {
    saved = Tensor(p.dtype, shape, draw_format(format, false, random), random);
    saved.fill([&] {
      // Multiples of a quarter, which hit the kinks at 0 and 6 but not those of hardswish.
      const double x = random.between(-28, 28) / 4.0;
      if (saves_argument(p.activation)) return x + 0.125;
      return activate(p.activation, p.negative_slope, x);
    });
    result = Tensor(p.dtype, shape, draw_format(format, true, random), random);
  }
  if (!result || !random.one_in(3)) bias_grad = make_vector(p.dtype, p.channels, random);
  p.grad = grad.strides();
  p.saved = saved.strides();
  p.result = result.strides();

  Values expected = grad.values(), sums(p.channels);
  const Values saved_values = saved.values();
  const double least_norm = norm_of(expected);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (saved) expected[i] *= derivative(p.activation, p.negative_slope, saved_values[i]);
    sums[i / (p.size[0] * p.size[1] * p.size[2]) % p.channels] += expected[i];
  }
  std::string text = std::string("epilogue_grad ") + name_of(p.dtype) +
                     " activation=" + to_string(static_cast<int>(p.activation)) + " shape";
  for (Index size : shape) text += " " + to_string(size);
  text += "\n  strides: grad " + grad.describe() + "; saved " + saved.describe() + "; result " +
          result.describe() + "\n  ";
  for (const Configuration& configuration : configurations(seed)) {
    const auto check = [&](const Plan& plan) {
      result.poison();
      bias_grad.poison();
      execute(plan, {grad.memory(), saved.memory(), result.memory(), bias_grad.memory()});
      const double limit = p.activation <= Activation::leaky_relu ? 0 : error_limit(p.dtype, plan);
      if (result) compare("result", result, expected, p.dtype, limit, least_norm);
      if (bias_grad) compare("bias_grad", bias_grad, sums, scalar_type(p.dtype), limit, least_norm);
    };
    for_each_accepting("epilogue_grad", text + configuration.name,
                       backend::plan_epilogue_grad(p, configuration.settings), check);
  }
}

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
  if (kOnCpu && seed % 16 == 0) run_subnormal_case(seed);
  if (seed % 7 == 0) run_epilogue_grad_case(seed);
}

}  // namespace
}  // namespace dilconv::test

int main(int argc, char** argv) {
  return dilconv::test::run_cases(argc, argv, dilconv::test::kCases, dilconv::test::run_case);
}
