#include "engine/file.h"

#include "engine/digest.h"
#include "engine/planner.h"

namespace dilconv::engine {
namespace {

static_assert(std::endian::native == std::endian::little, "files are read in place");

// The first byte is no text, so that a transfer which alters text shows at once.
constexpr std::string_view kSignature = "\211dilconv";

struct Header {
  char signature[8];
  Index version, size;
  Digest checksum;  // of all that follows it
};
static_assert(sizeof(Header) == kFileHeaderBytes);

Header header_of(Bytes bytes) {
  if (bytes.empty()) refuse("the file is empty");
  Header header{};
  std::memcpy(&header, bytes.data(), std::min(bytes.size(), sizeof header));
  const std::string_view start(header.signature, std::min(bytes.size(), kSignature.size()));
  if (!kSignature.starts_with(start)) {
    refuse("this is not a file that dilconv.save wrote",
           start.starts_with("PK") ? ", but a zip archive, as torch saves" : "");
  }
  if (bytes.size() < sizeof header) refuse("the file is truncated: it ends inside its header");
  if (header.version > kFormatVersion) {
    refuse("the file has format version ", header.version, ", and this dilconv reads up to ",
           kFormatVersion, ": it needs a newer dilconv");
  }
  if (header.version < 1 || header.size < Index{sizeof header})
    Words::damaged("its header is wrong");
  return header;
}

Digest checksum_of(Bytes file) {
  return digest_of(file.data() + sizeof(Header), file.size() - sizeof(Header));
}

// Where the header and the list of blocks end.
std::size_t table_end(std::size_t blocks) { return sizeof(Header) + (2 + blocks) * sizeof(Index); }

void require_all_read(const Words& words) {
  if (words.left() > 0) Words::damaged("a block is longer than what it holds");
}

Program program_of(const File& file) {
  if (file.blocks.size() < kFirstConstantBlock) Words::damaged("a block is missing");
  Words words(file.blocks[kProgramBlock]);
  Program program(words);
  require_all_read(words);
  return program;
}

// Of every value, for dense inputs of these shapes.
std::vector<Type> types_at(const Program& program, const std::vector<Shape>& shapes) {
  std::vector<View> inputs;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    element_count(shapes[i]);
    const Shape strides = dense(shapes[i], memory_order(shapes[i].size(), false));
    inputs.push_back({program.inputs[i].dtype, shapes[i], strides, {}});
  }
  const Conditions conditions{};
  PackingBudgets budgets;
  return Planner(program, inputs, conditions, budgets).types;
}

}  // namespace

Index stated_file_size(Bytes header) { return header_of(header).size; }

void require_file_size(Bytes header, Index size) {
  const Index stated = stated_file_size(header);
  if (size < stated) refuse("the file is truncated: it has ", size, " of its ", stated, " bytes");
  if (size > stated) Words::damaged(sentence("it goes on past its ", stated, " bytes"));
}

void seal_file(std::span<std::byte> bytes) {
  Header header{{}, kFormatVersion, std::ssize(bytes), checksum_of(bytes)};
  kSignature.copy(header.signature, sizeof header.signature);
  std::memcpy(bytes.data(), &header, sizeof header);
}

File File::read(Bytes bytes) {
  require_file_size(bytes, bytes.size());
  if (header_of(bytes).checksum != checksum_of(bytes)) Words::damaged("its checksum is wrong");
  Words words(bytes.subspan(sizeof(Header)));
  const Index kind = words.number(0, static_cast<Index>(Contents::stream), "its kind");
  File file{static_cast<Contents>(kind), {}};
  const std::vector<Index> sizes = words.numbers(0, bytes.size(), "a block's size");
  std::size_t end = table_end(sizes.size());
  for (const Index size : sizes) {
    const std::size_t start = round_up(end, kBlockAlignment);
    end = start + size;
    if (end > bytes.size()) Words::damaged("a block reaches past its end");
    file.blocks.push_back(bytes.subspan(start, size));
  }
  if (end != bytes.size() || sizes.size() <= kProgramBlock) Words::damaged("a block is missing");
  return file;
}

std::size_t File::size() const {
  std::size_t end = table_end(blocks.size());
  for (const Bytes block : blocks) end = round_up(end, kBlockAlignment) + block.size();
  return end;
}

void File::write(std::span<std::byte> bytes) const {
  std::vector<Index> table{static_cast<Index>(contents), std::ssize(blocks)};
  for (const Bytes block : blocks) table.push_back(block.size());
  auto end = std::ranges::copy(std::as_bytes(std::span(table)), bytes.begin() + sizeof(Header)).out;
  for (const Bytes block : blocks) {
    const auto start = bytes.begin() + round_up(end - bytes.begin(), kBlockAlignment);
    std::fill(end, start, std::byte{});
    end = std::ranges::copy(block, start).out;
  }
  seal_file(bytes);
}

SavedModel::SavedModel(const File& file)
    : program(program_of(file)),
      constants(file.blocks.begin() + kFirstConstantBlock, file.blocks.end()) {
  if (!std::ranges::equal(constants, program.constants, {}, std::ranges::ssize, &Constant::bytes))
    Words::damaged("its blocks do not match its constants");

  Words words(file.blocks[kShapesBlock]);
  const auto read_shapes = [&](Index least, std::size_t count) {
    auto shapes = words.list([&] { return words.numbers(least, kLargestSize, "a size"); });
    if (shapes.size() != count) Words::damaged("its shapes do not match its inputs and outputs");
    return shapes;
  };
  example = read_shapes(0, program.inputs.size());
  const std::vector<Shape> results = read_shapes(-1, program.outputs.size());
  require_all_read(words);

  std::vector<Type> types;
  try {
    types = types_at(program, example);
  } catch (const ArgumentError& error) {
    Words::damaged(error.what());
  }
  if (std::ranges::any_of(types, is_half, &Type::dtype)) Words::damaged("it holds a half type");
  for (const Input& input : program.inputs) {
    Port& port = inputs.emplace_back(Port{input.name, input.dtype, {}});
    for (const Index size : input.sizes) {
      const SizeRule& rule = program.sizes[size];
      port.shape.push_back(rule.kind == SizeKind::number ? rule.a : -1);
    }
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    const auto& [name, value, order] = program.outputs[i];
    const auto agree = [](Index stated, Index found) { return stated < 0 || stated == found; };
    if (!std::ranges::equal(results[i], types[value].shape, agree) ||
        order != memory_order(results[i].size(), false))
      Words::damaged(sentence("output ", quoted(name), " has another shape or order"));
    outputs.push_back({name, types[value].dtype, results[i]});
  }
}

}  // namespace dilconv::engine
