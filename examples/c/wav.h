/* Reads and writes WAV files of integer or floating-point samples, on a little-endian machine. */
#ifndef WAV_H
#define WAV_H

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WAV_INTEGER = 1, WAV_FLOAT = 3, WAV_EXTENSIBLE = 0xfffe };

/* As the "fmt " chunk starts. */
typedef struct {
  uint16_t encoding, channels;
  uint32_t rate, bytes_per_second;
  uint16_t frame_bytes, bits;
} wav_format;

typedef struct {
  wav_format format;
  const unsigned char* samples; /* frame by frame */
  size_t frames;
} wav_audio;

static uint64_t wav_number(const unsigned char* bytes, size_t count) {
  uint64_t number = 0;
  memcpy(&number, bytes, count);
  return number;
}

static int wav_sample_bytes(const wav_format* format) {
  return format->frame_bytes / format->channels;
}

static const char* wav_read_format(const unsigned char* chunk, size_t size, wav_format* format) {
  if (size < sizeof *format) return "its format chunk is too short";
  memcpy(format, chunk, sizeof *format);
  if (format->encoding == WAV_EXTENSIBLE && size >= 26)
    format->encoding = wav_number(chunk + 24, 2);
  if (format->encoding != WAV_INTEGER && format->encoding != WAV_FLOAT)
    return "it is compressed: convert it to PCM";
  if (format->channels == 0 || format->frame_bytes % format->channels) return "its format is wrong";
  const int bytes = wav_sample_bytes(format);
  const int is_known =
      format->encoding == WAV_FLOAT ? bytes == 4 || bytes == 8 : bytes >= 1 && bytes <= 4;
  if (!is_known || (format->bits + 7) / 8 != bytes)
    return "its samples must be integers of 8 to 32 bits, or floats of 32 or 64";
  return NULL;
}

/* Finds the audio in a file's bytes. Returns NULL, or else what is wrong with the file. */
static const char* wav_parse(const unsigned char* file, size_t size, wav_audio* audio) {
  if (size < 12 || memcmp(file + 8, "WAVE", 4)) return "it is no WAV file";
  if (memcmp(file, "RIFF", 4)) return "it is RF64 or big-endian: convert it to plain WAV";
  const char* problem = "it has no format chunk before its samples";
  for (size_t at = 12; at + 8 <= size;) {
    const unsigned char *name = file + at, *chunk = name + 8;
    const size_t left = size - at - 8;
    size_t length = wav_number(name + 4, 4);
    if (!memcmp(name, "data", 4)) {
      if (problem) return problem;
      /* What writes to a pipe cannot go back for the sizes, and leaves 0 or about 2^31 or 2^32. */
      const int is_unfinished = length == 0 && wav_number(file + 4, 4) != size - 8;
      if (is_unfinished || (length > left && length >= 0x7fff0000)) length = left;
      if (length > left) return "it is truncated";
      audio->samples = chunk;
      audio->frames = length / audio->format.frame_bytes;
      return NULL;
    }
    if (length > left) return "it is truncated";
    if (!memcmp(name, "fmt ", 4)) problem = wav_read_format(chunk, length, &audio->format);
    at += 8 + length + length % 2;
  }
  return "it has no samples";
}

/* Full scale is 1. */
static float wav_sample(const wav_audio* audio, size_t frame, int channel) {
  const int bytes = wav_sample_bytes(&audio->format);
  const unsigned char* at = audio->samples + frame * audio->format.frame_bytes + channel * bytes;
  union {
    uint64_t bits;
    float as_float;
    double as_double;
  } sample = {wav_number(at, bytes)};
  if (audio->format.encoding == WAV_FLOAT) return bytes == 4 ? sample.as_float : sample.as_double;
  if (bytes == 1) sample.bits ^= 0x80; /* only 8-bit samples are unsigned */
  return (int32_t)(sample.bits << (32 - 8 * bytes)) / 2147483648.0;
}

/* Integers are rounded, and clipped at full scale. */
static void wav_write_sample(FILE* file, const wav_format* format, float value) {
  const int bytes = wav_sample_bytes(format);
  const double wide = value, scale = (uint64_t)1 << (8 * bytes - 1);
  if (format->encoding == WAV_FLOAT) {
    fwrite(bytes == 4 ? (const void*)&value : (const void*)&wide, bytes, 1, file);
    return;
  }
  const double scaled = isnan(wide) ? 0 : wide * scale;
  const double clipped = scaled < -scale ? -scale : scaled > scale - 1 ? scale - 1 : scaled;
  const int64_t integer = (int64_t)(clipped + scale + 0.5) - (bytes == 1 ? 0 : (int64_t)scale);
  fwrite(&integer, bytes, 1, file);
}

enum { WAV_HEADER_BYTES = 44 };

/* Call it once the samples are written, from WAV_HEADER_BYTES on. Returns 0 on success. */
static int wav_finish(FILE* file, const wav_format* format) {
  const long end = ftell(file);
  if (end < WAV_HEADER_BYTES || end > 0xfffffff0) return -1;
  const uint32_t data = end - WAV_HEADER_BYTES, riff = end + data % 2 - 8, fmt = sizeof *format;
  if (data % 2) fputc(0, file);
  if (fseek(file, 0, SEEK_SET)) return -1;
  fputs("RIFF", file);
  fwrite(&riff, 4, 1, file);
  fputs("WAVEfmt ", file);
  fwrite(&fmt, 4, 1, file);
  fwrite(format, fmt, 1, file);
  fputs("data", file);
  fwrite(&data, 4, 1, file);
  return ferror(file) | fclose(file);
}

#endif
