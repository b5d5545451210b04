/* A demanding host for a saved file, on Linux with glibc.
 *
 *   host real-time FILE    counts the allocations, locks and system calls of a thread that runs it
 *   host arithmetic FILE   runs it in an odd floating-point mode, and counts changes to that mode
 *                          and differences from the results of the usual one */
#define _GNU_SOURCE
#include <dilconv.h>
#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LONGEST_CHUNK = 64, MOST_TENSORS = 4 };

static volatile long is_counting, allocations, locks, calls, samples, is_done;

/* The library's calls, and those of the C++ library under it, come to these. */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void*);
static void* counted(void* memory) { return allocations += is_counting, memory; }
void* malloc(size_t size) { return counted(__libc_malloc(size)); }
void* calloc(size_t count, size_t size) { return counted(__libc_calloc(count, size)); }
void* realloc(void* memory, size_t size) { return counted(__libc_realloc(memory, size)); }
void* aligned_alloc(size_t to, size_t size) { return counted(__libc_memalign(to, size)); }
int posix_memalign(void** memory, size_t to, size_t size) {
  return (*memory = aligned_alloc(to, size)) ? 0 : ENOMEM;
}
void free(void* memory) { __libc_free(memory ? counted(memory) : NULL); }

int pthread_mutex_lock(pthread_mutex_t* mutex) {
  static int (*lock)(pthread_mutex_t*);
  if (!lock) *(void**)&lock = dlsym(RTLD_NEXT, "pthread_mutex_lock");
  locks += is_counting;
  return lock(mutex);
}

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s failed. %s\n", what, dilconv_last_error());
  _exit(1);
}

static dilconv_model* model;
static float noise[1 << 16];
static int64_t zeros[1 << 16];

/* Each free size is `length`. Floats differ from turn to turn, and integers are 0. */
static void run(dilconv_context* context, int turn, int length, dilconv_tensor* outputs) {
  dilconv_tensor inputs[MOST_TENSORS];
  for (int i = 0; i < dilconv_input_count(model); ++i) {
    require(dilconv_input_shape(model, i, &inputs[i]) == 0, "dilconv_input_shape");
    for (int axis = 0; axis < inputs[i].rank; ++axis) {
      if (inputs[i].sizes[axis] < 0) inputs[i].sizes[axis] = length;
    }
    inputs[i].data = inputs[i].dtype == DILCONV_FLOAT32 ? (void*)(noise + turn) : zeros;
  }
  require(dilconv_run(context, inputs, outputs) == 0, "dilconv_run");
  samples += length;
}

static void count_call(int signal_number) {
  (void)signal_number;
  calls += 1;
  is_done = 1;
  for (;;) continue; /* the call was not made, so its caller cannot go on */
}

/* From here on, any system call of this thread raises SIGSYS instead. */
static void trap_system_calls(void) {
  struct sock_filter trap = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP);
  const struct sock_fprog program = {1, &trap};
  signal(SIGSYS, count_call);
  require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
              !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program),
          "seccomp");
}

/* A new thread, as an audio callback's is, so that its very first call is counted too. */
static void* play(void* context) {
  dilconv_tensor outputs[MOST_TENSORS];
  const int is_stream = dilconv_is_stream(model);
  is_counting = 1;
  if (!is_stream) run(context, 0, 8, outputs);
  trap_system_calls();
  if (!is_stream) getppid();
  for (int turn = 0; turn < 3 * (LONGEST_CHUNK + 1); ++turn) {
    run(context, turn, turn % 3 ? turn % (LONGEST_CHUNK + 1) : LONGEST_CHUNK, outputs);
    if (turn % 50 == 30) require(dilconv_flush(context, outputs) == 0, "dilconv_flush");
    if (turn == 100) dilconv_reset(context);
  }
  is_counting = 0;
  is_done = 1;
  for (;;) continue; /* ending a thread is a system call */
  return NULL;
}

static void check_real_time(void) {
  dilconv_context* context = dilconv_context_new(model, 1, LONGEST_CHUNK);
  pthread_t thread;
  require(context && !pthread_create(&thread, NULL, play, context), "starting");
  while (!is_done) usleep(1000);
  is_counting = 0;
  printf("%ld samples, %ld allocations, %ld locks, %ld calls\n", samples, allocations, locks,
         calls);
}

static int changes;
static fenv_t odd_mode;

static void note_changes(void) {
  fenv_t mode;
  memset(&mode, 0, sizeof mode);
  fegetenv(&mode);
  changes += memcmp(&mode, &odd_mode, sizeof mode) != 0;
}

static void check_arithmetic(const char* path) {
  dilconv_tensor usual[MOST_TENSORS], odd[MOST_TENSORS];
  run(dilconv_context_new(model, 2, 0), 0, 24, usual);
  feclearexcept(FE_ALL_EXCEPT);
  fesetround(FE_UPWARD);
  feenableexcept(FE_ALL_EXCEPT); /* so that even rounding traps */
  fegetenv(&odd_mode);

  model = dilconv_open(path);
  note_changes();
  dilconv_context* context = dilconv_context_new(model, 2, 0);
  note_changes();
  run(context, 0, 24, odd);
  note_changes();
  size_t bytes = sizeof(float);
  for (int axis = 0; axis < odd->rank; ++axis) bytes *= odd->sizes[axis];
  const int differences = bytes == 0 || memcmp(usual->data, odd->data, bytes);
  dilconv_flush(context, odd); /* refused unless it is a stream */
  note_changes();
  dilconv_reset(context);
  dilconv_context_free(context);
  dilconv_close(model);
  note_changes();
  printf("%d changes, %d differences\n", changes, differences);
}

int main(int count, char** arguments) {
  require(count == 3 && (model = dilconv_open(arguments[2])), "opening");
  for (size_t i = 0; i < sizeof noise / sizeof *noise; ++i) noise[i] = 1.0 * rand() / RAND_MAX;
  strcmp(arguments[1], "real-time") ? check_arithmetic(arguments[2]) : check_real_time();
  fflush(stdout);
  _exit(0);
}
