// A crop is a banded matrix applied along each axis. The backward pass applies the transposed bands, so both
// directions gather, and neither needs atomics.
#include "kernels/cpu/maps.h"

namespace fgvc::FGVC_ISA {
namespace {

constexpr int64_t kMaxCoordinate = 1 << 29;

// Target `begin + i` is Σₜ weights[i·taps + t] · source[first[i] + t]. A weight of 0 marks an unused tap.
struct Band {
  int64_t begin = 0, end = 0, source_begin = 0, source_end = 0, taps = 0;
  std::vector<int32_t> first;
  std::vector<float> weights;

  // From an image axis of `length` pixels to `size` samples of [start, stop), or back if `transposed`.
  Band(int64_t start, int64_t stop, int64_t length, int64_t size, bool transposed) {
    start = std::clamp(start, -kMaxCoordinate, kMaxCoordinate),
    stop = std::clamp(stop, -kMaxCoordinate, kMaxCoordinate);
    struct Entry {
      int64_t target, source;
      float weight;
    };
    std::vector<Entry> entries;
    entries.reserve(2 * size);
    const auto add = [&](int64_t sample, int64_t pixel, float weight) {
      if (pixel < 0 || pixel >= length || weight == 0) return;
      entries.push_back(transposed ? Entry{pixel, sample, weight} : Entry{sample, pixel, weight});
    };
    const int64_t steps = std::max<int64_t>(size - 1, 1);
    for (int64_t sample = 0; sample < size && start < stop; ++sample) {
      const int64_t scaled = sample * (stop - start - 1);
      const float fraction = float(scaled % steps) / steps;
      add(sample, start + scaled / steps, 1 - fraction);
      add(sample, start + scaled / steps + 1, fraction);
    }
    if (entries.empty()) return;

    begin = entries.front().target, source_begin = entries.front().source;
    for (const Entry& entry : entries)
      end = std::max(end, entry.target + 1), source_end = std::max(source_end, entry.source + 1);
    first.assign(end - begin, -1);
    for (const Entry& entry : entries) {
      int32_t& own = first[entry.target - begin];
      if (own < 0) own = int32_t(entry.source);
      taps = std::max(taps, entry.source - own + 1);
    }
    for (int64_t i = 1; i < end - begin; ++i) first[i] = first[i] < 0 ? first[i - 1] : first[i];
    weights.assign((end - begin) * taps, 0);
    for (const Entry& entry : entries) {
      const int64_t i = entry.target - begin;
      weights[i * taps + entry.source - first[i]] = entry.weight;
    }
  }
};

// One box's map between rows whose pixels have `depth` interleaved channels.
class Resampler {
 public:
  Resampler(const int64_t* box, const Tensor& images, int64_t size, int64_t depth, bool transposed)
      : rows_(box[1], box[3], images.sizes[2], size, transposed),
        columns_(box[0], box[2], images.sizes[3], size, transposed),
        depth_(depth),
        vectors_(ceil_div((columns_.end - columns_.begin) * depth, kLanes)),
        windows_(vectors_),
        offsets_(vectors_ * kLanes),
        weights_(vectors_ * kLanes * columns_.taps, 0),
        line_((columns_.source_end - columns_.source_begin + columns_.taps) * depth + 2 * kLanes, 0) {
    const int64_t elements = (columns_.end - columns_.begin) * depth;
    for (int64_t pixel = 0, i = 0; i < elements; ++pixel) {
      for (int64_t channel = 0; channel < depth; ++channel, ++i) {
        offsets_[i] = int32_t((columns_.first[pixel] - columns_.source_begin) * depth + channel);
        for (int64_t tap = 0; tap < columns_.taps; ++tap) {
          weights_[(i / kLanes * columns_.taps + tap) * kLanes + i % kLanes] =
              columns_.weights[pixel * columns_.taps + tap];
        }
      }
    }
    if (elements > 0) std::fill(offsets_.begin() + elements, offsets_.end(), offsets_[elements - 1]);
    for (int64_t v = 0; v < vectors_; ++v) {
      const IntVec offsets = IntVec(load_bits(&offsets_[v * kLanes]));
      windows_[v] = lane_max(offsets) - lane_min(offsets) < 2 * kLanes ? lane_min(offsets) : -1;
    }
  }

  // Adds target row `row` to `out`, which is writable one vector past its end.
  template <class T>
  void add_row(const T* source, int64_t source_stride, int64_t row, float* out) const {
    if (row < rows_.begin || row >= rows_.end) return;
    if (vectors_ > 0 && blend_rows(source, source_stride, row - rows_.begin))
      blend_columns(out + columns_.begin * depth_);
  }

