#include "kernels/cpu/matmul.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr int64_t kLine = 64;

// Rows per block of panels that stays in the second-level cache.
int64_t block_rows(int64_t words) { return kTile * std::clamp<int64_t>(256 * 1024 / (kTile * 4 * words), 1, 16); }

int64_t tile_cost(int64_t depth) { return kTile * kTile * (1 + depth / 16); }

Panels pack_whole(const Matrix& matrix, bool paired) {
  Panels panels(matrix.rows, matrix.columns, paired);
  parallel_for(ceil_div(matrix.rows, kTile), kTile * matrix.columns,
               [&](int64_t begin, int64_t end) { panels.pack(matrix, begin, end); });
  return panels;
}

// Deals a block's cache lines out to successive strips, `words` lines to each.
class Prefetcher {
 public:
  Prefetcher() = default;

  Prefetcher(const Matrix& block, int64_t words) : start_(uintptr_t(block.data)) {
    const int64_t size = element_size(block.dtype);
    if (block.rows <= 0) return;
    if (block.column_stride == 1) {  // one run of memory
      step_ = kLine, across_ = 1, down_ = ceil_div(block.rows * block.row_stride * size, words * kLine);
    } else {  // a short run per column
      step_ = block.column_stride * size, down_ = ceil_div(block.columns, words);
      across_ = ceil_div(start_ % kLine + block.rows * size, kLine) + (step_ % kLine != 0);
    }
    jump_ = words * step_;
  }

  Lookahead next() {
    if (dealt_ == across_ * down_) return {};
    const int64_t index = dealt_++;
    return {start_ + index % across_ * kLine + index / across_ * jump_, step_};
  }

 private:
  uintptr_t start_ = 0;
  int64_t step_ = 0, jump_ = 0, across_ = 0, down_ = 0, dealt_ = 0;
};

// A block's lines arrive while the values that will overwrite them are computed.
void prefetch_for_writing(const Matrix& block) {
  const Matrix lines = block.column_stride == 1 ? block : block.t();
  const int64_t size = element_size(block.dtype), last = lines.columns * size - 1;
  for (int64_t row = 0; row < lines.rows; ++row) {
    const char* start = static_cast<const char*>(lines.data) + row * lines.row_stride * size;
    for (int64_t offset = 0; offset < last; offset += kLine) prefetch(start, offset);
    prefetch(start, last);
  }
}

// The roles of the factors: `broadcast` supplies the strips, and `packed` the vectors.
struct Plan {
  Matrix broadcast, packed;
  bool swapped;  // the strips come from b, so tiles come out transposed

  // In cycles, roughly.
  int64_t cost(bool paired, int64_t transpositions) const {
    const auto packing = [](const Matrix& m) { return m.rows * m.columns / kLanes * (m.column_stride == 1 ? 5 : 2); };
    const int64_t vectors = ceil_div(packed.rows, kLanes), words = packed.columns / (paired ? 2 : 1);

    // A factor that is packed whole also makes a round trip through memory.
    return round_up(broadcast.rows, 4) * vectors * words / 2 + packing(packed) +
           (is_rows_of_words(broadcast, paired) ? 0 : 3 * packing(broadcast)) +
           broadcast.rows * vectors * 4 * transpositions;
  }
};

}  // namespace

