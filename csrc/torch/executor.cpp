#include "torch/executor.h"

#include <deque>
#include <unordered_map>

#include "engine/state_lock.h"
#include "torch/job.h"

namespace dilconv::ops {
namespace {

struct Jobs {
  std::unordered_map<std::string, std::shared_ptr<const Job>> by_key;
  std::deque<std::string> keys;  // oldest first
  std::size_t capacity = kJobCapacity;
};

// Never destroyed, since other threads may still run ops while the process exits.
Jobs& jobs() {
  static Jobs* const remembered = new Jobs;
  return *remembered;
}

// Appends a value's bytes. Whatever has a varying length is preceded by it.
struct KeyWriter {
  std::string& key;

  template <class Plain>
  void operator()(Plain value) const {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void operator()(std::monostate) const {}
  void operator()(std::span<const Index> list) const {
    (*this)(static_cast<std::uint32_t>(list.size()));
    key.append(reinterpret_cast<const char*>(list.data()), list.size_bytes());
  }
  void operator()(const std::vector<Index>& list) const { (*this)(std::span(list)); }
  void operator()(const std::string& text) const {
    (*this)(static_cast<std::uint32_t>(text.size()));
    key.append(text);
  }
  void operator()(const Tensor& tensor) const {
    (*this)(tensor.shape());
    (*this)(tensor.strides());
    (*this)(tensor.dtype());
    (*this)(tensor.device());
  }
};

std::string key_of(const Op& op, const Values& values, const Conditions& conditions) {
  std::string key;
  key.reserve(512);
  const KeyWriter write{key};
  write(&op);
  write(conditions.options->key);
  write(conditions.threads);
  write(conditions.tf32);
  write(conditions.autotune);
  for (int i = 0; i < std::ssize(values); ++i) {
    write(static_cast<char>(values[i].index()));
    // Stored programs have any number there.
    if (i == op.frozen) {
      write(std::get<Index>(values[i]) != 0);
    } else {
      std::visit(write, values[i]);
    }
  }
  return key;
}

std::shared_ptr<const Job> job_for(const Op& op, const Values& values,
                                   const Conditions& conditions) {
  const std::string key = key_of(op, values, conditions);
  Jobs& remembered = jobs();
  {
    const auto lock = engine::lock_state();
    const auto found = remembered.by_key.find(key);
    if (found != remembered.by_key.end()) return found->second;
  }
  const auto job = std::make_shared<const Job>(op, values, conditions);
  // During graph capture the rules stand in for an autotuner that cannot run.
  const Backend* backend = backend_for(conditions.device);
  if (conditions.autotune && backend && backend->is_capturing(conditions.device)) return job;
  std::shared_ptr<const Job> dropped;  // freed after the lock is
  const auto lock = engine::lock_state();
  // If another thread was first, its choice stands, so that results repeat.
  const auto [entry, is_new] = remembered.by_key.emplace(key, job);
  if (!is_new) return entry->second;
  remembered.keys.push_back(key);
  if (remembered.keys.size() > remembered.capacity) {
    dropped = remembered.by_key.extract(remembered.keys.front()).mapped();
    remembered.keys.pop_front();
  }
  return job;
}

// What a job's key cannot hold. Returns the device of the first tensor.
Device check_tensors(const Op& op, const Values& values) {
  if (values[0].index() == 0) op.validate(arguments_of(op, values));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Tensor* tensor = std::get_if<Tensor>(&values[i]);
    if (!tensor) continue;
    if (!tensor->is_strided()) op.validate(arguments_of(op, values));  // which refuses it
    const Device device = tensor->device();
    if (device.is_cpu() || device.is_cuda()) {
      tensor->require_inside_storage(op.signature.parameters[i].name);
    }
  }
  return std::get<Tensor>(values[0]).device();
}

}  // namespace

std::vector<Tensor> execute(const Op& op, const Values& values) {
  const Conditions conditions(check_tensors(op, values));
  const std::shared_ptr<const Job> job = job_for(op, values, conditions);
  if (host().recording) host().record(job->choice());
  return job->run(values, *conditions.options);
}

void set_job_capacity(std::size_t capacity) {
  Jobs fresh;
  fresh.capacity = capacity;
  const auto lock = engine::lock_state();
  std::swap(jobs(), fresh);
}

std::size_t remembered_jobs() {
  const auto lock = engine::lock_state();
  return jobs().by_key.size();
}

}  // namespace dilconv::ops
