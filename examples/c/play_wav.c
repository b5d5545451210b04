/* Plays a WAV file through a saved stream a block at a time, as an audio callback would.
 *
 *   cc examples/c/play_wav.c -o play_wav $(python -m dilconv flags)
 *   ./play_wav amp.dilconv input.wav output.wav [BLOCK]
 *
 * The stream takes and gives float32 audio, with time last. If it takes one channel, each of the
 * file's gets a context of its own. The output has the input's encoding and sample rate. */
#include <dilconv.h>

#include "common.h"
#include "wav.h"

/* All that a tensor holds for each sample, or 0 if it is no audio. */
static int64_t channels_of(const dilconv_tensor* shape) {
  int64_t channels = shape->dtype == DILCONV_FLOAT32 && shape->rank > 0;
  for (int axis = 0; axis < shape->rank - 1; ++axis) channels *= shape->sizes[axis];
  return channels > 0 && shape->sizes[shape->rank - 1] == -1 ? channels : 0;
}

/* Interleaves each context's output. */
static void write_frames(FILE* file, const wav_format* format, const dilconv_tensor* outputs,
                         int contexts) {
  const int64_t length = outputs->sizes[outputs->rank - 1];
  const int each = format->channels / contexts;
  for (int64_t t = 0; t < length; ++t) {
    for (int channel = 0; channel < format->channels; ++channel) {
      const float* samples = outputs[channel / each].data;
      wav_write_sample(file, format, samples[channel % each * length + t]);
    }
  }
}

int main(int count, char** arguments) {
  if (count != 4 && count != 5) fail("usage", "play_wav STREAM INPUT.wav OUTPUT.wav [BLOCK]");
  const char *stream_path = arguments[1], *input_path = arguments[2], *output_path = arguments[3];
  const size_t block = count == 5 ? read_count(arguments[4]) : 64;

  dilconv_model* model = dilconv_open(stream_path);
  if (!model) fail("dilconv", dilconv_last_error());
  dilconv_tensor chunk, result;
  if (!dilconv_is_stream(model) || dilconv_input_count(model) != 1 ||
      dilconv_output_count(model) != 1 || dilconv_input_shape(model, 0, &chunk) ||
      dilconv_output_shape(model, 0, &result) || !channels_of(&chunk) || !channels_of(&result))
    fail(stream_path, "it must be a stream from one float32 signal to another, with time last");
  const int64_t taken = channels_of(&chunk);

  size_t size;
  unsigned char* bytes = read_file(input_path, &size);
  wav_audio audio = {0};
  const char* problem = wav_parse(bytes, size, &audio);
  if (problem) fail(input_path, problem);
  if (taken != 1 && taken != audio.format.channels)
    fail(input_path, "it does not have as many channels as the stream takes");
  const int contexts = audio.format.channels / taken;

  wav_format format = audio.format;
  const int64_t frame_bytes = contexts * channels_of(&result) * wav_sample_bytes(&format);
  if (frame_bytes > UINT16_MAX) fail(stream_path, "it gives more channels than a WAV file holds");
  format.bits = 8 * wav_sample_bytes(&format);
  format.channels = contexts * channels_of(&result);
  format.frame_bytes = frame_bytes;
  format.bytes_per_second = format.rate * format.frame_bytes;

  /* Everything that allocates comes before the first block. */
  dilconv_context** context = resized(NULL, contexts * sizeof *context);
  dilconv_tensor* outputs = resized(NULL, contexts * sizeof *outputs);
  float* samples = chunk.data = resized(NULL, taken * block * sizeof *samples);
  for (int c = 0; c < contexts; ++c) {
    context[c] = dilconv_context_new(model, 1, block);
    if (!context[c]) fail("dilconv", dilconv_last_error());
  }
  FILE* output = fopen(output_path, "wb");
  if (!output || fseek(output, WAV_HEADER_BYTES, SEEK_SET)) fail(output_path, strerror(errno));

  for (size_t start = 0; start < audio.frames; start += block) {
    const size_t length = audio.frames - start < block ? audio.frames - start : block;
    chunk.sizes[chunk.rank - 1] = length;
    for (int c = 0; c < contexts; ++c) {
      for (size_t i = 0; i < taken * length; ++i)
        samples[i] = wav_sample(&audio, start + i % length, c + i / length);
      if (dilconv_run(context[c], &chunk, &outputs[c])) fail("dilconv", dilconv_last_error());
    }
    write_frames(output, &format, outputs, contexts);
  }
  for (int c = 0; c < contexts; ++c) {
    if (dilconv_flush(context[c], &outputs[c])) fail("dilconv", dilconv_last_error());
  }
  write_frames(output, &format, outputs, contexts);
  if (wav_finish(output, &format)) fail(output_path, "it could not be written, or is past 4 GB");
  printf("played %zu frames, with %d samples of delay\n", audio.frames,
         (int)dilconv_latency(model));

  for (int c = 0; c < contexts; ++c) dilconv_context_free(context[c]);
  dilconv_close(model);
  free(samples), free(outputs), free(context), free(bytes);
  return 0;
}
