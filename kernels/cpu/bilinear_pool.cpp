#include <cmath>
#include <numeric>

#include "kernels/cpu/maps.h"
#include "kernels/cpu/matmul.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr float kSmallestSquaredNorm = 1e-24f;

Matrix planes(const Tensor& maps, int64_t image) { return MapShape(maps).planes(maps, image); }

float floored(float squared_norm) { return squared_norm < kSmallestSquaredNorm ? kSmallestSquaredNorm : squared_norm; }

// Summed in chunks, which bounds the rounding error and fixes the order whatever the thread count.
template <class T>
float dot(const T* a, const T* b, int64_t length) {
  constexpr int64_t kChunk = 4096;
  std::vector<float> sums(ceil_div(length, kChunk));
  parallel_for(sums.size(), kChunk, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t start = chunk * kChunk;
      Vec sum = {};
      for_vectors(std::min(kChunk, length - start),
                  [&](int64_t i, auto n) { sum += load(a + start + i, n) * load(b + start + i, n); });
      sums[chunk] = lane_sum(sum);
    }
  });
  return float(std::accumulate(sums.begin(), sums.end(), 0.0));
}

// The gradient of the sum of outer products, from the output y alone: (g − y⟨g, y⟩) / (2‖root‖²|y|·positions).
// For one input it is added to its transpose, so that the input's gradient is a single product.
template <class T>
void product_gradient(const Matrix& grad, const T* y, float squared_norm, int64_t positions, bool symmetric,
                      const Matrix& to) {
  const T* g = static_cast<const T*>(grad.data);
  const float projection = dot(g, y, grad.rows * grad.columns) * (symmetric ? 2 : 1);
  const float scale = 0.5f / floored(squared_norm) / positions;
  constexpr int64_t kRows = 2 * kLanes, kColumns = 128;
  parallel_for(ceil_div(grad.rows, kRows), kRows * grad.columns, [&](int64_t begin, int64_t end) {
    alignas(64) float values[kRows * kColumns + kLanes];
    for (int64_t row = begin * kRows; row < end * kRows; row += kRows) {
      for (int64_t column = 0; column < grad.columns; column += kColumns) {
        const Matrix block = to.block(row, column, kRows, kColumns);
        if (symmetric) read_block(grad.t().block(row, column, kRows, kColumns), values, kColumns);
        for (int64_t i = 0; i < block.rows; ++i) {
          const int64_t start = (row + i) * grad.columns + column;
          for_vectors(block.columns, [&](int64_t j, auto n) FGVC_INLINE_LAMBDA {
            float* at = values + i * kColumns + j;
            const Vec out = load(y + start + j, n), upstream = load(g + start + j, n) + (symmetric ? load(at) : Vec{});
            store(at, out == 0 ? Vec{} : (upstream - out * projection) * scale / abs(out));
          });
        }
        write_block(values, kColumns, block);
      }
    }
  });
}

}  // namespace

void bilinear_pool_forward(In x, In y, float eps, Out out, Out squared_norms) {
  const MapShape shape(x);
  const int64_t rows = shape.channels, columns = (y ? y : x).sizes[1], tiles_per_row = ceil_div(columns, kTile);
  const float mean = 1.0f / shape.positions;

  for_each_divisible(shape.batch, rows * columns * shape.positions / 16, [&](int64_t image) {
    const Matrix roots = row_major(out, rows, columns, image);
    std::vector<float> tile_sums(ceil_div(rows, kTile) * tiles_per_row);
    const Epilogue take_roots = [&](const Tile& tile) {
      Vec sum = {};
      tile.update([&sum, mean, eps](int64_t, int64_t, Vec v, int count) FGVC_INLINE_LAMBDA {
        const Vec square = v == 0 ? Vec{} : fma(abs(v), splat(mean), splat(eps));
        sum += count == kLanes ? square : first_lanes(count) ? square : Vec{};
        return with_sign_of(sqrt(square), v);
      });
      const bool mirrored = !y && tile.row != tile.column;
      tile_sums[tile.row / kTile * tiles_per_row + tile.column / kTile] = lane_sum(sum) * (mirrored ? 2 : 1);
    };
    y ? matmul(planes(x, image), planes(y, image), roots, take_roots) : gram(planes(x, image), roots, take_roots);

    const float squared_norm = float(std::accumulate(tile_sums.begin(), tile_sums.end(), 0.0));
    squared_norms.as<float>()[image] = squared_norm;
    visit_floats(roots, [&](auto* values) {
      parallel_for(rows, columns, [=, scale = 1 / std::sqrt(floored(squared_norm))](int64_t begin, int64_t end) {
        auto* part = values + begin * columns;
        for_vectors((end - begin) * columns, [=](int64_t i, auto n) { store(part + i, load(part + i, n) * scale, n); });
      });
    });
  });
}

void bilinear_pool_backward(In grad, In x, In y, In out, In squared_norms, bool needs_x, bool needs_y, Out grad_x,
                            Out grad_y) {
  const MapShape shape(x);
  const Tensor& right = y ? y : x;
  const int64_t rows = shape.channels, columns = right.sizes[1];

  for_each_divisible(shape.batch, rows * columns * shape.positions / 16, [&](int64_t image) {
    const Scratch memory(rows * columns);
    const Matrix factor = row_major(memory.get(), rows, columns, factor_dtype(planes(x, image)));
    visit_floats(row_major(out, rows, columns, image), [&](const auto* values) {
      const float squared_norm = squared_norms.as<float>()[image];
      product_gradient(row_major(grad, rows, columns, image), values, squared_norm, shape.positions, !y, factor);
    });
    // A symmetric factor is taken whichever way round needs no shuffles.
    const bool turned = !y && shape.channels_last;
    if (needs_x) matmul(turned ? factor.t() : factor, planes(right, image).t(), planes(grad_x, image));
    if (needs_y) matmul(factor.t(), planes(x, image).t(), planes(grad_y, image));
  });
}

}  // namespace fgvc::FGVC_ISA
