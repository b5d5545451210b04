#include "tensor.h"

#include <cstdlib>
#include <cstring>
#include <numbers>

#include "halves.h"

namespace dilconv::test {
namespace {

// NaN in every float type.
constexpr char kPoison = static_cast<char>(0xff);

void write(DType dtype, void* address, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::float64) *static_cast<double*>(address) = value;
  if (dtype == DType::float32) *static_cast<float*>(address) = single;
  if (dtype == DType::bfloat16) *static_cast<BFloat16*>(address) = to_bfloat16(single);
  if (dtype == DType::float16) *static_cast<Float16*>(address) = to_float16(single);
  if (dtype == DType::int8) *static_cast<std::int8_t*>(address) = static_cast<std::int8_t>(value);
}

double read(DType dtype, const void* address) {
  if (dtype == DType::float64) return *static_cast<const double*>(address);
  if (dtype == DType::float32) return *static_cast<const float*>(address);
  if (dtype == DType::bfloat16) return to_float(*static_cast<const BFloat16*>(address));
  if (dtype == DType::float16) return to_float(*static_cast<const Float16*>(address));
  return *static_cast<const std::int8_t*>(address);
}

Shape strides_for(Shape shape, Format format, Random& random) {
  const bool irregular = format == Format::scattered || format == Format::broadcast;
  std::array innermost_first{4, 3, 2, 1, 0};
  if (format == Format::channels_last || (irregular && random.one_in(2))) {
    innermost_first = {1, 4, 3, 2, 0};
  }
  if (irregular && random.one_in(2)) {
    for (int i = 4; i > 0; --i)
      std::swap(innermost_first[i], innermost_first[random.between(0, i)]);
  }
  Index step = format == Format::quads                           ? 4
               : format == Format::scattered && random.one_in(4) ? 2
                                                                 : 1;
  if (format == Format::quads) shape[1] /= 4;
  Shape strides{};
  for (int axis : innermost_first) {
    if (format == Format::broadcast && random.one_in(2)) continue;
    strides[axis] = step;
    step *= shape[axis];
    if (irregular && random.one_in(3)) step += random.pick({1, 3, 8});
    // Torch leaves the stride of an axis of size 1 arbitrary.
    if (shape[axis] == 1 && random.one_in(3)) strides[axis] = random.pick({0, 1, 1000003});
  }
  return strides;
}

}  // namespace

double Random::normal() {
  const double radius = std::sqrt(-2 * std::log((engine_() + 1.0) * 0x1p-32));
  return radius * std::cos(engine_() * 0x1p-31 * std::numbers::pi);
}

double round_to(DType dtype, double value) {
  alignas(8) char element[8];
  write(dtype, element, value);
  return read(dtype, element);
}

const char* name_of(DType dtype) {
  return std::array{"float32", "float64", "bfloat16", "float16", "int8"}[static_cast<int>(dtype)];
}

Tensor::Tensor(DType dtype, const Shape& shape, Format format, Random& random) : dtype_(dtype) {
  const Shape steps = strides_for(shape, format, random);
  strides_ = {steps[0], steps[1], {steps[2], steps[3], steps[4]}, format == Format::quads};
  offsets_ = {0};
  for (int axis = 0; axis < 5; ++axis) {
    std::vector<Index> longer;
    for (Index offset : offsets_) {
      for (Index i = 0; i < shape[axis]; ++i) {
        const bool packed = axis == 1 && strides_.quads;
        longer.push_back(offset + (packed ? i / 4 * steps[axis] + i % 4 : i * steps[axis]));
      }
    }
    offsets_ = std::move(longer);
  }
  misalignment_ = random.one_in(6) ? element_size(dtype) : 0;
  bytes_ = (offsets_.back() + 1) * element_size(dtype);
  allocate();
}

Tensor Tensor::twin() const {
  Tensor other = *this;
  other.allocate();
  return other;
}

void Tensor::allocate() {
  void* storage = nullptr;
  if (posix_memalign(&storage, 64, misalignment_ + bytes_) != 0) throw std::bad_alloc();
  storage_.reset(static_cast<char*>(storage), std::free);
  poison();
}

std::string Tensor::describe() const {
  if (!*this) return "none";
  std::string text = std::to_string(strides_.batch) + "," + std::to_string(strides_.channel);
  for (Index stride : strides_.spatial) text += "," + std::to_string(stride);
  return text + (strides_.quads ? " quads" : "") + (misalignment_ ? " misaligned" : "");
}

char* Tensor::element(std::size_t position) const {
  return storage_.get() + misalignment_ + offsets_[position] * element_size(dtype_);
}

void Tensor::fill(const std::function<double()>& next) {
  for (std::size_t i = 0; i < offsets_.size(); ++i) set(i, next());
}

void Tensor::set(std::size_t position, double value) { write(dtype_, element(position), value); }

Values Tensor::values() const {
  Values values(offsets_.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = read(dtype_, element(i));
  return values;
}

void Tensor::poison() {
  if (*this) std::memset(storage_.get(), kPoison, misalignment_ + bytes_);
}

bool Tensor::gaps_are_poisoned() const {
  const std::size_t size = element_size(dtype_);
  if (!misalignment_ && bytes_ == offsets_.size() * size) return true;
  std::string copy(storage_.get(), misalignment_ + bytes_);
  for (Index offset : offsets_) std::memset(&copy[misalignment_ + offset * size], kPoison, size);
  return copy.find_first_not_of(kPoison) == std::string::npos;
}

}  // namespace dilconv::test
