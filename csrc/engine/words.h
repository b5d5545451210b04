// Reads the 64-bit words that programs are written in. Every read is checked, since they may come
// from a damaged file, and nothing that it returns is larger than the words that it was read from.
#pragma once

#include <bit>
#include <cstring>
#include <span>

#include "core/validation/checks.h"

namespace dilconv::engine {

class Words {
 public:
  explicit Words(std::span<const std::byte> bytes) : bytes_(bytes) {}

  Index left() const { return bytes_.size() / sizeof(Index); }
  std::span<const std::byte> take(Index count) {
    if (count < 0 || count > std::ssize(bytes_)) damaged("it ends too soon");
    const auto taken = bytes_.first(count);
    bytes_ = bytes_.subspan(std::min<std::size_t>(round_up(count, sizeof(Index)), bytes_.size()));
    return taken;
  }
  Index word() {
    Index value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  // In [least, most].
  Index number(Index least, Index most, const char* what) {
    const Index value = word();
    if (value < least || value > most) damaged(sentence(what, " is ", value));
    return value;
  }
  // Of something that there are `count` of.
  Index index(std::size_t count, const char* what) {
    return number(0, static_cast<Index>(count) - 1, what);
  }
  double real() { return std::bit_cast<double>(word()); }

  // A count, and then so many of what `read` reads.
  template <class Read>
  auto list(const Read& read) {
    std::vector<decltype(read())> items;
    for (Index count = number(0, left(), "a count"); count > 0; --count) items.push_back(read());
    return items;
  }
  std::vector<Index> numbers(Index least, Index most, const char* what) {
    return list([&] { return number(least, most, what); });
  }
  std::string text() {
    const auto letters = take(word());
    return {reinterpret_cast<const char*>(letters.data()), letters.size()};
  }

  [[noreturn]] static void damaged(const std::string& why) { refuse("the file is damaged: ", why); }

 private:
  std::span<const std::byte> bytes_;
};

}  // namespace dilconv::engine
