// The rows of a tensor, read and written in the wide type. Only these functions know 16-bit floats,
// so every kernel exists for float and double alone.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "simd.h"
#include "threads.h"

namespace slotfuse {

// Calls body with a value of the wide type of dtype.
template <typename Body>
void with_wide_type(Dtype dtype, Body body) {
  return dtype == Dtype::Float64 ? body(double{}) : body(float{});
}

// Uninitialised memory that starts on a cache line.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(static_cast<T*>(operator new(count * sizeof(T), kLine))) {}
  Buffer(int64_t count, T value) : Buffer(count) { std::fill_n(data_.get(), count, value); }

  operator T*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(T* data) const { operator delete(data, kLine); }
  };
  std::unique_ptr<T, Free> data_;
};

// Copy `count` entries of a tensor, from entry `start` on. One of 16-bit floats, or of bool, takes
// float. Writing rounds to nearest even.
void read(const Tensor& tensor, int64_t start, int count, float* to);
void write(const Tensor& tensor, int64_t start, int count, const float* from);

inline void read(const Tensor& tensor, int64_t start, int count, double* to) {
  std::copy_n(tensor.as<double>() + start, count, to);
}

inline void write(const Tensor& tensor, int64_t start, int count, const double* from) {
  std::copy_n(from, count, tensor.as<double>() + start);
}

// Room for rows of a [B,J,F] tensor, each followed by zeros up to a whole number of vectors.
template <typename W>
class Rows {
 public:
  const int width;
  const int padded;

  explicit Rows(int row_width, int64_t count = 1)
      : width(row_width), padded(round_up(width, kLanes<W>)), data_(count * padded) {}

  W* operator[](int64_t place) const { return data_ + place * padded; }

  // Puts a row of the tensor in a place, and returns that.
  W* fetch(const Tensor& tensor, int64_t row, int64_t place = 0) const {
    W* to = (*this)[place];
    if (padded > width) store(to + padded - kLanes<W>, Vector<W>{});
    read(tensor, row * width, width, to);
    return to;
  }

 private:
  Buffer<W> data_;
};

// All rows of x, after change(row, its entries) has run on each.
template <typename W, typename Change>
Rows<W> all_rows(Stream threads, const Tensor& x, Change change) {
  const int64_t count = x.sizes[0] * x.sizes[1];
  Rows<W> rows(x.sizes[2], count);
  in_parallel(threads, count, 10 + rows.width / 4, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) change(row, rows.fetch(x, row, row));
  });
  return rows;
}

template <typename W>
void multiply(W* entries, int count, W factor) {
  for (int index = 0; index < count; ++index) entries[index] *= factor;
}

// The length of a padded row, whose vectors are entries(index).
template <typename W, typename Entries>
inline Length<W> length_of(int padded, Entries entries) {
  return find_length<W>([&](W scale) {
    return sum_vectors<W>(padded, [&](int index) {
      const Vector<W> scaled = scale * entries(index);
      return scaled * scaled;
    });
  });
}

// What torch.nn.functional.normalize divides a padded row by.
template <typename W>
Length<W> clamped_norm(const W* row, int padded) {
  return length_of<W>(padded, [&](int index) { return load(row + index); }).clamped();
}

}  // namespace slotfuse
