// The functions of dilconv.h: they check their arguments, and let no exception out.
#include <sys/stat.h>

#include <atomic>
#include <cfenv>
#include <cstdio>
#include <system_error>
#include <thread>

#include "library/context.h"

using namespace dilconv;
using namespace dilconv::library;

struct dilconv_model {
  std::shared_ptr<const Opened> opened;
};

struct dilconv_context {
  std::shared_ptr<const Opened> opened;
  std::unique_ptr<Context> context;
  std::atomic_flag busy{};
};

namespace {

constexpr int kMostThreads = 1024;

// No std::string: it must take the news that memory ran out, and not keep the library loaded.
thread_local char last_error[1024];

// Rounds to nearest and traps nothing while it lives. Then the host's mode and flags are back.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::feholdexcept(&host_);
    if (std::fegetround() != FE_TONEAREST) std::fesetround(FE_TONEAREST);
  }
  ~DefaultArithmetic() { std::fesetenv(&host_); }

 private:
  std::fenv_t host_;
};

template <class Result, class Body>
Result guarded(Result failure, const Body& body) {
  const DefaultArithmetic arithmetic;
  try {
    return body();
  } catch (const std::bad_alloc&) {
    std::snprintf(last_error, sizeof last_error, "there is not enough memory");
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
  }
  return failure;
}

template <class T>
T* given(T* pointer, const char* name) {
  if (!pointer) refuse(name, " is NULL");
  return pointer;
}

const Opened& opened(const dilconv_model* model) { return *given(model, "the model")->opened; }

// Calls body(context), unless another thread is using it.
template <class Body>
int with_context(dilconv_context* context, const Body& body) {
  return guarded(-1, [&] {
    if (given(context, "the context")->busy.test_and_set(std::memory_order_acquire))
      refuse("the context is in use by another thread: give each thread its own");
    const auto release = [](std::atomic_flag* busy) { busy->clear(std::memory_order_release); };
    const std::unique_ptr<std::atomic_flag, decltype(release)> in_use(&context->busy);
    body(*context->context);
    return 0;
  });
}

dilconv_model* open_bytes(Memory memory, engine::Bytes bytes) {
  const engine::File file = engine::File::read(bytes);
  if (file.contents == engine::Contents::stream) return new dilconv_model{open_stream(file)};
  return new dilconv_model{open_model(file, std::move(memory))};
}

// The header comes first, so that no memory is spent on a file of another kind or size.
dilconv_model* open_path(const char* path) {
  const auto fail = [] { refuse(std::generic_category().message(errno)); };
  const auto close = [](std::FILE* file) { std::fclose(file); };
  struct stat status;
  if (stat(path, &status) != 0) fail();
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path, "rbe"));
  // The path may name another file by now.
  if (!file || fstat(fileno(file.get()), &status) != 0) fail();
  const auto read_start = [&](std::byte* target, std::size_t size) {
    std::rewind(file.get());
    const engine::Bytes read(target, std::fread(target, 1, size, file.get()));
    if (std::ferror(file.get())) fail();
    return read;
  };
  std::byte header[engine::kFileHeaderBytes];
  engine::require_file_size(read_start(header, sizeof header), status.st_size);
  Memory memory;
  const engine::Bytes bytes = read_start(memory.reserve(status.st_size), status.st_size);
  return open_bytes(std::move(memory), bytes);
}

const Port& port_at(const std::vector<Port>& ports, int index, const char* what) {
  if (index < 0 || index >= std::ssize(ports))
    refuse("there is no ", what, " ", index, ": the model has ", std::ssize(ports));
  return ports[index];
}

int describe(const Port& port, dilconv_tensor* shape) {
  *given(shape, "the shape") = tensor_of(nullptr, port.dtype, port.shape);
  return 0;
}

// It allocates nothing unless it refuses.
void check_input(const dilconv_tensor& input, const Port& port) {
  const auto reject = [&](const auto&... why) { refuse("input ", quoted(port.name), why...); };
  if (const int wanted = static_cast<int>(port.dtype); input.dtype != wanted) {
    const bool is_known = Range{0, std::ssize(kDTypeNames)}.contains(input.dtype);
    reject(" must be ", kDTypeNames[wanted], ", got ",
           is_known ? kDTypeNames[input.dtype] : sentence("dtype ", input.dtype));
  }
  if (input.rank != std::ssize(port.shape))
    reject(" must have ", std::ssize(port.shape), " axes, got ", input.rank);
  double extent = 1;
  bool is_empty = false;
  for (int axis = 0; axis < input.rank; ++axis) {
    const Index size = input.sizes[axis], wanted = port.shape[axis];
    if (wanted >= 0 && size != wanted)
      reject(" must have size ", wanted, " on axis ", axis, ", got ", size);
    if (size < 0) reject(" has size ", size, " on axis ", axis);
    extent *= std::max<Index>(size, 1);
    is_empty |= size == 0;
  }
  if (extent > engine::kLargestSize) reject(" is too large: the limit is 2^40 elements");
  if (is_empty) return;
  if (!input.data) reject(" has NULL for its data");
  if (reinterpret_cast<std::uintptr_t>(input.data) % element_size(port.dtype) != 0)
    reject(" has data that is not aligned to ", element_size(port.dtype), " bytes");
}

