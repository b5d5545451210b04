/* Runs the models and streams that `dilconv.save` writes. C99; it needs neither torch nor Python.
 * `python -m dilconv flags` prints the compiler's flags, and docs/deploying.md is the manual.
 *
 * A call that fails returns NULL or a negative number, and dilconv_last_error() says why. A call
 * that is refused leaves its context, and that context's last outputs, as they were. No call
 * changes the thread's floating-point mode. */
#ifndef DILCONV_H
#define DILCONV_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  DILCONV_FLOAT32 = 0,
  DILCONV_FLOAT64 = 1,
  DILCONV_INT8 = 4,
  DILCONV_UINT8 = 5,
  DILCONV_INT16 = 6,
  DILCONV_INT32 = 7,
  DILCONV_INT64 = 8,
  DILCONV_BOOL = 9 /* a byte, 0 or 1 */
};

/* Contiguous, with the last axis varying fastest. `data` may be NULL if a size is 0. */
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t sizes[8];
} dilconv_tensor;

/* A saved model or stream. It is immutable, so any number of threads may each run a context of it.
 */
typedef struct dilconv_model dilconv_model;
/* The memory and threads that a model runs in, and a stream's history. For one thread at a time. */
typedef struct dilconv_context dilconv_context;

/* Both copy what they need: the file may change, and the bytes may be freed, once they return. */
dilconv_model* dilconv_open(const char* path);
dilconv_model* dilconv_open_memory(const void* bytes, size_t size);
/* The model's contexts stay usable. NULL is ignored. */
void dilconv_close(dilconv_model* model);

/* Inputs and outputs are the model's tensors in flattened order. */
int dilconv_input_count(const dilconv_model* model);
int dilconv_output_count(const dilconv_model* model);
/* Valid until the model is closed. */
const char* dilconv_input_name(const dilconv_model* model, int index);
const char* dilconv_output_name(const dilconv_model* model, int index);
/* Fill in the dtype, rank and sizes, and set `data` to NULL. A free size is -1, and so is a
 * stream's time axis. 0 on success. */
int dilconv_input_shape(const dilconv_model* model, int index, dilconv_tensor* shape);
int dilconv_output_shape(const dilconv_model* model, int index, dilconv_tensor* shape);
/* 1 for a stream, and 0 for any other model. */
int dilconv_is_stream(const dilconv_model* model);
/* How many input samples past an output's own time a stream waits for. 0 for other models. */
int64_t dilconv_latency(const dilconv_model* model);

/* A model runs on `threads` threads, the caller's among them; 0 means one for each processor.
 * A stream runs on the caller's alone. With chunks of up to `longest_chunk` samples it neither
 * allocates, locks nor calls the system. Other models ignore `longest_chunk`. */
dilconv_context* dilconv_context_new(const dilconv_model* model, int threads,
                                     int64_t longest_chunk);
/* NULL is ignored. */
void dilconv_context_free(dilconv_context* context);

/* Reads dilconv_input_count() tensors and fills in dilconv_output_count(). The outputs' data
 * belongs to the context until its next call, which may take them as inputs. For a stream, a call
 * is one chunk, and gives every output sample that is now settled, which may be none. 0 on success.
 */
int dilconv_run(dilconv_context* context, const dilconv_tensor* inputs, dilconv_tensor* outputs);
/* Gives what remains of a stream's signal if it ends here. The next chunk starts a new one. */
int dilconv_flush(dilconv_context* context, dilconv_tensor* outputs);
/* Drops a stream's signal so far. It does nothing to other models. */
void dilconv_reset(dilconv_context* context);

/* Why this thread's last failed call failed, or "". Valid until its next one fails. */
const char* dilconv_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
