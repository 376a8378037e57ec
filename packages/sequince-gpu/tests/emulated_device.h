// Enough of CUDA for g++ to run a kernel on the host. A block's threads are coroutines, which take
// turns from one barrier to the next.
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <string.h>
#include <ucontext.h>

#include <limits>
#include <tuple>

#define __device__
#define __host__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll

struct alignas(16) int4 { int x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
static double __longlong_as_double(long long bits) { double x; memcpy(&x, &bits, 8); return x; }
static float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

static ucontext_t scheduler, threads[256];
static char stacks[256][1 << 15];
static bool finished[256];
static void **arguments;
static void call_kernel();

static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

static long long __shfl_up_sync(unsigned, long long value, int step) {
  static long long held[256];
  held[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x % 32 >= step) value = held[threadIdx.x - step];
  __syncthreads();
  return value;
}

static void run_thread() { call_kernel(); finished[threadIdx.x] = true; }

static void run_block_with_barriers() {
  for (unsigned t = 0; t < blockDim.x; t++) {
    getcontext(&threads[t]);
    threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
    threads[t].uc_link = &scheduler;
    makecontext(&threads[t], run_thread, 0);
    finished[t] = false;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    // Odd blocks run their threads backwards, so that a missing barrier shows in either direction.
    for (unsigned turn = 0; turn < blockDim.x; turn++) {
      unsigned t = threadIdx.x = blockIdx.x % 2 ? blockDim.x - 1 - turn : turn;
      if (!finished[t]) swapcontext(&scheduler, &threads[t]);
      waiting |= !finished[t];
    }
  }
}

extern "C" void launch(unsigned blocks, unsigned size, bool has_barriers, void **given) {
  gridDim.x = blocks, blockDim.x = size, arguments = given;
  // Backwards, so that a work item which relies on an earlier one gives a wrong answer.
  for (blockIdx.x = blocks; blockIdx.x--;) {
    if (has_barriers) run_block_with_barriers();
    else for (threadIdx.x = size; threadIdx.x--;) call_kernel();
  }
}

template <typename... Types, size_t... Positions>
void call_with(void (*kernel)(Types...), std::index_sequence<Positions...>) {
  kernel(*(Types *)arguments[Positions]...);
}
template <typename... Types> void call(void (*kernel)(Types...)) {
  call_with(kernel, std::index_sequence_for<Types...>());
}
