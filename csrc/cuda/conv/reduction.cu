// Adds up partial sums. A block takes a run of neighbouring sums; when there are many parts, the
// run is shorter and several threads share the parts of each sum.
#include "cuda/conv/reduction.cuh"

#include "cuda/divisor.cuh"

namespace dilconv::cuda {
namespace {

template <class T>
struct Totals {
  static constexpr int kThreads = 256;
  using Sum = Accumulator<T>;

  PartialSums sums;
  int run;
  const Sum* parts;
  T* result;

  DILCONV_DEVICE void operator()(Index block) const {
    const int thread = thread_index();
    const Index size = sums.size();
    Index index = block * run + thread % run;
    LongSum<Sum> mine;
    if (index < size) {
      for (Index part = thread / run; part < sums.parts; part += kThreads / run) {
        mine.add(parts[part * size + index]);
      }
    }
    Sum* shared = shared_memory<Sum>();
    shared[thread] = mine.total();
    sync_block();
    if (thread >= run || index >= size) return;
    Sum total = 0;
    for (int i = thread; i < kThreads; i += run) total += shared[i];
    Index offset = peel(index, sums.columns) * sums.strides.channel;
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a)
      offset += peel(index, sums.taps[a]) * sums.strides.spatial[a];
    result[offset + index * sums.strides.batch] = narrow<T>(total);
  }
};

}  // namespace

void add_totals(Pipeline& pipeline, const PartialSums& sums, std::size_t offset, int buffer) {
  with_float_type(sums.dtype, [&]<class T>(T) {
    using Kernel = Totals<T>;
    using Sum = typename Kernel::Sum;
    const int run = Kernel::kThreads >> shift_to_hold(ceil_div(sums.parts, 8), 32);
    const Index blocks = ceil_div(sums.size(), run);
    const double bytes = (sums.parts + 1.0) * sums.size() * sizeof(Sum);
    pipeline.add({1.0 * blocks, 300, bytes}, [=](Buffers& buffers, const Launch& on) {
      if (!buffers[buffer]) return;
      launch(Kernel{sums, run, Scratch<Sum>{offset}.in(on), static_cast<T*>(buffers[buffer])},
             blocks, Kernel::kThreads * sizeof(Sum), on.stream);
    });
  });
}

}  // namespace dilconv::cuda
