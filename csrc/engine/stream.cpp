#include "engine/stream.h"

#include <cmath>

#include "engine/stream_program.h"

namespace dilconv::engine {
namespace {

using cpu::stream::Program;

void require(bool holds, const char* what) {
  if (!holds) Words::damaged(what);
}

bool is_setting(const StreamPort& port) { return std::ranges::count(port.shape, -1) == 0; }

// Of one frame.
Index elements(std::span<const Index> shape) {
  Index count = 1;
  for (const Index size : shape) count *= std::abs(size);
  return count;
}

std::string shape_text(std::span<const Index> shape, bool may_be_free) {
  Names sizes;
  for (const Index size : shape)
    sizes.push_back(size < 0 && may_be_free ? "any length" : text(size));
  return "(" + joined(sizes, ", ") + ")";
}

// Returns the tensor's length, or 1 for a setting.
Index check(const StreamPort& port, const StreamTensor& tensor) {
  Index length = 1;
  bool fits = tensor.dtype == port.dtype && tensor.shape.size() == port.shape.size();
  for (std::size_t axis = 0; fits && axis < port.shape.size(); ++axis) {
    if (port.shape[axis] < 0) length = tensor.shape[axis];
    fits = port.shape[axis] < 0 ? length >= 0 : tensor.shape[axis] == port.shape[axis];
  }
  if (!fits) {
    const auto name = [](DType dtype) {
      const auto number = static_cast<std::size_t>(dtype);
      return number < kDTypeNames.size() ? kDTypeNames[number] : "an unknown dtype";
    };
    refuse("input ", quoted(port.name), " must be ", name(port.dtype), " of shape ",
           shape_text(port.shape, true), ", got ", name(tensor.dtype), " of shape ",
           shape_text(tensor.shape, false));
  }
  if (length > 0 && !tensor.data) refuse("input ", quoted(port.name), " has no data");
  return length;
}

}  // namespace

StreamModel::StreamModel(Words& words, Isa isa, const Caches& caches,
                         std::span<const cpu::stream::External> externals)
    : latency(words.number(0, kSizeLimit, "the latency")),
      receptive_field(words.number(-1, kSizeLimit, "the receptive field")),
      shortest(words.number(0, kSizeLimit, "the shortest length")),
      notes(words.text()),
      program(read_stream_program(words, isa, caches, externals)) {
  derived = words.numbers(0, std::ssize(program->signals) - 1, "a signal's number");
  if (words.number(0, 1, "a flag")) derivation = read_stream_program(words, isa, caches, {});
  require(derived.size() == (derivation ? derivation->outputs.size() : 0),
          "its settings give another number of constants");
  for (std::size_t i = 0; i < derived.size(); ++i) {
    const cpu::stream::Step& step = derivation->steps[derivation->outputs[i].step];
    require(elements(step.shape) * element_size(step.dtype) ==
                std::ssize(program->signals[derived[i]].value),
            "a setting does not match its constant");
  }

  Index counts[] = {0, 0};  // of the signals, and of the settings
  inputs = words.list([&] {
    const Index setting = words.number(0, derivation ? 1 : 0, "a flag");
    const Program& taker = setting ? *derivation : *program;
    require(counts[setting] < taker.inputs, "it names too many inputs");
    const cpu::stream::Step& step = taker.steps[counts[setting]++];
    StreamPort port{words.text(), step.dtype, step.shape};
    if (setting) std::erase(port.shape, -1);
    return port;
  });
  require(counts[0] == program->inputs && counts[1] == (derivation ? derivation->inputs : 0),
          "it names too few inputs");
  for (const Program::Output& output : program->outputs) {
    const cpu::stream::Step& step = program->steps[output.step];
    outputs.push_back({words.text(), step.dtype, step.shape});
  }
}

StreamContext::StreamContext(std::shared_ptr<const StreamModel> shared, Index longest_chunk)
    : model(std::move(shared)), stream(model->program) {
  const Program& program = *model->program;
  if (longest_chunk < 0) refuse("longest_chunk must not be negative, got ", longest_chunk);
  lengths_.resize(program.inputs);
  chunks_.resize(program.inputs);
  memory_.resize(program.outputs.size());
  targets_.resize(program.outputs.size());
  results_.resize(program.outputs.size());
  for (std::size_t i = 0; i < program.outputs.size(); ++i) {
    shapes_.push_back(model->outputs[i].shape);
    const double most =
        program.outputs[i].spare + std::ceil(program.outputs[i].rate * longest_chunk);
    if (longest_chunk > 0) make_room(i, static_cast<Index>(std::min<double>(most, kSizeLimit)));
  }
  if (!model->derivation) return;
  derivation_.emplace(model->derivation);
  for (const StreamPort& port : model->inputs) {
    if (is_setting(port)) settings_.emplace_back(elements(port.shape) * element_size(port.dtype));
  }
  for (const Index signal : model->derived) derived_.push_back(program.signals[signal].value);
  earlier_settings_ = settings_;
  given_settings_.resize(settings_.size());
  ones_.resize(settings_.size(), 1);
  setting_chunks_.resize(settings_.size());
  derived_chunks_.resize(derived_.size());
}

void StreamContext::make_room(std::size_t output, Index frames) {
  const StreamPort& port = model->outputs[output];
  const Index frame_bytes = elements(port.shape) * element_size(port.dtype);
  if (frames <= memory_[output].bytes() / frame_bytes) return;
  Index left = cpu::stream::kMostBytes + memory_[output].bytes();
  for (const cpu::stream::Memory& memory : memory_) left -= memory.bytes();
  if (frames > left / frame_bytes) {
    refuse("the results of one chunk may take at most 1 GiB. Use shorter chunks");
  }
  memory_[output] = cpu::stream::Memory(frames * frame_bytes);
}

void StreamContext::derive(const std::vector<Bytes>& settings) {
  for (std::size_t i = 0; i < settings.size(); ++i) {
    setting_chunks_[i] = {const_cast<std::byte*>(settings[i].data()), 1, {}};
  }
  const std::span<const Index> counts = derivation_->prepare(ones_, true);
  for (std::size_t i = 0; i < derived_.size(); ++i) {
    require(counts[i] == 1, "a setting does not give one frame");
    derived_chunks_[i] = {derived_[i].data(), 1, {}};
  }
  derivation_->run(setting_chunks_, derived_chunks_);
  for (std::size_t i = 0; i < derived_.size(); ++i) {
    stream.set(model->derived[i], derived_[i].data());
  }
}

bool StreamContext::follow(std::span<const void* const> given) {
  if (given.size() != settings_.size()) refuse("the stream has another number of settings");
  bool changed = !has_settings_ && !given.empty();
  for (std::size_t i = 0; i < given.size(); ++i) {
    changed |= std::memcmp(given[i], settings_[i].data(), settings_[i].size()) != 0;
  }
  if (!changed) return false;
  for (std::size_t i = 0; i < given.size(); ++i) {
    std::memcpy(earlier_settings_[i].data(), given[i], settings_[i].size());
  }
  derive(earlier_settings_);
  settings_.swap(earlier_settings_);
  return has_settings_ = true;
}

bool StreamContext::check_end() {
  const std::span<const Index> received = stream.received();
  if (std::ranges::count(received, 0) == std::ssize(received)) return false;
  const auto refuse_end = [&](const auto&... why) {
    Names totals;
    for (const Index total : received) totals.push_back(text(total));
    refuse("the signal cannot end after ", joined(totals, " and "), " samples: ", why...,
           ". Feed it more, or call reset()");
  };
  if (received[0] < model->shortest) {
    refuse_end("the model treats short signals apart, so the stream needs ", model->shortest);
  }
  std::ranges::fill(lengths_, 0);
  stream.prepare(lengths_, true);
  for (const auto& [one, other, layer] : model->program->joins) {
    const Index first = stream.value(one), second = stream.value(other);
    if (first != second && std::max(first, second) > 0) {
      refuse_end(layer, " would meet signals of ", first, " and ", second, " samples");
    }
  }
  return true;
}

std::span<const StreamTensor> StreamContext::results() {
  for (std::size_t i = 0; i < results_.size(); ++i) {
    const StreamPort& port = model->outputs[i];
    std::ranges::replace_copy(port.shape, shapes_[i].begin(), -1, targets_[i].length);
    results_[i] = {memory_[i].data(), port.dtype, shapes_[i]};
  }
  return results_;
}

std::span<const StreamTensor> StreamContext::compute(bool last) {
  const std::span<const Index> counts = stream.prepare(lengths_, last);
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    make_room(i, counts[i]);
    targets_[i] = {memory_[i].data(), counts[i], {}};
  }
  stream.run(chunks_, targets_);
  return results();
}

std::span<const StreamTensor> StreamContext::run(std::span<const StreamTensor> inputs) {
  if (inputs.size() != model->inputs.size()) {
    refuse("the stream takes ", std::ssize(model->inputs), " inputs, got ", std::ssize(inputs));
  }
  for (std::size_t i = 0, signals = 0; i < inputs.size(); ++i) {
    const Index length = check(model->inputs[i], inputs[i]);
    if (is_setting(model->inputs[i])) {
      given_settings_[i - signals] = inputs[i].data;
    } else {
      lengths_[signals] = length;
      chunks_[signals++] = {inputs[i].data, length, {}};
    }
  }
  const bool had_settings = has_settings_, changed = follow(given_settings_);
  try {
    return compute(false);
  } catch (...) {
    has_settings_ = had_settings;
    if (changed && had_settings) {
      settings_.swap(earlier_settings_);
      derive(settings_);
    }
    throw;
  }
}

std::span<const StreamTensor> StreamContext::flush() {
  if (check_end()) return compute(true);
  stream.reset();
  std::ranges::fill(targets_, cpu::stream::Chunk{});
  return results();
}

}  // namespace dilconv::engine
