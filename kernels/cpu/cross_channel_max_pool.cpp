#include "kernels/cpu/groups.h"

namespace fgvc::FGVC_ISA {

void cross_channel_max_pool_forward(In x, int64_t count, Out out, Out winners) {
  const MapShape shape(x);
  const Groups groups(shape.channels, count);
  const int64_t span = std::min<int64_t>(shape.positions, shape.channels_last ? kLanes : 1024);
  for_group_blocks(x, groups, span, [&](const GroupBlock block) {
    const float* planes = block.planes;
    for (int64_t group = 0; group < block.groups; ++group) {
      const int64_t size = groups.size(block.first_group + group);
      for (int64_t s = 0; s < block.positions; s += kLanes) {
        Winner winner{load(planes + s)};
        for (int member = 1; member < size; ++member)
          winner.challenge(load(planes + member * block.stride + s), member);
        store(block.results[0] + group * block.stride + s, winner.value);
        store(block.results[1] + group * block.stride + s, winner.member);
      }
      planes += size * block.stride;
    }
    block.write(0, shape, out);
    block.write(1, shape, winners);
  });
}

void cross_channel_max_pool_backward(In grad, In winners, int64_t channels, bool, Out grad_x) {
  const MapShape shape(grad_x);
  const Membership membership(shape, Groups(channels, grad.sizes[1]));
  visit_floats(grad_x, [&]<class T>(T* out) {
    visit_indices(winners, [&](const auto* winner) {
      sweep<false>(shape, grad_x,
                   [=, upstream = grad.as<T>(), lookup = membership.view, size = shape.size()](const auto& site) {
                     site.write(out, size, lookup.wins(winner, site) ? lookup.per_group(upstream, site) : Vec{});
                   });
    });
  });
}

}  // namespace fgvc::FGVC_ISA
