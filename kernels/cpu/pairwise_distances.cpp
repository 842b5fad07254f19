#include <cmath>

#include "kernels/cpu/matmul.h"

namespace fgvc::FGVC_ISA {
namespace {

enum class Metric { euclidean, cosine, dot };

Metric parse(std::string_view name) {
  return name == "euclidean" ? Metric::euclidean : name == "cosine" ? Metric::cosine : Metric::dot;
}

// All axes but the last count as rows.
Matrix rows_of(const Tensor& tensor) {
  const int64_t depth = tensor.sizes[tensor.rank - 1];
  return row_major(tensor, tensor.numel() / depth, depth);
}

// 0 for a row without direction.
FGVC_INLINE Vec inverse_norm(Vec squared_norm) { return squared_norm <= 1e-24f ? Vec{} : 1 / sqrt(squared_norm); }

Scratch inverse_norms(const Tensor& squared_norms) {
  Scratch inverses = read_all(squared_norms);
  for (int64_t i = 0; i < squared_norms.numel(); i += kLanes) store(inverses + i, inverse_norm(load(inverses + i)));
  return inverses;
}

void square_norms(const Matrix& matrix, float* out) {
  visit_floats(matrix, [&](const auto* data) {
    parallel_for(matrix.rows, matrix.columns, [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        Vec sum = {};
        for_vectors(matrix.columns, [&](int64_t i, auto n) FGVC_INLINE_LAMBDA {
          prefetch(data + row * matrix.columns + i, 1024);
          const Vec v = load(data + row * matrix.columns + i, n);
          sum += v * v;
        });
        out[row] = lane_sum(sum);
      }
    });
  });
}

// Under every metric, row i's gradient is slopeᵢ·(Σⱼ weightᵢⱼ·otherⱼ − pullᵢ·rowᵢ).
void row_gradients(In grad, In scale, In x, In y, In distances, In squared_norms, Metric metric, bool of_y,
                   Out grad_rows) {
  const Matrix left = rows_of(x), right = rows_of(y ? y : x);
  const Matrix &own = of_y ? right : left, &other = of_y ? left : right;
  const auto oriented = [&](const Tensor& pairs) {
    const Matrix matrix = row_major(pairs, left.rows, right.rows);
    return of_y ? matrix.t() : matrix;
  };
  const Matrix upstream = oriented(grad), gaps = oriented(distances);
  const int64_t own_start = of_y ? left.rows : 0, other_start = y && !of_y ? left.rows : 0, count = other.rows;
  const Scratch inverses = inverse_norms(squared_norms), memory(own.rows * count), pulls(own.rows);
  const float *other_inverse = inverses + other_start, *other_square = squared_norms.as<float>() + other_start;
  const Matrix weights = row_major(memory.get(), own.rows, count, factor_dtype(other));

  const int64_t stride = round_up(count, kLanes) + kLanes;  // the extra vector spreads the rows over the cache's sets
  parallel_for(ceil_div(own.rows, kLanes), kLanes * count, [&](int64_t begin, int64_t end) {
    const Scratch direct(kLanes * stride), mirrored(kLanes * stride), gap(kLanes * stride);
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      read_block(upstream.block(first, 0, kLanes, count), direct, stride);
      if (!y) read_block(upstream.t().block(first, 0, kLanes, count), mirrored, stride);
      if (metric == Metric::cosine) read_block(gaps.block(first, 0, kLanes, count), gap, stride);
      visit_floats(weights, [&](auto* stored) {
        for (int64_t row = first; row < std::min(first + kLanes, own.rows); ++row) {
          Vec pull = {};
          for_vectors(count, [&](int64_t j, auto n) FGVC_INLINE_LAMBDA {
            const int64_t at = (row - first) * stride + j;
            Vec weight = y ? load(direct + at) : load(direct + at) + load(mirrored + at);
            // The diagonal is constant, and under a square root its weight is huge.
            if (!y && metric == Metric::euclidean) weight = lane_indices() == int32_t(row - j) ? Vec{} : weight;
            if (metric == Metric::cosine) weight *= load(other_inverse + j, n);
            store(stored + row * count + j, weight, n);
            weight = load(stored + row * count + j, n);  // as rounded, or the two terms would not cancel
            if (metric == Metric::euclidean) pull += weight;
            if (metric == Metric::cosine) {
              pull += weight * (1 - load(gap + at)) * (load(other_square + j, n) * load(other_inverse + j, n));
            }
          });
          pulls[row] = lane_sum(pull) * (metric == Metric::cosine ? inverses[own_start + row] : 1);
        }
      });
    }
  });

  const float factor = (scale ? *scale.as<float>() : 1) * (metric == Metric::euclidean ? -2 : -1);
  visit_floats(own, [&](const auto* rows) {
    matmul(weights, other.t(), rows_of(grad_rows), [&](const Tile& tile) {
      tile.update([=, depth = own.columns, inverse = inverses + own_start, pull = pulls.get()](
                      int64_t i, int64_t d, Vec mixed, int n) FGVC_INLINE_LAMBDA {
        const float slope = metric == Metric::cosine ? factor * inverse[i] : factor;
        return slope * (metric == Metric::dot ? mixed : mixed - pull[i] * load(rows + i * depth + d, n));
      });
    });
  });
}

}  // namespace

void pairwise_distances_forward(In x, In y, std::string_view name, Out distances, Out squared_norms) {
  const Metric metric = parse(name);
  const Matrix left = rows_of(x), right = rows_of(y ? y : x), out = row_major(distances, left.rows, right.rows);
  const int64_t right_start = y ? left.rows : 0;
  float* squares = squared_norms.as<float>();
  square_norms(left, squares);
  if (y) square_norms(right, squares + right_start);
  const Scratch inverses = inverse_norms(squared_norms);

  const Epilogue finish = [&](const Tile& tile) {
    tile.update([=, symmetric = !y, inverse = inverses.get()](int64_t i, int64_t j, Vec product, int n)
                    FGVC_INLINE_LAMBDA {
                      if (metric == Metric::dot) return -product;
                      if (metric == Metric::cosine)
                        return 1 - product * (inverse[i] * load(inverse + right_start + j, n));
                      const Vec distance = max(Vec{}, squares[i] + load(squares + right_start + j, n) - 2 * product);
                      return symmetric ? (lane_indices() == int32_t(i - j) ? distance * 0 : distance) : distance;
                    });
  };
  y ? matmul(left, right, out, finish) : gram(left, out, finish);
}

void pairwise_distances_backward(In grad, In scale, In x, In y, In distances, In squared_norms, std::string_view name,
                                 bool needs_x, bool needs_y, Out grad_x, Out grad_y) {
  if (needs_x) row_gradients(grad, scale, x, y, distances, squared_norms, parse(name), false, grad_x);
  if (needs_y) row_gradients(grad, scale, x, y, distances, squared_norms, parse(name), true, grad_y);
}

}  // namespace fgvc::FGVC_ISA
