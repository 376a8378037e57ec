// What every fused kernel shares. The host defines THREADS and PER_THREAD before this text.

typedef long long Size;
#define TILE (THREADS * PER_THREAD)
#define MINUS_INFINITY (-__longlong_as_double(0x7ff0000000000000LL))
#define KERNEL extern "C" __global__ void
// A thread's elements of a tile are THREADS apart, so that a warp reads adjacent ones.
#define EACH_OF_TILE(k, i, start) \
  _Pragma("unroll") for (Size k = 0, i = (start) + threadIdx.x; k < PER_THREAD; k++, i += THREADS)
