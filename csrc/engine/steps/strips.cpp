// Runs a chain of convolutions a strip at a time, so that the tensors between them stay in a core's
// cache. A task takes some rows of one sample's result through the whole chain, on one thread. Rows
// that neighbouring strips both need are computed twice.
#include "cpu/conv/cost.h"
#include "cpu/runtime/workspace.h"
#include "engine/planner.h"

namespace dilconv::engine {
namespace {

constexpr std::size_t kLongestChain = 3;
constexpr Index kMostStrips = 4096;
// Strips must be estimated to take at most this share of the time.
constexpr double kWorthwhile = 0.97;

using Chain = std::span<Convolution>;

// One convolution on one strip. Its input or result is the worker's own if it lies inside the
// chain.
struct Stage {
  std::shared_ptr<const BoundPlan> bound;
  Place input, side, result;
};

struct Strips {
  std::vector<std::vector<Stage>> tasks;
  std::vector<std::shared_ptr<const BoundPlan>> plans;  // each once
  std::vector<Note> notes;
  Index middle_bytes = 0;
  std::size_t workspace = 0;
  double cost = 0;
};

Index first_of(const Convolution& conv, const char* argument) {
  return conv.arguments.get<Sizes>(argument)[0].value();
}
Index bytes_of(const View& view) { return element_count(view.shape) * sizeof(float); }

bool takes_strips(const Convolution& conv) {
  const auto scale = conv.views.find("input_scale");
  return !conv.arguments.get<bool>("transposed") &&
         conv.arguments.get<std::string>("padding_rule") == "explicit" &&
         !conv.arguments.get<Sizes>("causal").empty() && conv.moment_rows == 0 &&
         conv.weight >= 0 && (scale == conv.views.end() || scale->second.rank() == 1);
}

// Whether `next` alone reads the result of `conv`, and only as its input.
bool feeds(const Planner& planner, const Convolution& conv, const Convolution& next) {
  const Index value = planner.value_of(conv.step);
  return planner.readers[value] == std::vector{next.step} &&
         planner.program.steps[next.step].inputs[0] == value && takes_strips(conv) &&
         takes_strips(next);
}

// None if a strip would read nothing but padding.
std::optional<Strips> cut(Planner& planner, Chain chain, Index height) {
  Settings alone = planner.settings;
  alone.threads = 1;
  Strips strips;
  strips.notes.resize(chain.size());
  std::map<std::array<Index, 4>, std::shared_ptr<const BoundPlan>> known;
  const Shape& shape = chain.back().views.at("out").shape;
  for (Index task = 0, parts = ceil_div(shape[2], height); task < shape[0] * parts; ++task) {
    Range rows = cpu::Chunks::part(task % parts, height, shape[2]);
    std::vector<Stage>& stages = strips.tasks.emplace_back(chain.size());
    for (Index k = chain.size() - 1; k >= 0; --k) {
      const Convolution& whole = chain[k];
      const auto part_of = [&](const char* name, Range some, bool is_own) {
        View view =
            whole.views.at(name).sliced(0, task / parts, 1).sliced(2, some.begin, some.size());
        if (!is_own) return view;
        strips.middle_bytes = std::max(strips.middle_bytes, bytes_of(view));
        return View{view.dtype,
                    view.shape,
                    dense(view.shape, memory_order(view.rank(), view.innermost() == 1)),
                    {}};
      };
      const Index stride = first_of(whole, "stride"),
                  start = rows.begin * stride - first_of(whole, "padding");
      const Index end = start + (rows.size() - 1) * stride +
                        (whole.views.at("weight").shape[2] - 1) * first_of(whole, "dilation") + 1;
      const Range read{std::max<Index>(start, 0), std::min(end, whole.views.at("input").shape[2])};
      if (read.empty()) return {};
      const View input = part_of("input", read, k > 0),
                 result = part_of("out", rows, k + 1 < std::ssize(chain));
      const View side =
          whole.views.contains("side_input") ? part_of("side_input", rows, false) : View{};
      std::shared_ptr<const BoundPlan>& bound =
          known[{k, rows.size(), read.begin - start, end - read.end}];
      if (!bound) {
        Convolution part{whole.step, whole.arguments, whole.views, whole.weight};
        Sizes& padding = std::get<Sizes>(part.arguments["padding"]);
        padding[0] = read.begin - start, padding[1] = end - read.end;
        part.views["input"] = input, part.views["out"] = result;
        if (side.rank() > 0) part.views["side_input"] = side;
        bound = std::make_shared<const BoundPlan>(
            bind_convolution(planner, part, alone, strips.notes[k]));
        strips.plans.push_back(bound);
        strips.workspace = std::max(strips.workspace, bound->plan.workspace);
      }
      stages[k] = {bound, input.place, side.place, result.place};
      strips.cost += bound->plan.cost;
      rows = read;
    }
  }
  // The plans take their tensors to be near, which the chain's ends are not.
  for (const Index bytes :
       {bytes_of(chain.front().views.at("input")), bytes_of(chain.back().views.at("out"))}) {
    strips.cost += bytes * cpu::cycles_per_byte(alone.caches, bytes) / cpu::kCyclesPerSecond;
  }
  strips.cost *=
      1.0 * ceil_div(strips.tasks.size(), planner.settings.threads) / strips.tasks.size();
  return strips;
}

// The rows of a strip whose tensors inside the chain fit a core's cache, or 0 if the whole ones do.
Index strip_height(const Planner& planner, Chain chain) {
  const Shape& shape = chain.back().views.at("out").shape;
  double middle = 0;
  for (const Convolution& conv : chain.first(chain.size() - 1))
    middle += bytes_of(conv.views.at("out"));
  const double cache = cpu::core_cache_bytes(planner.settings.caches);
  const Index threads = planner.settings.threads;
  if (middle < 2 * cache * threads && !planner.conditions.strips) return 0;
  const Index wanted = std::max<double>(std::ceil(middle / shape[0] / (0.8 * cache)), 2);
  const Index parts =
      std::min(shape[0] % threads == 0 ? wanted : round_up(wanted, threads), shape[2]);
  return shape[0] * parts > kMostStrips ? 0 : ceil_div(shape[2], parts);
}

Call call_of(Strips strips, int threads) {
  cpu::Workspace workspace(threads);
  const cpu::Slot<std::byte> middles[] = {workspace.per_worker<std::byte>(strips.middle_bytes),
                                          workspace.per_worker<std::byte>(strips.middle_bytes)};
  const cpu::Slot<std::byte> own = workspace.per_worker<std::byte>(strips.workspace);
  Call call{strips.notes, {}, {}, workspace.bytes(), {}};
  call.run = [=, strips = std::move(strips)](const Frame& frame) {
    std::vector<std::shared_ptr<void>> packed;
    for (const auto& bound : strips.plans) packed.push_back(bound->packed(frame));
    cpu::for_each_task(frame.launch, threads, strips.tasks.size(), [&](Index task, int worker) {
      for (std::size_t k = 0; k < strips.tasks[task].size(); ++k) {
        const Stage& stage = strips.tasks[task][k];
        const auto at = [&](Place place, std::size_t turn) {
          return place.storage < 0 ? workspace.at(middles[turn % 2], frame.launch, worker)
                                   : frame.at(place);
        };
        Buffers buffers = stage.bound->addresses(frame);
        buffers.set(kInput, at(stage.input, k + 1));
        buffers.set(kOutput, at(stage.result, k));
        buffers.set(kSide, frame.at(stage.side));
        buffers.set(
            kPackedWeight,
            packed[std::ranges::find(strips.plans, stage.bound) - strips.plans.begin()].get());
        stage.bound->plan.run(buffers, {workspace.at(own, frame.launch, worker)});
      }
    });
  };
  return call;
}

// The call takes the place of the chain's last.
void replace(Planner& planner, Chain chain, Strips strips) {
  for (std::size_t k = 0; k < chain.size(); ++k) {
    Note& note = strips.notes[k];
    note.problem = planner.calls[chain[k].call].notes[0].problem;
    note.variant += note.variant.empty() ? "in strips" : ", in strips";
  }
  Call call = call_of(std::move(strips), planner.settings.threads);
  for (const Convolution& conv : chain) {
    for (const auto& [name, view] : conv.views) {
      const bool is_inside =
          (name == "input" && &conv != &chain.front()) || (name == "out" && &conv != &chain.back());
      if (!is_inside) call.storages.push_back(view.place.storage);
    }
    planner.calls[conv.call] = {};
  }
  planner.calls[chain.back().call] = std::move(call);
}

}  // namespace

void join_in_strips(Planner& planner) {
  if (planner.conditions.strips == false || planner.conditions.algorithm) return;
  for (Chain rest = planner.convolutions; !rest.empty();) {
    std::optional<Strips> best;
    double most_saved = 0;
    std::size_t length = 1;
    for (std::size_t count = 2; count <= std::min(kLongestChain, rest.size()); ++count) {
      if (!feeds(planner, rest[count - 2], rest[count - 1])) break;
      const Chain chain = rest.first(count);
      const Index height = strip_height(planner, chain);
      std::optional<Strips> strips = height ? cut(planner, chain, height) : std::nullopt;
      if (!strips) continue;
      double whole = 0;
      for (const Convolution& conv : chain) whole += conv.cost;
      const double saved = planner.conditions.strips ? count : kWorthwhile * whole - strips->cost;
      if (saved > most_saved) best = std::move(strips), most_saved = saved, length = count;
    }
    if (best) replace(planner, rest.first(length), *std::move(best));
    rest = rest.subspan(length);
  }
}

}  // namespace dilconv::engine
