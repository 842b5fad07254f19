// Groups of consecutive channels, shared by cross_channel_max_pool and mutual_channel_loss.
#pragma once

#include "kernels/cpu/maps.h"

namespace fgvc::FGVC_ISA {

// The last `channels % count` groups have one more channel.
struct Groups {
  int64_t count, base, smaller;

  Groups(int64_t channels, int64_t count) : count(count), base(channels / count), smaller(count - channels % count) {}

  int64_t size(int64_t group) const { return base + (group >= smaller); }
  int64_t start(int64_t group) const { return group * base + std::max<int64_t>(group - smaller, 0); }
};

// A running maximum over a group's members, as torch.max keeps it: the first of equals wins, and so does the first NaN.
struct Winner {
  Vec value, member = {};

  FGVC_INLINE void challenge(Vec other, float other_member) {
    const IntVec wins = ~(other <= value) & (value == value);
    member = wins ? splat(other_member) : member;
    value = wins ? other : value;
  }
};

// A run of groups in one image, over a run of positions, as float rows.
struct GroupBlock {
  int64_t image, first_group, groups, first_position, positions;
  int64_t stride;     // of every row below; a whole number of vectors
  float* planes;      // a row per channel
  float* results[2];  // each a row per group, for the caller to fill and `write`

  void write(int result, const MapShape& shape, const Tensor& maps) const {
    write_block(results[result], stride,
                shape.planes(maps, image).block(first_group, first_position, groups, positions));
  }
};

// Calls body(block) over all of `x`, with at most `span` positions in a block.
template <class Body>
void for_group_blocks(const Tensor& x, const Groups& groups, int64_t span, const Body& body) {
  const MapShape shape(x);
  const int64_t stride = round_up(span, kLanes), spans = ceil_div(shape.positions, span);
  // Contiguous planes stay in the first-level cache. Channels-last ones must be many to be read in long runs.
  const int64_t budget = shape.channels_last && span > kLanes ? 64 * 1024 : 4 * 1024;
  const int64_t largest = groups.size(groups.count - 1);
  const int64_t runs = ceil_div(groups.count, std::max<int64_t>(budget / (stride * largest), 1));
  const int64_t run = ceil_div(groups.count, runs);

  parallel_for(shape.batch * spans * runs, run * largest * span, [&](int64_t begin, int64_t end) {
    const Scratch planes(run * largest * stride), first(run * stride + kLanes), second(run * stride + kLanes);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task % runs * run, position = task / runs % spans * span;
      const GroupBlock block{task / runs / spans,
                             group,
                             std::min(run, groups.count - group),
                             position,
                             std::min(span, shape.positions - position),
                             stride,
                             planes,
                             {first, second}};
      const int64_t channel = groups.start(group), channels = groups.start(group + block.groups) - channel;
      read_block(shape.planes(x, block.image).block(channel, position, channels, span), planes, stride);
      body(block);
    }
  });
}

// For a sweep over the channels: each channel's group and its place in it.
class Membership {
 public:
  Membership(const MapShape& shape, const Groups& groups) : groups_(shape.channels), members_(shape.channels) {
    for (int64_t group = 0, channel = 0; group < groups.count; ++group) {
      for (int64_t member = 0; member < groups.size(group); ++member, ++channel) {
        groups_[channel] = int32_t(group), members_[channel] = float(member);
      }
    }
    view = {groups_.data(), members_.data(), groups.count, shape.positions};
  }

  struct View {
    const int32_t* group_of;
    const float* member_of;
    int64_t groups, positions;

    // The lanes' entries in [B, K, H, W] maps that have the swept layout.
    template <class T, class Site>
    FGVC_INLINE Vec per_group(const T* maps, const Site& site) const {
      const int32_t group = group_of[site.channel];
      maps += site.image * groups * positions;
      if constexpr (!Site::kChannelsLast) return load(maps + group * positions + site.position, site.count);
      const int64_t offset = site.position * groups + group, left = groups * positions - offset;
      const Vec nearby = left >= kLanes ? load(maps + offset) : load(maps + offset, int(left));
      return permute(nearby, IntVec(load_bits(group_of + site.channel, site.count)) - group);
    }

    template <class Index, class Site>
    FGVC_INLINE IntVec wins(const Index* winners, const Site& site) const {
      return per_group(winners, site) == site.per_channel(member_of);
    }
  } view;

 private:
  std::vector<int32_t> groups_;
  std::vector<float> members_;
};

}  // namespace fgvc::FGVC_ISA
