#include "kernels/cpu/matmul.h"
#include "kernels/cpu/softmax.h"

namespace fgvc::FGVC_ISA {
namespace {

struct AttentionShape {
  int64_t heads, tokens, depth;
  int64_t stride;  // of a row of scores
  float scale;

  explicit AttentionShape(const Tensor& queries)
      : heads(queries.sizes[0] * queries.sizes[1]),
        tokens(queries.sizes[2]),
        depth(queries.sizes[3]),
        stride(round_up(tokens, kTile)),
        scale(1 / std::sqrt(float(depth))) {}
};

// A strip of queries at a time, so that its scores never leave the first-level cache. `Word` holds the weights.
template <class Word>
void attend(In queries, In keys, In values, Out out, float* log_norms, int64_t begin, int64_t end) {
  const auto [heads, tokens, depth, stride, scale] = AttentionShape(queries);
  constexpr bool kPaired = sizeof(Word) == 2;
  Panels query_panels(tokens, depth, kPaired), key_panels(tokens, depth, kPaired), value_panels(depth, tokens, kPaired);
  const int64_t width = round_up(depth, kTile);
  const Scratch scores(kStripRows * stride), weights(kStripRows * stride), mixed(kStripRows * width);
  for (int64_t head = begin; head < end; ++head) {
    query_panels.pack(tokens_of(queries, head));
    key_panels.pack(tokens_of(keys, head));
    value_panels.pack(tokens_of(values, head).t());
    for (int64_t row = 0; row < tokens; row += kStripRows) {
      const int64_t count = std::min<int64_t>(kStripRows, tokens - row);
      for (int64_t column = 0; column < tokens; column += kTile) {
        key_panels.multiply(query_panels.strip(row, count), column, tokens - column, scores + column, stride);
      }
      float shares[kStripRows];
      for (int64_t i = 0; i < count; ++i) {
        Word* terms = reinterpret_cast<Word*>(weights + i * stride);
        const auto [peak, total] = exponentiate(scores + i * stride, tokens, scale, terms);
        log_norms[head * tokens + row + i] = scale * peak + std::log(total);
        shares[i] = 1 / total;
      }
      for (int64_t d = 0; d < depth; d += kTile) {
        value_panels.multiply({weights, count, stride, 1}, d, depth - d, mixed + d, width);
      }
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t d = 0; d < depth; ++d) mixed[i * width + d] *= shares[i];
      }
      write_block(mixed, width, tokens_of(out, head).block(row, 0, count, depth));
    }
  }
}

// Each row's ⟨a, b⟩.
void dot_rows(const Matrix& a, const Matrix& b, float* out) {
  visit_floats(a, [&]<class T>(const T* left) {
    const T* right = static_cast<const T*>(b.data);
    for (int64_t i = 0; i < a.rows; ++i, left += a.row_stride, right += b.row_stride) {
      Vec sum = {};
      for_vectors(a.columns, [&](int64_t d, auto n) { sum = fma(load(left + d, n), load(right + d, n), sum); });
      out[i] = lane_sum(sum);
    }
  });
}

}  // namespace

void self_attention_forward(In queries, In keys, In values, Out out, Out log_norms) {
  const AttentionShape shape(queries);
  const auto pass = is_paired(queries.dtype, queries.dtype) ? attend<BFloat16> : attend<float>;
  parallel_for(shape.heads, shape.tokens * shape.tokens, [&](int64_t begin, int64_t end) {
    pass(queries, keys, values, out, log_norms.as<float>(), begin, end);
  });
}

void self_attention_backward(In grad, In queries, In keys, In values, In out, In log_norms, Out grad_queries,
                             Out grad_keys, Out grad_values) {
  const AttentionShape shape(queries);
  parallel_for(shape.heads, shape.tokens * shape.tokens, [&](int64_t begin, int64_t end) {
    // One head's weights, recomputed, and then in their place the scores' gradient.
    const Scratch memory(shape.tokens * shape.stride), pulls(shape.tokens);
    const DType dtype = is_paired(queries.dtype, queries.dtype) ? queries.dtype : DType::float32;
    const Matrix pairs{memory.get(), dtype, shape.tokens, shape.tokens, shape.stride, 1};
    for (int64_t head = begin; head < end; ++head) {
      const Matrix q = tokens_of(queries, head), k = tokens_of(keys, head), upstream = tokens_of(grad, head);
      matmul(q, k, pairs, [&](const Tile& tile) {
        tile.update([scale = splat(shape.scale), log_norm = log_norms.as<float>() + head * shape.tokens](
                        int64_t i, int64_t, Vec score, int) { return exp(fma(score, scale, splat(-log_norm[i]))); });
      });
      matmul(pairs.t(), upstream.t(), tokens_of(grad_values, head));
      dot_rows(upstream, tokens_of(out, head), pulls);
      visit_floats(pairs, [&](const auto* weights) {
        matmul(upstream, tokens_of(values, head), pairs, [&](const Tile& tile) {
          tile.update([=, pull = pulls.get()](int64_t i, int64_t j, Vec v, int n) {
            return load(weights + i * shape.stride + j, n) * ((v - pull[i]) * shape.scale);
          });
        });
      });
      matmul(pairs, k.t(), tokens_of(grad_queries, head));
      matmul(pairs.t(), q.t(), tokens_of(grad_keys, head));
    }
  });
}

}  // namespace fgvc::FGVC_ISA
