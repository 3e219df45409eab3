#pragma once

#ifdef __aarch64__
using __half = __fp16;
#else
using __half = _Float16;
#endif
