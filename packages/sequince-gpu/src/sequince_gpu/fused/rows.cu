// Copying rows. The host defines WIDTH, and the types Value and Index.

// Rows are copied as WIDTH words of type Value, whatever their dtype. `size` counts words.
KERNEL take_rows(const Value *__restrict__ rows, Size num_rows, const Index *__restrict__ indices,
                 Size size, Value *__restrict__ out) {
  Size start = (Size)blockIdx.x * TILE, chosen[PER_THREAD];
  Value held[PER_THREAD];
  EACH_OF_TILE(k, i, start) chosen[k] = i < size ? indices[(size_t)i / WIDTH] : 0;
  EACH_OF_TILE(k, i, start) {
    Size row = chosen[k];
    if (row < 0 || row >= num_rows) row = (row % num_rows + num_rows) % num_rows;  // As CuPy does.
    held[k] = rows[row * WIDTH + (size_t)i % WIDTH];
  }
  EACH_OF_TILE(k, i, start) if (i < size) out[i] = held[k];
}

// An input's height is its number of rows if it is column-major, and otherwise zero.
KERNEL where_rows(const bool *__restrict__ mask, const Value *__restrict__ chosen,
                  Size chosen_height, const Value *__restrict__ other, Size other_height,
                  Size size, Value *__restrict__ out) {
  Size start = (Size)blockIdx.x * TILE;
  Value held[PER_THREAD];
  EACH_OF_TILE(k, i, start) if (i < size) {
    Size row = (size_t)i / WIDTH, height = mask[row] ? chosen_height : other_height;
    held[k] = (mask[row] ? chosen : other)[height ? (size_t)i % WIDTH * height + row : i];
  }
  EACH_OF_TILE(k, i, start) if (i < size) out[i] = held[k];
}
