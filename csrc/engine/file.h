// The file that `dilconv.save` writes: a header, and then blocks of bytes. docs/file-format.md has
// the layout. Whatever reads one throws ArgumentError if it is truncated, damaged or newer.
#pragma once

#include "engine/program.h"

namespace dilconv::engine {

using Bytes = std::span<const std::byte>;

constexpr Index kFormatVersion = 1;
constexpr std::size_t kFileHeaderBytes = 40;
constexpr std::size_t kBlockAlignment = 64;

// Saved files hold the numbers of these two. Only a model has blocks after its program.
enum class Contents { model, stream };
enum Block { kNestingBlock, kProgramBlock, kShapesBlock, kFirstConstantBlock };

struct File {
  Contents contents;
  std::vector<Bytes> blocks;

  // The blocks lie in `bytes`.
  static File read(Bytes bytes);
  std::size_t size() const;
  // `bytes` has size() of them.
  void write(std::span<std::byte> bytes) const;
};

// The size that a file should have, from its first kFileHeaderBytes, or all that there are.
Index stated_file_size(Bytes header);
void require_file_size(Bytes header, Index size);
// Writes the header that suits the rest of the bytes.
void seal_file(std::span<std::byte> bytes);

// An input or output, as a caller sees it.
struct Port {
  std::string name;
  DType dtype;
  Shape shape;  // -1 where a size is free
};

// The model in a file. Each step has been checked against its operands, at the example's sizes.
struct SavedModel {
  explicit SavedModel(const File&);

  Program program;
  std::vector<Shape> example;
  std::vector<Port> inputs, outputs;
  std::vector<Bytes> constants;
};

}  // namespace dilconv::engine
