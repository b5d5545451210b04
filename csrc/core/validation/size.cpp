#include "core/validation/size.h"

#include <algorithm>

namespace dilconv {

Size Size::apply(Operation operation, const Size& a, const Size& b) {
  if (a.symbol_ || b.symbol_) return (a.symbol_ ? a : b).symbol_->apply(operation, a, b);
  constexpr __int128 kMost = __int128{1} << 120;
  const __int128 x = a.value_, y = b.value_;
  Size result;
  switch (operation) {
    case Operation::add:
      result.value_ = x + y;
      break;
    case Operation::subtract:
      result.value_ = x - y;
      break;
    case Operation::multiply: {
      const double estimate = static_cast<double>(x) * static_cast<double>(y);
      result.value_ = estimate > 0x1p120 ? kMost : estimate < -0x1p120 ? -kMost : x * y;
      break;
    }
    case Operation::floor_divide:
      result.value_ = x / y - (x % y < 0);
  }
  result.value_ = std::clamp(result.value_, -kMost, kMost);
  return result;
}

bool Size::holds(Relation relation, const Size& a, const Size& b) {
  if (a.symbol_ || b.symbol_) return (a.symbol_ ? a : b).symbol_->holds(relation, a, b);
  return relation == Relation::less ? a.value_ < b.value_ : a.value_ == b.value_;
}

std::string Size::text() const {
  if (symbol_) return symbol_->text();
  std::string digits;
  for (__int128 rest = value_ < 0 ? -value_ : value_; rest > 0 || digits.empty(); rest /= 10) {
    digits.push_back(static_cast<char>('0' + rest % 10));
  }
  if (value_ < 0) digits.push_back('-');
  return {digits.rbegin(), digits.rend()};
}

Size product(const Sizes& sizes) {
  Size total = 1;
  for (const Size& size : sizes) total = total * size;
  return total;
}

Sizes drop(const Sizes& sizes, std::size_t count) { return {sizes.begin() + count, sizes.end()}; }

Sizes concatenated(Sizes first, const Sizes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool has_zero(const Sizes& sizes) {
  return std::ranges::any_of(sizes, [](const Size& size) { return size == 0; });
}

std::vector<Index> values(const Sizes& sizes) {
  std::vector<Index> known;
  for (const Size& size : sizes) known.push_back(size.value());
  return known;
}

}  // namespace dilconv
