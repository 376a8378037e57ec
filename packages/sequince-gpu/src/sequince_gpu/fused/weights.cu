// Normalising and resampling. The host defines the weights' type, Value.

template <typename Part> __device__ Part block_total(Part own) {
  __shared__ Part parts[THREADS];
  parts[threadIdx.x] = own;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) parts[threadIdx.x] = parts[threadIdx.x] + parts[threadIdx.x + half];
  }
  __syncthreads();
  return parts[0];
}

// The sum over the earlier threads of the block, and over all of them.
__device__ Size sum_before(Size own, Size &total) {
  __shared__ Size warps[THREADS / 32];
  Size running = own;
  for (int step = 1; step < 32; step *= 2) {
    Size earlier = __shfl_up_sync(0xffffffffu, running, step);
    if (threadIdx.x % 32 >= step) running += earlier;
  }
  if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = running;
  __syncthreads();
  total = 0;
  for (int warp = 0; warp < THREADS / 32; warp++) {
    if (warp < threadIdx.x / 32) running += warps[warp];
    total += warps[warp];
  }
  return running - own;
}

// Sums of exp(log weight - peak) and of its square. A NaN or +inf log weight makes both NaN.
struct Sums { double peak, linear, square; };

__device__ Sums operator+(Sums a, Sums b) {
  Sums high = a.peak > b.peak ? a : b, low = a.peak > b.peak ? b : a;
  double scale = low.peak == MINUS_INFINITY ? 0.0 : exp(low.peak - high.peak);
  return {high.peak, high.linear + scale * low.linear, high.square + scale * scale * low.square};
}

KERNEL sum_weights(const Value *log_weights, Size size, Sums *parts) {
  Sums own = {MINUS_INFINITY, 0.0, 0.0};
  for (Size start = (Size)blockIdx.x * TILE; start < size; start += (Size)gridDim.x * TILE) {
    Value held[PER_THREAD], peak = MINUS_INFINITY, linear = 0, square = 0;
    EACH_OF_TILE(k, i, start) held[k] = i < size ? log_weights[i] : (Value)MINUS_INFINITY;
    EACH_OF_TILE(k, i, start) peak = held[k] > peak ? held[k] : peak;
    EACH_OF_TILE(k, i, start) {
      Value weight = exp(held[k] - (peak == (Value)MINUS_INFINITY ? 0 : peak));
      linear += weight;
      square += weight * weight;
    }
    own = own + Sums{peak, linear, square};
  }
  own = block_total(own);
  if (threadIdx.x == 0) parts[blockIdx.x] = own;
}

// One block. It writes the peak, the log of the sum after the peak, their total, and the ESS.
KERNEL total_weights(const Sums *parts, Size count, Size size, Value *totals) {
  Sums own = {MINUS_INFINITY, 0.0, 0.0};
  for (Size i = threadIdx.x; i < count; i += THREADS) own = own + parts[i];
  own = block_total(own);
  if (threadIdx.x > 0) return;
  if (own.linear == 0) own.linear = own.square = size;  // Weights that are all zero count as equal.
  totals[0] = own.peak;
  totals[1] = log(own.linear);
  totals[2] = own.peak + log(own.linear);
  totals[3] = own.linear * own.linear / own.square;
}

KERNEL subtract_total(const Value *__restrict__ log_weights, Size size,
                      const Value *__restrict__ totals, Value *__restrict__ out) {
  Value peak = totals[0], log_sum = totals[1], held[PER_THREAD];
  EACH_OF_TILE(k, i, (Size)blockIdx.x * TILE) held[k] = i < size ? log_weights[i] : 0;
  EACH_OF_TILE(k, i, (Size)blockIdx.x * TILE) {
    if (i < size) out[i] = (peak == (Value)MINUS_INFINITY ? 0 : held[k] - peak) - log_sum;
  }
}

// Resampling adds shares as integers. A parallel sum of floats is not monotone, and could skip a
// slot or give one to a particle of zero weight. A weight that is NaN, infinite or negative counts
// as zero: a kernel cannot raise, and the integer made from it would index outside the arrays.
__device__ double usable(double weight) { return weight > 0 && isfinite(weight) ? weight : 0; }

__device__ Size share(double part, double whole, double unit) {
  return usable(part) > 0 ? (Size)(part / whole * unit) : 0;
}

KERNEL sum_tiles(const Value *weights, Size size, double *masses) {
  double own = 0;
  EACH_OF_TILE(k, i, (Size)blockIdx.x * TILE) own += i < size ? usable(weights[i]) : 0;
  own = block_total(own);
  if (threadIdx.x == 0) masses[blockIdx.x] = own;
}

// One block. Tile t covers the points from edges[t] to edges[t + 1], of num_samples in all.
KERNEL place_tiles(const double *masses, Size count, Size num_samples, double *edges) {
  Size each = (count + THREADS - 1) / THREADS, first = threadIdx.x * each, own = 0, total;
  Size stop = first + each < count ? first + each : count;
  double mass = 0;
  for (Size t = first; t < stop; t++) mass += masses[t];
  mass = block_total(mass);
  for (Size t = first; t < stop; t++) own += share(masses[t], mass, 0x1p61);
  Size running = sum_before(own, total);
  if (threadIdx.x == 0) edges[0] = 0;
  for (Size t = first; t < stop; t++) {
    running += share(masses[t], mass, 0x1p61);
    // With no usable weight, every slot must still get an index that is in range.
    edges[t + 1] = total > 0 ? (double)running / (double)total * num_samples : num_samples;
  }
}

// Point j is at j + offsets[j * step]. A step of 0 is systematic resampling, and 1 stratified.
__device__ Size points_before(double edge, const double *offsets, Size step, Size num_samples) {
  Size whole = (Size)edge;
  return whole >= num_samples ? num_samples : whole + (offsets[whole * step] < edge - whole);
}

// A gap after every 16 entries spreads the threads' runs, and the search, over the memory banks.
#define PADDED(i) ((i) + (i) / 16)

KERNEL fill_slots(const Value *weights, Size size, const double *masses, const double *edges,
                  const double *offsets, Size step, Size num_samples, Size *indices) {
  __shared__ Size running[PADDED(TILE)];
  Size start = (Size)blockIdx.x * TILE, own = 0, total;
  double low = edges[blockIdx.x], high = edges[blockIdx.x + 1], mass = masses[blockIdx.x];
  Size first = points_before(low, offsets, step, num_samples);
  Size stop = points_before(high, offsets, step, num_samples);
  if (first == stop) return;
  EACH_OF_TILE(k, i, start) {
    running[PADDED((int)(i - start))] = share(i < size ? weights[i] : 0, mass, 0x1p52);
  }
  __syncthreads();
  int run = threadIdx.x * PER_THREAD;
  for (int k = run; k < run + PER_THREAD; k++) own += running[PADDED(k)];
  own = sum_before(own, total);
  for (int k = run; k < run + PER_THREAD; k++) running[PADDED(k)] = own += running[PADDED(k)];
  __syncthreads();
  for (Size slot = first + threadIdx.x; slot < stop; slot += THREADS) {
    Size target = (Size)(((slot - low) + offsets[slot * step]) * (total / (high - low)));
    target = target < 0 ? 0 : target;
    target = target < total ? target : total - 1;
    int parent = 0;
    for (int jump = TILE / 2; jump > 0; jump /= 2) {
      if (running[PADDED(parent + jump - 1)] <= target) parent += jump;
    }
    indices[slot] = start + parent;
  }
}
