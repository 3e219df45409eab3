// How work is shared among threads.
#pragma once

#include <cstdint>
#include <functional>

#include "api.h"

namespace slotfuse {

// Calls work(first, last) for ranges that together cover [0, count), on up to `threads` threads.
// `cost` is roughly the nanoseconds that one item takes. The ranges vary with the number of
// threads, so an item's result must not depend on its range. An exception reaches the caller.
void in_parallel(Stream threads, int64_t count, int64_t cost,
                 const std::function<void(int64_t first, int64_t last)>& work);

}  // namespace slotfuse