void matmul(const Matrix& a, const Matrix& b, const Matrix& product, const Epilogue& finish) {
  const bool paired = is_paired(a.dtype, b.dtype), by_rows = product.column_stride == 1;
  const Plan straight{a, b, false}, swapped{b, a, true};
  const int64_t swapped_transpositions = finish ? 1 + !by_rows : by_rows;  // of each tile
  const Plan plan =
      straight.cost(paired, !by_rows) <= swapped.cost(paired, swapped_transpositions) ? straight : swapped;
  const Matrix &broadcast = plan.broadcast, &packed = plan.packed;
  const Matrix target = plan.swapped ? product.t() : product;

  const bool in_place = is_rows_of_words(broadcast, paired);
  const Panels copy = pack_whole(broadcast.block(0, 0, in_place ? 0 : broadcast.rows, a.columns), paired);
  const auto strip_at = [&](int64_t row) {
    if (!in_place) return copy.strip(row, broadcast.rows - row);
    const int64_t stride = broadcast.row_stride / (paired ? 2 : 1);
    return Strip{static_cast<const float*>(broadcast.data) + row * stride, broadcast.rows - row, stride, 1};
  };

  const auto multiply_tile = [&](int64_t row, const Panels& panels, int64_t panel_row, int64_t column,
                                 Prefetcher& next) {
    const Matrix place = target.block(row, column, kTile, kTile);
    alignas(64) float values[kTile * kTile + kLanes], turned[kTile * kTile + kLanes];
    prefetch_for_writing(place);
    for (int64_t i = 0; i < place.rows; i += kStripRows) {
      panels.multiply(strip_at(row + i), panel_row, place.columns, values + i * kTile, kTile, next.next());
    }
    if (finish && plan.swapped) {
      read_block({values, DType::float32, place.columns, place.rows, 1, kTile}, turned, kTile);
      finish({turned, column, row, place.columns, place.rows});
      return write_block(turned, kTile, place.t());
    }
    if (finish) finish({values, row, column, place.rows, place.columns});
    write_block(values, kTile, place);
  };

  // A thread packs its blocks one at a time, and runs its strips against each.
  const auto multiply_part = [&](int64_t first_row, int64_t last_row, int64_t first_column, int64_t last_column) {
    last_column = std::min(last_column, packed.rows);
    const int64_t width = block_rows(copy.words());
    const auto block_at = [&](int64_t column) {
      return packed.block(column, 0, std::min(width, last_column - column), a.columns);
    };
    Panels panels(block_at(first_column).rows, a.columns, paired);
    for (int64_t column = first_column; column < last_column; column += width) {
      const Matrix block = block_at(column);
      panels.pack(block);
      Prefetcher next =
          column + width < last_column ? Prefetcher(block_at(column + width), copy.words()) : Prefetcher();
      for (int64_t row = first_row; row < last_row; row += kTile) {
        for (int64_t j = 0; j < block.rows; j += kTile) multiply_tile(row, panels, j, column + j, next);
      }
    }
  };

  // Threads share the panels where those divide evenly enough. Otherwise each packs them all, and they share the
  // strips.
  const int64_t down = ceil_div(broadcast.rows, kTile), across = ceil_div(packed.rows, kTile);
  if (ceil_div(across, thread_limit) * (4 * down + 1) <= across * (4 * ceil_div(down, thread_limit) + 1)) {
    parallel_for(across, down * tile_cost(a.columns),
                 [&](int64_t begin, int64_t end) { multiply_part(0, broadcast.rows, begin * kTile, end * kTile); });
  } else {
    parallel_for(down, across * tile_cost(a.columns),
                 [&](int64_t begin, int64_t end) { multiply_part(begin * kTile, end * kTile, 0, packed.rows); });
  }
}

void gram(const Matrix& a, const Matrix& product, const Epilogue& finish) {
  const Panels panels = pack_whole(a, is_paired(a.dtype, a.dtype));
  const auto multiply_tile = [&](int64_t row, int64_t column) {
    const Matrix place = product.block(row, column, kTile, kTile),
                 mirror = product.t().block(row, column, kTile, kTile);
    alignas(64) float values[kTile * kTile + kLanes];
    prefetch_for_writing(place), prefetch_for_writing(mirror);
    for (int64_t i = 0; i < place.rows; i += kStripRows) {
      panels.multiply(panels.strip(row + i, place.rows - i), column, place.columns, values + i * kTile, kTile);
    }
    finish({values, row, column, place.rows, place.columns});
    write_block(values, kTile, place);
    if (row != column) write_block(values, kTile, mirror);
  };

  const int64_t count = ceil_div(a.rows, kTile), block = block_rows(panels.words()) / kTile;
  parallel_for(count * (count + 1) / 2, tile_cost(a.columns), [&](int64_t begin, int64_t end) {
    int64_t number = 0;  // every thread walks the triangle in the same order, and takes its own tiles
    for (int64_t start = 0; start < count && number < end; start += block) {
      const int64_t stop = std::min(start + block, count);
      for (int64_t i = 0; i < stop; ++i) {
        for (int64_t j = std::max(i, start); j < stop; ++j, ++number) {
          if (number >= begin && number < end) multiply_tile(i * kTile, j * kTile);
        }
      }
    }
  });
}

}  // namespace fgvc::FGVC_ISA
