// Division by a number that the host knows, as a product and a shift (Granlund and Montgomery, 1994). A GPU
// has no instruction for it, and the twenty that stand in would lie on the way to a kernel's first load.
#pragma once

#include <bit>
#include <cstdint>

namespace qops {

// Both numbers must be below 2^31.
class IntegerDivisor {
 public:
  constexpr IntegerDivisor() = default;
  constexpr explicit IntegerDivisor(uint32_t d)
      : shift_(31 + std::bit_width(d - 1)), factor_(((uint64_t{1} << shift_) + d - 1) / d) {}

  friend constexpr unsigned operator/(unsigned n, IntegerDivisor d) {
    return uint64_t{n} * d.factor_ >> d.shift_;
  }

 private:
  uint32_t shift_ = 0, factor_ = 0;
};

static_assert(0x7fffffff / IntegerDivisor(1) == 0x7fffffff &&
              0x7ffffffd / IntegerDivisor(7) == 0x7ffffffd / 7);

}  // namespace qops
