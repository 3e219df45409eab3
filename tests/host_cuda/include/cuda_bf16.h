#pragma once

#include <cstdint>
#include <cstring>

// The upper half of a float, rounded to nearest even.
struct __nv_bfloat16 {
  uint16_t upper;

  __nv_bfloat16() = default;

  explicit __nv_bfloat16(float value) {
    uint32_t raw;
    std::memcpy(&raw, &value, sizeof raw);
    upper = value != value ? 0x7fff : (raw + 0x7fff + (raw >> 16 & 1)) >> 16;
  }

  explicit operator float() const {
    const uint32_t raw = uint32_t(upper) << 16;
    float value;
    std::memcpy(&value, &raw, sizeof value);
    return value;
  }
};
