/* Labels each voxel of a volume with a saved model, on every processor.
 *
 *   cc examples/c/segment_volume.c -o segment_volume $(python -m dilconv flags)
 *   ./segment_volume segmenter.dilconv volume.raw DEPTH HEIGHT WIDTH labels.raw
 *
 * The volume is bare float32, with its width varying fastest. The model takes it as (1, 1, depth,
 * height, width), and gives scores of (1, classes, depth, height, width). A label is one byte. */
#include <dilconv.h>

#include "common.h"

int main(int count, char** arguments) {
  if (count != 7) fail("usage", "segment_volume MODEL VOLUME.raw DEPTH HEIGHT WIDTH LABELS.raw");
  const char *model_path = arguments[1], *volume_path = arguments[2], *labels_path = arguments[6];

  dilconv_tensor volume = {NULL, DILCONV_FLOAT32, 5, {1, 1}}, scores;
  size_t voxels = 1, size;
  for (int axis = 2; axis < 5; ++axis)
    voxels *= volume.sizes[axis] = read_count(arguments[axis + 1]);
  volume.data = read_file(volume_path, &size);
  if (size != voxels * sizeof(float)) fail(volume_path, "it is not float32 of these sizes");

  dilconv_model* model = dilconv_open(model_path);
  if (!model) fail("dilconv", dilconv_last_error());
  if (dilconv_input_count(model) != 1 || dilconv_output_count(model) != 1)
    fail(model_path, "it must have one input and one output");
  dilconv_context* context = dilconv_context_new(model, 0, 0);
  if (!context || dilconv_run(context, &volume, &scores)) fail("dilconv", dilconv_last_error());
  if (scores.dtype != DILCONV_FLOAT32 || scores.rank != 5 || scores.sizes[1] > 256 ||
      memcmp(scores.sizes + 2, volume.sizes + 2, 3 * sizeof *scores.sizes))
    fail(model_path, "it must score each voxel for up to 256 classes");

  FILE* labels = fopen(labels_path, "wb");
  if (!labels) fail(labels_path, strerror(errno));
  for (size_t voxel = 0; voxel < voxels; ++voxel) {
    const float* score = (const float*)scores.data + voxel;
    int best = 0;
    for (int label = 1; label < scores.sizes[1]; ++label) {
      if (score[label * voxels] > score[best * voxels]) best = label;
    }
    fputc(best, labels);
  }
  if (ferror(labels) | fclose(labels)) fail(labels_path, strerror(errno));
  printf("labelled %zu voxels with %d classes\n", voxels, (int)scores.sizes[1]);

  dilconv_context_free(context);
  dilconv_close(model);
  free(volume.data);
  return 0;
}
