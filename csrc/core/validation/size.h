// An integer that validation computes with: a known one, or a symbol of a traced graph.
//
// Known values are 128 bits wide and saturate, so a limit can be checked after the arithmetic.
// Comparing a symbol makes its graph depend on the answer, so the rules compare as little as they
// can, and leave limits to the real call.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/types.h"

namespace dilconv {

class Size {
 public:
  enum class Operation { add, subtract, multiply, floor_divide };
  enum class Relation { less, equal };

  // One of the two operands is always this symbol.
  struct Symbol {
    virtual ~Symbol() = default;
    virtual Size apply(Operation, const Size&, const Size&) const = 0;
    virtual bool holds(Relation, const Size&, const Size&) const = 0;
    virtual std::string text() const = 0;
  };

  Size(Index value = 0) : value_(value) {}
  explicit Size(std::shared_ptr<const Symbol> symbol) : symbol_(std::move(symbol)) {}

  const Symbol* symbol() const { return symbol_.get(); }
  // Of a known size that has passed its limit's check.
  Index value() const { return static_cast<Index>(value_); }
  // False for every symbol.
  bool reaches(Index limit) const { return !symbol_ && (value_ >= limit || -value_ >= limit); }
  std::string text() const;

  friend Size operator+(const Size& a, const Size& b) { return apply(Operation::add, a, b); }
  friend Size operator-(const Size& a, const Size& b) { return apply(Operation::subtract, a, b); }
  friend Size operator*(const Size& a, const Size& b) { return apply(Operation::multiply, a, b); }
  // Rounds down. The divisor is positive.
  friend Size operator/(const Size& a, const Size& b) {
    return apply(Operation::floor_divide, a, b);
  }
  friend bool operator==(const Size& a, const Size& b) { return holds(Relation::equal, a, b); }
  friend bool operator<(const Size& a, const Size& b) { return holds(Relation::less, a, b); }
  friend bool operator>(const Size& a, const Size& b) { return b < a; }

 private:
  static Size apply(Operation, const Size&, const Size&);
  static bool holds(Relation, const Size&, const Size&);

  __int128 value_ = 0;
  std::shared_ptr<const Symbol> symbol_;
};

using Sizes = std::vector<Size>;

Size product(const Sizes& sizes);
// All but the first `count`.
Sizes drop(const Sizes& sizes, std::size_t count);
Sizes concatenated(Sizes first, const Sizes& second);
bool has_zero(const Sizes& sizes);
std::vector<Index> values(const Sizes& sizes);

}  // namespace dilconv
