#include "cpu/conv/matrix/multiplication.h"

namespace dilconv::cpu {
namespace {

// A strip of broadcast rows of this depth, and a panel passing by, share the nearest cache.
constexpr Index kDepth = 256;
constexpr Index kDotDepth = 512;
// With few rows, vectors are read in place from this many stretches of memory at a time.
constexpr Index kStreams = 8;
constexpr Index kFewLines = 2 * kProductRows;

// target[j / panel * panel_pitch + r * pitch + j % panel] = the value in line j at depth r.
template <class Real>
void copy_lines(const Kernels<Real>& kernels, const Operand& operand, Real* target, Index pitch,
                Index panel, Index panel_pitch) {
  const Offsets &rows = operand.depth, &columns = operand.lines;
  if (rows.table || columns.table || (columns.adjacent() && operand.dtype == kRealType<Real>)) {
    return kernels.gather(
        {static_cast<const Real*>(operand.data), rows, columns, target, pitch, panel, panel_pitch});
  }
  const Index bytes = element_size(operand.dtype);
  for (Index j = 0; j < columns.count; j += panel, target += panel_pitch) {
    kernels.load[static_cast<int>(operand.dtype)](
        static_cast<const char*>(operand.data) + (rows.origin + columns[j]) * bytes, target,
        {rows.count, std::min(panel, columns.count - j), rows.step, columns.step, pitch, true,
         panel * columns.step});
  }
}

template <class Real>
double copy_lines_cycles(const Kernels<Real>& kernels, const Operand& operand) {
  const Offsets &rows = operand.depth, &columns = operand.lines;
  const Index lanes = kernels.lanes;
  const double vectors = ceil_div(columns.count, lanes);
  if (columns.adjacent()) return rows.count * (1.8 * vectors + 6);
  if (!rows.table && !columns.table) {
    if (rows.adjacent() && rows.count > 1)
      return vectors * (3.8 * round_up(rows.count, lanes) + 20);
    return rows.count * vectors * (columns.step == 2 ? 3.5 : 2.2 * lanes);
  }
  // The first few vectors stand for all.
  const Index sampled = std::min<Index>(vectors, 16);
  double cycles = 0;
  for (Index first = 0; first < sampled * lanes; first += lanes) {
    const Index last = std::min(first + lanes, columns.count) - 1;
    Index loads = 1;
    for (Index j = first, start = columns[first]; j <= last; ++j) {
      if (columns[j] - start >= lanes) start = columns[j], ++loads;
    }
    const bool adjacent = columns[last] - columns[first] == last - first;
    const double each =
        loads <= kMostGatherLoads && lanes > kMostGatherLoads ? 1 + 2 * loads : lanes;
    cycles += adjacent ? 10 + 2.6 * rows.count : 6 * lanes + each * rows.count;
  }
  return cycles * vectors / sampled;
}

}  // namespace

template <class Real>
double Multiplication<Real>::most_held(const Driver<Real>& driver, ProductForm form, Index depth) {
  return driver.cache_room(form.held_rows ? 0.3 : 0.45,
                           std::clamp<Index>(depth, 16, form.inner_products ? kDotDepth : kDepth));
}

template <class Real>
Index Multiplication<Real>::panel_width(const Kernels<Real>& kernels, Index lines) {
  return std::min<Index>(kernels.product_vectors * kernels.lanes, round_up(lines, kernels.lanes));
}

template <class Real>
Operand Multiplication<Real>::packed(const Real* data, Index lines, Index depth, Index panel,
                                     bool far) {
  const Index pitch = panel > 0 ? depth : round_up(depth, 16);
  return {data, kRealType<Real>, {lines, 0, pitch}, {depth, 0, std::max<Index>(panel, 1)}, far,
          panel};
}

template <class Real>
Index Multiplication<Real>::packed_size(Index lines, Index depth, Index panel) {
  return panel > 0 ? round_up(lines, panel) * depth : lines * round_up(depth, 16);
}

template <class Real>
void Multiplication<Real>::pack(const Kernels<Real>& kernels, const Operand& operand, Index panel,
                                Real* target) {
  const Index depth = operand.depth.count, pitch = round_up(depth, 16);
  panel > 0 ? copy_lines(kernels, operand, target, panel, panel, panel * depth)
            : copy_lines(kernels, operand.transposed(), target, pitch, pitch, 0);
}

template <class Real>
Multiplication<Real>::Multiplication(Driver<Real>& driver, ProductForm form, const Operand& held,
                                     const Operand& streamed)
    : form_(form),
      held_role_(form.inner_products ? Role::depth_vectors
                 : form.held_rows    ? Role::broadcast
                                     : Role::vectors),
      streamed_role_(form.inner_products ? Role::depth_vectors
                     : form.held_rows    ? Role::vectors
                                         : Role::broadcast),
      lanes_(driver.kernels.lanes),
      near_values_(driver.conv.caches.level1 / sizeof(Real)),
      few_held_(held.lines.count <= kFewLines) {
  const Kernels<Real>& kernels = driver.kernels;
  const Index depth = held.depth.count, lines = streamed.lines.count;
  const Index tile = kernels.product_vectors * lanes_;
  Index most_depth = kDepth;
  if (form.inner_products) {
    most_depth = few_held_ ? 4 * kDotDepth : kDotDepth;
  } else if (form.held_rows && few_held_ && streamed.lines.adjacent() && lines > 4 * tile &&
             streamed.dtype == kRealType<Real>) {
    most_depth = kStreams;
  } else if (form.held_rows && streamed.panel > 0 && access(held, held_role_) == Access::in_place &&
             held.depth.adjacent()) {
    most_depth = kLongestReduction;  // Both are read in the order of memory.
  } else if (!(form.held_rows ? held : streamed).depth.adjacent()) {
    most_depth /= 2;  // Each step of the broadcast rows may take a cache line.
  }
  depth_ = std::min(depth, Chunks(depth, most_depth, std::min<Index>(most_depth, 16)).width);
  multiple_ = form.vectors_of_streamed() ? tile : 2 * kProductRows;
  const double fit =
      level2_room<Real>(driver.conv, form.held_rows && !form.inner_products ? 0.22 : 0.12,
                        form.inner_products ? depth_ : std::min(depth_, kDepth));
  // A part of the result should stay in cache too, for its activation or its next chunk of depth.
  const bool revisited = depth > depth_ || driver.conv.epilogue.activation != Activation::none;
  const double written =
      revisited ? std::max(level2_room<Real>(driver.conv, 0.5, held.lines.count), 128.0) : fit;
  width_ = std::max<Index>(1, std::min({fit, written, 4096.0}) / multiple_) * multiple_;
  width_ = Chunks(lines, width_, multiple_).width;

  const auto buffer = [&](Index count) {
    const Index across = std::max(round_up(count, tile), spread_pitch<Real>(count));
    return driver.workspace.template per_worker<Real>(
        std::max(across * depth_, count * spread_pitch<Real>(depth_)));
  };
  held_buffer_ = buffer(held.lines.count);
  streamed_buffer_ = buffer(streamed.panel > 0 ? 0 : width_);
  soon_storage_ = driver.workspace.template per_worker<Lookahead::Entry>(Lookahead::kStorage);

  const double depths = ceil_div(depth, depth_), parts = ceil_div(lines, width_);
  const Operand part = streamed.part({0, std::min(width_, lines)}, {0, depth_});
  const double rows = form.held_rows ? held.lines.count : lines / parts;
  const double columns = form.held_rows ? lines / parts : held.lines.count;
  const double streaming =
      preparing_cycles(kernels, part, streamed_role_) * lines / part.lines.count;
  const double holding =
      preparing_cycles(kernels, held.part({0, held.lines.count}, {0, depth_}), held_role_);
  cycles_ =
      (holding + streaming) * depth / depth_ +
      depths * parts *
          ((depth_ == kStreams ? 40 : 150) + kernel_cycles(kernels, rows, columns, depth / depths));
}

template <class Real>
auto Multiplication<Real>::access(const Operand& operand, Role role) const -> Access {
  const Offsets &lines = operand.lines, &depth = operand.depth;
  if (operand.panel > 0) return Access::in_place;
  const bool readable = operand.dtype == kRealType<Real> && !lines.table && !depth.table;
  // Steps that lie further apart compete for the nearest cache's sets, and for the TLB.
  const bool compact = std::abs(depth.step) <= near_values_ / depth.count;
  if (role == Role::vectors) {
    const bool cheap = compact || depth.count <= kStreams;
    const bool whole =
        lines.count % lanes_ == 0 || (operand.more_depth_follows && depth.step >= lanes_);
    return readable && lines.adjacent() && whole && cheap ? Access::in_place : Access::panels;
  }
  if (readable && (role == Role::depth_vectors ? depth.adjacent() : compact))
    return Access::in_place;
  // A copy that is broadcast may lie either way, so it follows the original.
  const auto extent = [&](const Offsets& offsets) {
    const Index count = std::min(offsets.count, lanes_);
    return count == 1 ? HUGE_VAL
                      : (std::abs(offsets[count - 1] - offsets[0]) + lanes_) / (1.0 * count);
  };
  return role == Role::broadcast && extent(lines) < extent(depth) ? Access::lines_adjacent
                                                                  : Access::depth_adjacent;
}

template <class Real>
auto Multiplication<Real>::prepare(const Kernels<Real>& kernels, const Operand& operand, Role role,
                                   Real* buffer) const -> Ready {
  const Offsets &lines = operand.lines, &depth = operand.depth;
  const Index panel = panel_width(kernels, lines.count);
  switch (access(operand, role)) {
    case Access::in_place: {
      const Index pitch = operand.panel > 0       ? operand.panel * lines.step
                          : role == Role::vectors ? panel
                                                  : lines.step;
      return {static_cast<const Real*>(operand.data) + lines.origin + depth.origin, pitch,
              depth.step};
    }
    case Access::panels:
      pack(kernels, operand, panel, buffer);
      return {buffer, panel * depth.count, panel};
    case Access::lines_adjacent: {
      const Index pitch = spread_pitch<Real>(lines.count);
      copy_lines(kernels, operand, buffer, pitch, pitch, 0);
      return {buffer, 1, pitch};
    }
    case Access::depth_adjacent:
      break;
  }
  const Index pitch = spread_pitch<Real>(depth.count);
  copy_lines(kernels, operand.transposed(), buffer, pitch, pitch, 0);
  return {buffer, pitch, 1};
}

template <class Real>
double Multiplication<Real>::preparing_cycles(const Kernels<Real>& kernels, const Operand& operand,
                                              Role role) const {
  const Access how = access(operand, role);
  if (how == Access::in_place) return 0;
  return copy_lines_cycles(kernels, how == Access::depth_adjacent ? operand.transposed() : operand);
}

template <class Real>
double Multiplication<Real>::kernel_cycles(const Kernels<Real>& kernels, double rows,
                                           double columns, double depth) const {
  // A step is bound by its multiplications, its loads, or one multiplication's latency.
  const auto step = [&](double r, double v) {
    return std::max({(multiply_add_cycles(kernels) + 0.065) * r * v, 0.6 * (r + v), 4.2});
  };
  if (form_.inner_products) {
    const double row_tiles = std::ceil(rows / dot_rows(kernels.product_vectors));
    const double column_tiles = std::ceil(columns / dot_columns(kernels.product_vectors));
    const double r = rows / row_tiles, v = columns / column_tiles;
    return row_tiles * column_tiles *
           (1.15 * step(r, v) * std::ceil(depth / lanes_) + 35 + 4 * r * v);
  }
  const double strips = std::ceil(rows / kProductRows), r = rows / strips;
  const double vectors = std::ceil(columns / lanes_);
  const double whole = std::floor(vectors / kernels.product_vectors);
  const double rest = vectors - whole * kernels.product_vectors;
  const auto tile = [&](double v) { return v == 0 ? 0 : step(r, v) * depth + 36 + r * v; };
  if (kernels.product_vectors == 2 && rows <= 2) return 12 + std::ceil(vectors / 4) * tile(4);
  // With 16 registers, an odd vector joins the two before it.
  const bool joins = kernels.product_vectors == 2 && rest == 1 && whole > 0;
  return strips * (12 + whole * tile(kernels.product_vectors) + (joins ? tile(2) / 2 : tile(rest)));
}

template <class Real>
void Multiplication<Real>::anticipate(Lookahead& lookahead, const Operand& streamed) const {
  if (few_held_) return;  // There is no arithmetic to hide behind.
  streamed
      .part({0, std::min(width_, streamed.lines.count)},
            {0, std::min(depth_, streamed.depth.count)})
      .anticipate(lookahead);
}

template <class Real>
void Multiplication<Real>::run(const Driver<Real>& driver, const Launch& launch, int worker,
                               const Operand& held, const Operand& streamed, Result result,
                               Lookahead& later) const {
  const Kernels<Real>& kernels = driver.kernels;
  const Workspace& workspace = driver.workspace;
  const Index depth = held.depth.count, lines = streamed.lines.count;
  const Range all_held{0, held.lines.count};
  const Index parts = ceil_div(lines, width_);
  const Index first_channel = result.scaling ? result.scaling->first_channel : 0;
  // In vector multiply-adds, as the kernels count it.
  const auto work = [&](Index some_lines, Index some_depth) {
    if (form_.inner_products) return all_held.size() * some_lines * some_depth / lanes_;
    return some_depth * (form_.held_rows ? all_held.size() * ceil_div(some_lines, lanes_)
                                         : some_lines * ceil_div(all_held.size(), lanes_));
  };
  later.spread_over(work(lines, depth));
  Lookahead soon(workspace.at(soon_storage_, launch, worker));
  // A few streams are too little for a call, so all chunks between the first and last make one.
  const bool repeats =
      depth_ == kStreams && few_held_ && form_.vectors_of_streamed() &&
      (result.padded || lines % lanes_ == 0) && depth > 3 * depth_ &&
      access(held.part(all_held, {0, depth_}), held_role_) == Access::in_place &&
      access(streamed.part({0, lines}, {0, depth_}), streamed_role_) == Access::in_place;
  for (Index d = 0, chunks; d * depth_ < depth; d += chunks) {
    chunks = repeats && d == 1 ? ceil_div(depth, depth_) - 2 : 1;
    const Range deep = Chunks::part(d, depth_, depth),
                deeper = Chunks::part(d + chunks, depth_, depth);
    const Ready first = prepare(kernels, held.part(all_held, deep), held_role_,
                                workspace.at(held_buffer_, launch, worker));
    for (Index p = 0; p < parts; ++p) {
      const Range some = Chunks::part(p, width_, lines);
      const Ready second = prepare(kernels, streamed.part(some, deep), streamed_role_,
                                   workspace.at(streamed_buffer_, launch, worker));
      soon.clear();
      if (p + 1 < parts) anticipate(soon, streamed.part({some.end, lines}, deep));
      if (!deeper.empty()) {
        if (p + 1 == parts) anticipate(soon, streamed.part({0, lines}, deeper));
        const auto share = [&](Range range) {
          return shifted(Chunks::part(p, ceil_div(range.size(), parts), range.size()), range.begin);
        };
        (held.depth.adjacent() ? held.part(share(all_held), deeper)
                               : held.part(all_held, share(deeper)))
            .anticipate(soon);
      }
      soon.add(later.due(work(some.size(), deep.size())));
      soon.spread_over(work(some.size(), deep.size()));
      if (result.scaling) result.scaling->first_channel = first_channel + some.begin;
      const Ready &a = form_.held_rows ? first : second, &b = form_.held_rows ? second : first;
      const Index rows = form_.held_rows ? all_held.size() : some.size();
      const Index columns = form_.held_rows ? some.size() : all_held.size();
      Real* const corner = result.data + some.begin * (form_.held_rows ? 1 : result.pitch);
      const bool accumulate = result.accumulate || d > 0;
      if (form_.inner_products) {
        kernels.dot_matrices({a.data, b.data, corner, rows, columns, deep.size(), a.line_pitch,
                              b.line_pitch, result.pitch, accumulate, &soon});
        continue;
      }
      const Segment segment{0, 0, deep.size()};
      kernels.plain.multiply(
          {.a = a.data,
           .b = b.data,
           .c = corner,
           .rows = rows,
           .vectors = ceil_div(columns, lanes_),
           .a_row = a.line_pitch,
           .a_step = a.step,
           .b_step = b.step,
           .c_row = result.pitch,
           .segments = &segment,
           .segment_count = 1,
           .accumulate = accumulate,
           .lookahead = &soon,
           .scaling = result.scaling && deeper.empty() ? &*result.scaling : nullptr,
           .b_panel = b.line_pitch,
           .by_strips = true,
           .missing_lanes = result.padded ? 0 : -columns & (lanes_ - 1),
           .repeats = chunks,
           .a_repeat = depth_ * a.step,
           .b_repeat = depth_ * b.step});
      if (result.activation != Activation::none && deeper.empty()) {
        kernels.activate_rows(result.activation, result.slope, corner, rows, result.pitch, columns);
      }
    }
  }
}

template class Multiplication<float>;
template class Multiplication<double>;

}  // namespace dilconv::cpu
