// Damages saved files, repairs their checksums so that the damage reaches the steps, and runs what
// the C library still accepts. It is meant for the sanitizers: `make -C tests/native fuzz`.
//
//   fuzz FIRST_SEED CASES FILE...
//
// A case depends on its seed and the files alone, and a failure prints its seed.
#include <sanitizer/common_interface_defs.h>
#include <signal.h>
#include <sys/time.h>

#include <fstream>
#include <random>

#include "../dilconv/include/dilconv.h"
#include "engine/file.h"

using namespace dilconv;

namespace {

// A damaged file may describe a model of any size. This stands for a machine too small for it.
constexpr std::size_t kLargestAllocation = 4 << 20;
constexpr int kMostSecondsPerCase = 30;

using Buffer = std::vector<std::byte>;

Index current_seed;
std::mt19937_64 generator;

Index below(Index count) { return generator() % count; }
template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

void report_seed() { std::fprintf(stderr, "FAILED seed %ld\n", current_seed); }

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s (the last error is: %s)\n", what, dilconv_last_error());
  __sanitizer_print_stack_trace();
  report_seed();
  std::_Exit(1);
}

Index word_at(const Buffer& bytes, Index i) {
  Index word;
  std::memcpy(&word, bytes.data() + i * sizeof word, sizeof word);
  return word;
}

// Mostly one that holds a small integer, since nothing depends on the letters and weights.
Index pick_word(const Buffer& bytes, Index words) {
  for (;;) {
    const Index i = below(words), word = word_at(bytes, i);
    if ((word >= -(1 << 20) && word <= 1 << 20) || below(16) == 0) return i;
  }
}

Index changed(Index word, Index another) {
  const auto bits = static_cast<std::uint64_t>(word);
  const Index power = Index{1} << below(63);
  const double real = one_of<double>({0, -1, 0.5, 3, 1e-300, 1e30, HUGE_VAL, NAN});
  return one_of<Index>({Index(bits + 1),
                        Index(bits - 1),
                        Index(bits + 2),
                        Index(bits * 2),
                        word / 2,
                        Index(-bits),
                        0,
                        1,
                        -1,
                        below(8),
                        below(64),
                        below(5000),
                        another,
                        another,
                        word ^ power,
                        power,
                        power - 1,
                        -power,
                        INT64_MIN,
                        engine::kLargestSize,
                        std::bit_cast<Index>(real)});
}

// Of the first so many words.
void change_word(Buffer& bytes, Index words) {
  if (words == 0) return;
  const Index i = pick_word(bytes, words);
  const Index near = std::clamp<Index>(i + below(17) - 8, 0, words - 1);
  const Index word = changed(word_at(bytes, i), word_at(bytes, near));
  std::memcpy(bytes.data() + i * sizeof word, &word, sizeof word);
}

// Takes a word for a list's count, and keeps the words after it in step with a new count.
void resize_list(Buffer& bytes) {
  const Index words = bytes.size() / sizeof(Index);
  if (words < 2) return;
  const Index i = pick_word(bytes, words - 1), step = one_of({-1, 1});
  const std::uint64_t count = static_cast<std::uint64_t>(word_at(bytes, i)) + step;
  std::memcpy(bytes.data() + i * sizeof count, &count, sizeof count);
  const auto first = bytes.begin() + (i + 1) * sizeof count;
  const Buffer item(first, first + sizeof count);
  step < 0 ? bytes.erase(first, first + sizeof count)
           : bytes.insert(first, item.begin(), item.end());
}

// Otherwise most damage to a size would be noticed by the outputs' stated shapes alone.
void free_output_sizes(Buffer& shapes) {
  Index next = 0;
  for (const bool is_output : {false, true}) {
    for (Index left = word_at(shapes, next++); left > 0; --left) {
      const Index rank = word_at(shapes, next++);
      if (is_output) std::memset(shapes.data() + next * sizeof(Index), -1, rank * sizeof(Index));
      next += rank;
    }
  }
}

Buffer damaged(const Buffer& original) {
  engine::File file = engine::File::read(original);
  std::vector<Buffer> blocks;
  for (const engine::Bytes block : file.blocks) blocks.emplace_back(block.begin(), block.end());
  if (file.contents == engine::Contents::model) free_output_sizes(blocks[engine::kShapesBlock]);
  for (Index left = one_of({1, 1, 1, 2, 2, 3, 6}); left > 0; --left) {
    Buffer& block = blocks[below(8) ? Index{engine::kProgramBlock} : below(blocks.size())];
    below(8) ? change_word(block, block.size() / sizeof(Index)) : resize_list(block);
  }
  file.blocks.assign(blocks.begin(), blocks.end());
  Buffer bytes(file.size());
  file.write(bytes);
  if (below(32) == 0) change_word(bytes, std::min<Index>(bytes.size() / 8, 8 + blocks.size()));
  if (below(64) == 0) bytes.resize(engine::kFileHeaderBytes + below(bytes.size()));
  engine::seal_file(bytes);
  return bytes;
}

// Zero if it would not fit.
std::size_t bytes_of(const dilconv_tensor& tensor) {
  double bytes = element_size(static_cast<DType>(tensor.dtype));
  for (int axis = 0; axis < tensor.rank; ++axis) bytes *= tensor.sizes[axis];
  return bytes > kLargestAllocation ? 0 : bytes;
}

