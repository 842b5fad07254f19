// Winograd's F(2×2, 3×3), as in Lavin and Gray (2016): a 2×2 tile of a 3×3 convolution from 16 products, not 36.
// tile = Aᵀ[(G·filter·Gᵀ) ⊙ (Bᵀ·patch·B)]A, where the patch is the 4×4 input that the tile sees.
// Larger tiles would save more, but bfloat16 has too few digits for their transforms.
#pragma once

#include "kernels/cpu/convolution.h"

namespace fgvc::FGVC_ISA::winograd {

constexpr int kPlanes = 16;

template <size_t count>
using Vecs = std::array<Vec, count>;

// Applies `line` to the rows and then to the columns of the side × side square whose entries are at(index).
template <int side, class At, class Line>
FGVC_INLINE auto both_ways(At at, Line line) {
  constexpr int new_side = std::tuple_size_v<decltype(line(Vecs<side>{}))>;
  Vecs<side> columns[new_side];
#pragma GCC unroll 4
  for (int y = 0; y < side; ++y) {
    Vecs<side> row;
#pragma GCC unroll 4
    for (int x = 0; x < side; ++x) row[x] = at(y * side + x);
    const auto changed = line(row);
#pragma GCC unroll 4
    for (int x = 0; x < new_side; ++x) columns[x][y] = changed[x];
  }
  Vecs<new_side * new_side> square;
#pragma GCC unroll 4
  for (int x = 0; x < new_side; ++x) {
    const auto changed = line(columns[x]);
#pragma GCC unroll 4
    for (int y = 0; y < new_side; ++y) square[y * new_side + x] = changed[y];
  }
  return square;
}

template <class At>
FGVC_INLINE Vecs<kPlanes> from_patch(At at) {  // Bᵀ
  return both_ways<4>(at, [](Vecs<4> d) { return Vecs<4>{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; });
}

template <class At>
FGVC_INLINE Vecs<kPlanes> from_filter(At at) {  // G
  return both_ways<3>(
      at, [](Vecs<3> g) { return Vecs<4>{g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]}; });
}

template <class At>
FGVC_INLINE Vecs<4> to_tile(At at) {  // Aᵀ
  return both_ways<4>(at, [](Vecs<4> m) { return Vecs<2>{m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; });
}

// The transposes of the last two, for the filter's gradient.
template <class At>
FGVC_INLINE Vecs<kPlanes> from_tile(At at) {  // A
  return both_ways<2>(at, [](Vecs<2> t) { return Vecs<4>{t[0], t[0] + t[1], t[0] - t[1], -t[1]}; });
}

template <class At>
FGVC_INLINE Vecs<9> to_filter(At at) {  // Gᵀ
  return both_ways<4>(at, [](Vecs<4> u) {
    const Vec sum = (u[1] + u[2]) * 0.5f;
    return Vecs<3>{u[0] + sum, (u[1] - u[2]) * 0.5f, sum + u[3]};
  });
}

inline Grid tiles_of(const Grid& maps) { return {maps.batch, ceil_div(maps.height, 2), ceil_div(maps.width, 2)}; }

// The pixels of a tile (`side` 2) or of its patch (`side` 4), row by row.
template <int side, class T>
FGVC_INLINE std::array<const T*, side * side> pixels_of(const Maps<T>& maps, const Place& tile) {
  constexpr int margin = side / 2 - 1;
  std::array<const T*, side * side> pixels;
#pragma GCC unroll 16
  for (int i = 0; i < side * side; ++i) {
    pixels[i] = maps.padded(tile.image, 2 * tile.y - margin + i / side, 2 * tile.x - margin + i % side);
  }
  return pixels;
}

}  // namespace fgvc::FGVC_ISA::winograd
