#include "kernels/cpu/softmax.h"
#include "kernels/cpu/strips.h"

namespace fgvc::FGVC_ISA {
namespace {

// sum += weight · softmax(scale · scores). Overwrites the scores.
void add_softmax(float* scores, int64_t tokens, float scale, float weight, float* sum) {
  const Vec share = splat(weight / exponentiate(scores, tokens, scale, scores).total);
  for (int64_t j = 0; j < tokens; j += kLanes) store(sum + j, fma(share, load(scores + j), load(sum + j)));
}

}  // namespace

void attention_rollout_forward(const std::vector<Tensor>& queries, const std::vector<Tensor>& keys,
                               const std::vector<int64_t>& rows, float residual, Out out) {
  const Tensor& first = queries[0];
  const int64_t layers = queries.size(), tokens = first.sizes[2], depth = first.sizes[3],
                stride = round_up(tokens, kTile);
  const float scale = 1 / std::sqrt(float(depth));

  parallel_for(first.sizes[0] * first.sizes[1], layers * tokens * tokens, [&](int64_t begin, int64_t end) {
    const bool paired = is_paired(first.dtype, first.dtype);
    Panels query_panels(tokens, depth, paired), key_panels(tokens, depth, paired);
    const Scratch scores(kStripRows * stride), attended(stride);
    for (int64_t head = begin; head < end; ++head) {
      float* vector = out.as<float>() + head * tokens;
      std::fill_n(vector, tokens, 0.0f);
      for (const int64_t row : rows) vector[row] += 1.0f / rows.size();

      for (int64_t layer = layers - 1; layer >= 0; --layer) {
        const auto matters = [&](float weight) { return layer < layers - 1 || weight != 0; };  // at first, only `rows`
        query_panels.pack(tokens_of(queries[layer], head));
        key_panels.pack(tokens_of(keys[layer], head));
        std::fill_n(attended.get(), stride, 0.0f);
        for (int64_t row = 0; row < tokens; row += kStripRows) {
          const int64_t count = std::min<int64_t>(kStripRows, tokens - row);
          if (std::none_of(vector + row, vector + row + count, matters)) continue;
          for (int64_t column = 0; column < tokens; column += kTile) {
            key_panels.multiply(query_panels.strip(row, count), column, tokens - column, scores + column, stride);
          }
          for (int64_t i = 0; i < count; ++i) {
            if (matters(vector[row + i])) add_softmax(scores + i * stride, tokens, scale, vector[row + i], attended);
          }
        }
        for (int64_t j = 0; j < tokens; ++j) vector[j] = (1 - residual) * attended[j] + residual * vector[j];
      }
    }
  });
}

}  // namespace fgvc::FGVC_ISA