 private:
  // Fills the line from the source rows that target row i uses, if there are any.
  template <class T>
  bool blend_rows(const T* source, int64_t stride, int64_t i) const {
    const float* weights = &rows_.weights[i * rows_.taps];
    const int64_t taps = std::find(weights, weights + rows_.taps, 0.0f) - weights;
    if (taps == 0) return false;
    source += rows_.first[i] * stride + columns_.source_begin * depth_;
    float* line = line_;
    for_overlapping_vectors((columns_.source_end - columns_.source_begin) * depth_,
                            [&](int64_t j, auto n) FGVC_INLINE_LAMBDA {
                              Vec sum = weights[0] * load(source + j, n);
                              for (int64_t tap = 1; tap < taps; ++tap)
                                sum = fma(splat(weights[tap]), load(source + tap * stride + j, n), sum);
                              store(line + j, sum);
                            });
    return true;
  }

  void blend_columns(float* out) const {
    const int64_t taps = columns_.taps, depth = depth_, vectors = vectors_;
    const int32_t *windows = windows_.data(), *all_offsets = offsets_.data();
    const float* weights = weights_;
    const float* const start = line_;
    for (int64_t v = 0; v < vectors; ++v) {
      const IntVec offsets = IntVec(load_bits(all_offsets + v * kLanes));
      const int32_t window = windows[v];
      Vec sum = load(out + v * kLanes);
      const float* line = start;
      for (int64_t tap = 0; tap < taps; ++tap, line += depth, weights += kLanes) {
        // Sources that lie within two vectors are permuted into place, which is far faster than a gather.
        Vec values;
        if (window >= 0) {
          values = permute(load(line + window), load(line + window + kLanes), offsets - window);
        } else {
          for (int lane = 0; lane < kLanes; ++lane) values[lane] = line[all_offsets[v * kLanes + lane]];
        }
        const Vec weight = load(weights);
        sum = weight != 0 ? fma(weight, values, sum) : sum;
      }
      store(out + v * kLanes, sum);
    }
  }

  Band rows_, columns_;
  int64_t depth_, vectors_;
  std::vector<int32_t> windows_;  // per vector: where its sources start, or −1 if they are too far apart
  std::vector<int32_t> offsets_;  // per element: its first source in the line
  Scratch weights_, line_;
};

// Fills the crops from the images, or if `transposed` each image from the sum of its crops.
void resample(const Tensor& images, const Tensor& boxes, const Tensor& crops, bool transposed) {
  const MapShape shape(images);
  const int64_t regions = boxes.sizes[1], size = crops.sizes[3];
  const int64_t depth = shape.channels_last ? shape.channels : 1, planes = shape.channels / depth;
  struct Extent {
    int64_t height, width;
  };
  const Extent image{images.sizes[2], images.sizes[3] * depth}, crop{size, size * depth};
  const Extent &from = transposed ? crop : image, &to = transposed ? image : crop;
  const int64_t sources = transposed ? regions : 1, targets = shape.batch * regions / sources;

  visit_floats(images, [&]<class T>(T* pixels) {
    const auto image_at = [&](int64_t box) { return pixels + box / regions * shape.size(); };
    const auto crop_at = [&](int64_t box) {
      return crops.as<T>() + box / regions * crops.strides[0] + box % regions * crops.strides[1];
    };
    parallel_for(targets * to.height, planes * to.width * sources, [&](int64_t begin, int64_t end) {
      const Scratch line(to.width + kLanes);
      for (int64_t target = begin / to.height; target * to.height < end; ++target) {
        const int64_t first_box = target * sources;
        std::vector<Resampler> resamplers;
        std::vector<const T*> inputs;
        for (int64_t box = first_box; box < first_box + sources; ++box) {
          resamplers.emplace_back(boxes.as<int64_t>() + 4 * box, images, size, depth, transposed);
          inputs.push_back(transposed ? crop_at(box) : image_at(box));
        }
        T* output = transposed ? image_at(first_box) : crop_at(first_box);
        const int64_t first_row = std::max<int64_t>(begin - target * to.height, 0);
        const int64_t last_row = std::min(end - target * to.height, to.height);
        for (int64_t plane = 0; plane < planes; ++plane) {
          for (int64_t row = first_row; row < last_row; ++row) {
            std::fill_n(line.get(), to.width + kLanes, 0.0f);
            for (int64_t i = 0; i < sources; ++i) {
              resamplers[i].add_row(inputs[i] + plane * from.height * from.width, from.width, row, line);
            }
            write_block(line, 0, row_major(output + (plane * to.height + row) * to.width, 1, to.width, images.dtype));
          }
        }
      }
    });
  });
}

}  // namespace

void crop_regions_forward(In images, In boxes, int64_t, Out crops) { resample(images, boxes, crops, false); }

void crop_regions_backward(In grad, In boxes, int64_t, int64_t, bool, Out grad_images) {
  resample(grad_images, boxes, grad, true);
}

}  // namespace fgvc::FGVC_ISA
