// Runs a saved model on whole inputs.
#include "cpu/runtime/caches.h"
#include "cpu/runtime/isa.h"
#include "engine/model.h"
#include "library/context.h"
#include "library/thread_pool.h"

namespace dilconv::library {
namespace {

using namespace engine;

class ModelContext : public Context {
 public:
  ModelContext(const Model& model, int threads)
      : model_(model), pool_(threads), results_(model.program().outputs.size()) {
    conditions_.settings.threads = threads;
    conditions_.settings.isa = cpu::available_isas().back();
    conditions_.settings.caches = cpu::machine_caches();
  }

  void run(Inputs inputs, Outputs outputs) override {
    std::vector<View> views;
    std::vector<const void*> sources;
    for (const dilconv_tensor& input : inputs) {
      const Shape shape(input.sizes, input.sizes + input.rank);
      const Shape strides = dense(shape, memory_order(input.rank, false));
      views.push_back({static_cast<DType>(input.dtype), shape, strides, {}});
      sources.push_back(input.data);
    }
    const std::shared_ptr<const Schedule> schedule = model_.schedule(views, conditions_);
    std::vector<void*> targets;
    for (const View& view : schedule->outputs) {
      const Index bytes = element_count(view.shape) * element_size(view.dtype);
      targets.push_back(results_.reserve(targets.size(), bytes));
    }
    model_.run(*schedule, sources, targets, arena_.reserve(schedule->bytes()), pool_.enter());
    results_.hand_over();
    for (std::size_t i = 0; i < outputs.size(); ++i)
      outputs[i] = tensor_of(targets[i], schedule->outputs[i].dtype, schedule->outputs[i].shape);
  }

 private:
  const Model& model_;
  Conditions conditions_{};
  ThreadPool pool_;
  Memory arena_;
  OutputMemory results_;
};

Model bound(SavedModel& saved) {
  std::vector<Model::Weight> weights;
  for (const Bytes constant : saved.constants)
    weights.push_back({constant.data(), std::make_shared<PackedWeights>()});
  return Model(std::move(saved.program), kSharedPackingBytes).with(weights);
}

class OpenedModel : public Opened {
 public:
  OpenedModel(SavedModel saved, Memory file) : file_(std::move(file)), model_(bound(saved)) {
    inputs = std::move(saved.inputs);
    outputs = std::move(saved.outputs);
  }

  std::unique_ptr<Context> new_context(int threads, Index) const override {
    return std::make_unique<ModelContext>(model_, threads);
  }

 private:
  Memory file_;  // the constants lie in it
  Model model_;
};

}  // namespace

std::unique_ptr<const Opened> open_model(const File& file, Memory memory) {
  return std::make_unique<OpenedModel>(SavedModel(file), std::move(memory));
}

}  // namespace dilconv::library
