// The current target's tables of stream kernels.
#pragma once

#include "cpu/stream/cell_kernel.h"
#include "cpu/stream/move_kernel.h"
#include "cpu/stream/product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {
namespace streaming {

// In the order of DType.
template <class Real, bool Inward>
constexpr std::array<stream::StreamKernels::Transfer, stream::kDTypes> kTransfers = {
    transfer<Real, float, Inward>,        transfer<Real, double, Inward>,
    transfer<Real, BFloat16, Inward>,     transfer<Real, Float16, Inward>,
    transfer<Real, std::int8_t, Inward>,  transfer<Real, std::uint8_t, Inward>,
    transfer<Real, std::int16_t, Inward>, transfer<Real, std::int32_t, Inward>,
    transfer<Real, std::int64_t, Inward>, transfer<Real, Truth, Inward>};

template <class Real>
constexpr stream::StreamKernels kTable = {
    .size = sizeof(Real),
    .lanes = kLanes<Real>,
    .panel = kPanelVectors * kLanes<Real>,
    .multiply = multiply<Real>,
    .multiply_depthwise = multiply_depthwise<Real>,
    .update = {update<Cell::tanh, Real>, update<Cell::relu, Real>, update<Cell::gru, Real>,
               update<Cell::lstm, Real>},
    .gather = gather<Real>,
    .accumulate = accumulate<Real>,
    .ramp = ramp<Real>,
    .extreme = extreme<Real>,
    .are_exact = are_exact<Real>,
    .read = kTransfers<Real, true>,
    .write = kTransfers<Real, false>,
};

}  // namespace streaming

const stream::StreamKernels& stream_kernels(DType dtype) {
  return dtype == DType::float64 ? streaming::kTable<double> : streaming::kTable<float>;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
