/* What both examples do besides running a model. Each exits with a message if it fails. */
#ifndef COMMON_H
#define COMMON_H

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void fail(const char* subject, const char* problem) {
  fprintf(stderr, "%s: %s\n", subject, problem);
  exit(1);
}

static void* resized(void* memory, size_t bytes) {
  memory = realloc(memory, bytes);
  if (!memory) fail("realloc", strerror(errno));
  return memory;
}

static unsigned char* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  if (!file) fail(path, strerror(errno));
  unsigned char* bytes = NULL;
  *size = 0;
  for (size_t capacity = 1 << 16; !feof(file); capacity *= 2) {
    bytes = resized(bytes, capacity);
    *size += fread(bytes + *size, 1, capacity - *size, file);
    if (ferror(file)) fail(path, strerror(errno));
  }
  fclose(file);
  return bytes;
}

static long read_count(const char* text) {
  char* end;
  const long count = strtol(text, &end, 10);
  if (*end || count < 1 || count > 1 << 20) fail(text, "expected a whole number from 1 to 2^20");
  return count;
}

#endif