template <class Tensor>
std::span<Tensor> tensors_for(const std::vector<Port>& ports, Tensor* first, const char* name) {
  return {ports.empty() ? first : given(first, name), ports.size()};
}

}  // namespace

dilconv_model* dilconv_open(const char* path) {
  return guarded<dilconv_model*>(nullptr, [&] {
    given(path, "the path");
    try {
      return open_path(path);
    } catch (const ArgumentError& error) {
      refuse("cannot open ", quoted(path), ": ", error.what());
    }
  });
}

dilconv_model* dilconv_open_memory(const void* bytes, size_t size) {
  return guarded<dilconv_model*>(nullptr, [&] {
    const auto* source = static_cast<const std::byte*>(given(bytes, "the file's address"));
    if (size > PTRDIFF_MAX) refuse("the file's size is negative or too large");
    engine::require_file_size({source, std::min(size, engine::kFileHeaderBytes)}, size);
    Memory memory;
    std::byte* const copy = memory.reserve(size);
    std::memcpy(copy, source, size);
    return open_bytes(std::move(memory), {copy, size});
  });
}

void dilconv_close(dilconv_model* model) { delete model; }

int dilconv_input_count(const dilconv_model* model) {
  return guarded(-1, [&] { return opened(model).inputs.size(); });
}

int dilconv_output_count(const dilconv_model* model) {
  return guarded(-1, [&] { return opened(model).outputs.size(); });
}

const char* dilconv_input_name(const dilconv_model* model, int index) {
  return guarded<const char*>(
      nullptr, [&] { return port_at(opened(model).inputs, index, "input").name.c_str(); });
}

const char* dilconv_output_name(const dilconv_model* model, int index) {
  return guarded<const char*>(
      nullptr, [&] { return port_at(opened(model).outputs, index, "output").name.c_str(); });
}

int dilconv_input_shape(const dilconv_model* model, int index, dilconv_tensor* shape) {
  return guarded(-1,
                 [&] { return describe(port_at(opened(model).inputs, index, "input"), shape); });
}

int dilconv_output_shape(const dilconv_model* model, int index, dilconv_tensor* shape) {
  return guarded(-1,
                 [&] { return describe(port_at(opened(model).outputs, index, "output"), shape); });
}

int dilconv_is_stream(const dilconv_model* model) {
  return guarded(-1, [&] { return opened(model).latency.has_value(); });
}

int64_t dilconv_latency(const dilconv_model* model) {
  return guarded<Index>(-1, [&] { return opened(model).latency.value_or(0); });
}

dilconv_context* dilconv_context_new(const dilconv_model* model, int threads,
                                     int64_t longest_chunk) {
  return guarded<dilconv_context*>(nullptr, [&] {
    if (threads < 0 || threads > kMostThreads)
      refuse("threads must be from 0 to ", kMostThreads, ", got ", threads);
    if (threads == 0)
      threads = std::clamp<int>(std::thread::hardware_concurrency(), 1, kMostThreads);
    std::unique_ptr<Context> context = opened(model).new_context(threads, longest_chunk);
    return new dilconv_context{model->opened, std::move(context)};
  });
}

void dilconv_context_free(dilconv_context* context) { delete context; }

int dilconv_run(dilconv_context* context, const dilconv_tensor* inputs, dilconv_tensor* outputs) {
  return with_context(context, [&](Context& running) {
    const Opened& model = *context->opened;
    const Inputs sources = tensors_for(model.inputs, inputs, "the array of inputs");
    for (std::size_t i = 0; i < sources.size(); ++i) check_input(sources[i], model.inputs[i]);
    running.run(sources, tensors_for(model.outputs, outputs, "the array of outputs"));
  });
}

int dilconv_flush(dilconv_context* context, dilconv_tensor* outputs) {
  return with_context(context, [&](Context& running) {
    running.flush(tensors_for(context->opened->outputs, outputs, "the array of outputs"));
  });
}

void dilconv_reset(dilconv_context* context) {
  with_context(context, [](Context& running) { running.reset(); });
}

const char* dilconv_last_error(void) { return last_error; }
