#include "rows.h"

namespace slotfuse {
namespace {

template <typename To, typename From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

float from_bfloat16(uint16_t value) { return same_bits<float>(uint32_t(value) << 16); }

uint16_t to_bfloat16(float value) {
  const uint32_t bits = same_bits<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Not every compiler has a type for these, nor every x86 an instruction.
float from_half(uint16_t value) {
  const uint32_t magnitude = value & 0x7fff;
  uint32_t bits = (magnitude << 13) + kHalfRebias;
  if (magnitude >= 0x7c00) bits |= kInfinity;
  if (magnitude < 0x400) bits = same_bits<uint32_t>(float(magnitude) * 0x1p-24f);
  return same_bits<float>(bits | uint32_t(value & 0x8000) << 16);
}

uint16_t to_half(float value) {
  const float size = fabs(value);
  const uint32_t magnitude = same_bits<uint32_t>(size);
  uint32_t bits = (magnitude - kHalfRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last bit is worth as much as a subnormal half's.
  if (size < 0x1p-14f) bits = same_bits<uint32_t>(size + 0.5f) - same_bits<uint32_t>(0.5f);
  if (size >= 65520.0f) bits = 0x7c00;
  if (magnitude > kInfinity) bits = 0x7e00;
  return bits | (same_bits<uint32_t>(value) >> 16 & 0x8000);
}

}  // namespace

void read(const Tensor& tensor, int64_t start, int count, float* to) {
  if (tensor.dtype == Dtype::Float32) {
    std::copy_n(tensor.as<float>() + start, count, to);
    return;
  }
  const uint16_t* from = tensor.as<uint16_t>() + start;
  if (tensor.dtype == Dtype::BFloat16) {
    std::transform(from, from + count, to, from_bfloat16);
  } else {
    std::transform(from, from + count, to, from_half);
  }
}

void write(const Tensor& tensor, int64_t start, int count, const float* from) {
  if (tensor.dtype == Dtype::Float32) {
    std::copy_n(from, count, tensor.as<float>() + start);
  } else if (tensor.dtype == Dtype::Bool) {
    std::copy_n(from, count, tensor.as<bool>() + start);
  } else if (tensor.dtype == Dtype::BFloat16) {
    std::transform(from, from + count, tensor.as<uint16_t>() + start, to_bfloat16);
  } else {
    std::transform(from, from + count, tensor.as<uint16_t>() + start, to_half);
  }
}

}  // namespace slotfuse