// Integers are small, so that a look-up takes them.
Buffer values_for(const dilconv_tensor& tensor) {
  Buffer data(bytes_of(tensor));
  const int size = element_size(static_cast<DType>(tensor.dtype));
  const bool is_wild = below(8) == 0;
  for (std::size_t at = 0; at < data.size(); at += size) {
    const float real = below(2001) / 1000.0f - 1;
    std::uint64_t bits = below(3);
    if (tensor.dtype == DILCONV_FLOAT32) bits = std::bit_cast<std::uint32_t>(real);
    if (tensor.dtype == DILCONV_FLOAT64) bits = std::bit_cast<std::uint64_t>(double{real});
    if (is_wild && below(8) == 0) bits = generator();
    std::memcpy(data.data() + at, &bits, size);
  }
  return data;
}

// Copying them has the sanitizer check that they are all there.
void check_outputs(const dilconv_model* model, const std::vector<dilconv_tensor>& outputs) {
  for (int i = 0; i < std::ssize(outputs); ++i) {
    const dilconv_tensor& output = outputs[i];
    dilconv_tensor stated;
    require(dilconv_output_name(model, i) && !dilconv_output_shape(model, i, &stated) &&
                output.dtype == stated.dtype && output.rank == stated.rank,
            "an output is not as the model states");
    const auto* data = static_cast<const std::byte*>(output.data);
    const Buffer copy(data, data + bytes_of(output));
  }
}

// Whether any call succeeded.
bool run(const dilconv_model* model, const std::vector<engine::Shape>& example) {
  dilconv_context* const context = dilconv_context_new(model, one_of({1, 1, 1, 3}), below(80));
  if (!context) return false;
  std::vector<dilconv_tensor> inputs(dilconv_input_count(model));
  std::vector<dilconv_tensor> outputs(dilconv_output_count(model));
  const bool is_stream = dilconv_is_stream(model);
  bool ran = false;
  for (int call = 0; call < (is_stream ? 6 : 2); ++call) {
    const Index length = below(100), stretch = call == 0 ? 0 : below(13) - 6;
    std::vector<Buffer> data;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      require(!dilconv_input_shape(model, i, &inputs[i]), "an input has no shape");
      for (int axis = 0; axis < inputs[i].rank; ++axis) {
        Index& size = inputs[i].sizes[axis];
        if (size < 0) size = is_stream ? length : std::max<Index>(example[i][axis] + stretch, 0);
      }
      inputs[i].data = data.emplace_back(values_for(inputs[i])).data();
    }
    const bool ends = is_stream && below(4) == 0;
    const int status = ends ? dilconv_flush(context, outputs.data())
                            : dilconv_run(context, inputs.data(), outputs.data());
    if (status == 0) check_outputs(model, outputs), ran = true;
    if (below(16) == 0) dilconv_reset(context);
  }
  dilconv_context_free(context);
  return ran;
}

enum Outcome { refused, opened, ran };

Outcome attempt(const Buffer& bytes) {
  const itimerval limit{{}, {kMostSecondsPerCase, 0}};
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);
  dilconv_model* const model = dilconv_open_memory(bytes.data(), bytes.size());
  require(model || *dilconv_last_error(), "a refusal gave no reason");
  if (!model) return refused;
  std::vector<engine::Shape> example;
  if (!dilconv_is_stream(model)) example = engine::SavedModel(engine::File::read(bytes)).example;
  const Outcome outcome = run(model, example) ? ran : opened;
  dilconv_close(model);
  return outcome;
}

void* allocate(std::size_t bytes, std::size_t alignment) {
  void* memory;
  if (bytes > kLargestAllocation || posix_memalign(&memory, alignment, bytes))
    throw std::bad_alloc();
  return memory;
}

}  // namespace

void* operator new(std::size_t bytes) { return allocate(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t to) {
  return allocate(bytes, std::size_t(to));
}

// The sanitizer's own operator delete frees what those two give.
extern "C" const char* __asan_default_options() {
  return "alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:allocator_may_return_null=1:"
         "max_allocation_size_mb=64:hard_rss_limit_mb=2000:handle_abort=1";
}
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1"; }

int main(int count, char** arguments) {
  require(count > 3, "usage: fuzz FIRST_SEED CASES FILE...");
  __sanitizer_set_death_callback(report_seed);
  signal(SIGVTALRM, [](int) { require(false, "a case does not end"); });
  std::vector<Buffer> originals;
  for (int i = 3; i < count; ++i) {
    std::ifstream file(arguments[i], std::ios::binary | std::ios::ate);
    require(file.good(), "a file cannot be read");
    Buffer& bytes = originals.emplace_back(file.tellg());
    file.seekg(0).read(reinterpret_cast<char*>(bytes.data()), bytes.size());
    require(attempt(bytes) == ran, "an undamaged file does not run");
  }
  const Index first = std::atoll(arguments[1]), cases = std::atoll(arguments[2]);
  Index outcomes[3] = {};
  for (current_seed = first; current_seed < first + cases; ++current_seed) {
    generator.seed(current_seed);
    ++outcomes[attempt(damaged(originals[below(originals.size())]))];
  }
  std::printf("%ld damaged files: %ld refused, %ld only opened, %ld ran\n", cases,
              outcomes[refused], outcomes[opened], outcomes[ran]);
  require(cases < 1000 || outcomes[ran] > cases / 50, "too little of the damage reaches the steps");
}
