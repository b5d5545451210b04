/* Times a saved model or stream from C, on random float32 inputs.
 *
 *   time_saved FILE THREADS SECONDS LENGTH
 *
 * LENGTH is that of each free axis. It prints the seconds until the first result, opening included,
 * and the median seconds of the calls after it. */
#define _POSIX_C_SOURCE 200809L
#include <dilconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MOST_CALLS = 1 << 20, LEAST_CALLS = 3, MOST_TENSORS = 16 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int compare(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static void require(int holds) {
  if (holds) return;
  fprintf(stderr, "time_saved failed. %s\n", dilconv_last_error());
  exit(1);
}

static void fill(dilconv_tensor* input, int64_t length) {
  size_t count = 1;
  for (int axis = 0; axis < input->rank; ++axis) {
    if (input->sizes[axis] < 0) input->sizes[axis] = length;
    count *= input->sizes[axis];
  }
  float* values = input->data = malloc(count * sizeof *values);
  require(values && input->dtype == DILCONV_FLOAT32);
  for (size_t i = 0; i < count; ++i) values[i] = 3.5 * rand() / RAND_MAX - 1.75;
}

int main(int count, char** arguments) {
  static double seconds[MOST_CALLS];
  dilconv_tensor inputs[MOST_TENSORS], outputs[MOST_TENSORS];
  require(count == 5);
  const int64_t length = atoll(arguments[4]);

  double start = now();
  dilconv_model* model = dilconv_open(arguments[1]);
  require(model != NULL);
  dilconv_context* context = dilconv_context_new(model, atoi(arguments[2]), length);
  const double opening = now() - start;
  require(context && dilconv_input_count(model) <= MOST_TENSORS &&
          dilconv_output_count(model) <= MOST_TENSORS);
  for (int i = 0; i < dilconv_input_count(model); ++i) {
    require(dilconv_input_shape(model, i, &inputs[i]) == 0);
    fill(&inputs[i], length);
  }

  int calls = 0;
  for (double spent = 0; calls < MOST_CALLS && (calls <= LEAST_CALLS || spent < atof(arguments[3]));
       spent += seconds[calls++]) {
    start = now();
    require(dilconv_run(context, inputs, outputs) == 0);
    seconds[calls] = now() - start;
  }
  qsort(seconds + 1, calls - 1, sizeof *seconds, compare);
  printf("%.9f %.9f\n", opening + seconds[0], seconds[calls / 2]);
  dilconv_context_free(context);
  dilconv_close(model);
  return 0;
}
