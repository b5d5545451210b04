// Runs a saved stream a chunk at a time.
#include "cpu/runtime/caches.h"
#include "cpu/runtime/isa.h"
#include "engine/stream.h"
#include "library/context.h"

namespace dilconv::library {
namespace {

using engine::StreamModel, engine::StreamTensor;

constexpr Index kLongestChunk = 1 << 24;

// With `length` for a size of -1.
std::size_t bytes_of(DType dtype, std::span<const Index> shape, Index length = 0) {
  double bytes = element_size(dtype);
  for (const Index size : shape) bytes *= size < 0 ? length : size;
  return std::min<double>(bytes, SIZE_MAX / 2);
}

class StreamContext : public Context {
 public:
  StreamContext(const std::shared_ptr<const StreamModel>& model, Index longest_chunk)
      : stream_(model, longest_chunk), chunks_(model->inputs.size()), copies_(chunks_.size()) {
    for (std::size_t i = 0; i < chunks_.size(); ++i)
      copies_[i].reserve(bytes_of(model->inputs[i].dtype, model->inputs[i].shape, longest_chunk));
  }

  void run(Inputs inputs, Outputs outputs) override {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto& [data, dtype, rank, sizes] = inputs[i];
      StreamTensor& chunk = chunks_[i] = {data, static_cast<DType>(dtype), {sizes, sizes + rank}};
      if (!is_a_result(data)) continue;
      // The stream is about to write over it.
      const std::size_t bytes = bytes_of(chunk.dtype, chunk.shape);
      chunk.data = std::memcpy(copies_[i].reserve(bytes), data, bytes);
    }
    hand_over(stream_.run(chunks_), outputs);
  }
  void flush(Outputs outputs) override { hand_over(stream_.flush(), outputs); }
  void reset() override { stream_.reset(); }

 private:
  bool is_a_result(const void* data) const {
    return std::ranges::any_of(results_, [&](const StreamTensor& result) {
      const auto distance = std::uintptr_t(data) - std::uintptr_t(result.data);
      return distance < bytes_of(result.dtype, result.shape);
    });
  }

  void hand_over(std::span<const StreamTensor> results, Outputs outputs) {
    results_ = results;
    for (std::size_t i = 0; i < outputs.size(); ++i)
      outputs[i] = tensor_of(results[i].data, results[i].dtype, results[i].shape);
  }

  engine::StreamContext stream_;
  std::vector<StreamTensor> chunks_;
  std::vector<Memory> copies_;
  std::span<const StreamTensor> results_;
};

std::vector<Port> ports_of(const std::vector<engine::StreamPort>& all) {
  std::vector<Port> ports;
  for (const auto& [name, dtype, shape] : all) {
    if (std::ssize(shape) > engine::kMostRank)
      refuse(quoted(name), " has more than ", engine::kMostRank, " axes");
    ports.push_back({name, dtype, shape});
  }
  return ports;
}

class OpenedStream : public Opened {
 public:
  explicit OpenedStream(engine::Words words)
      : model_(std::make_shared<StreamModel>(words, cpu::available_isas().back(),
                                             cpu::machine_caches())) {
    inputs = ports_of(model_->inputs);
    outputs = ports_of(model_->outputs);
    latency = model_->latency;
  }

  std::unique_ptr<Context> new_context(int, Index longest_chunk) const override {
    if (longest_chunk < 0 || longest_chunk > kLongestChunk)
      refuse("longest_chunk must be from 0 to 2^24, got ", longest_chunk);
    return std::make_unique<StreamContext>(model_, longest_chunk);
  }

 private:
  std::shared_ptr<const StreamModel> model_;
};

}  // namespace

std::unique_ptr<const Opened> open_stream(const engine::File& file) {
  return std::make_unique<OpenedStream>(engine::Words(file.blocks[engine::kProgramBlock]));
}

}  // namespace dilconv::library
