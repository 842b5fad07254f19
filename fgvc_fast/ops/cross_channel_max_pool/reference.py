import torch
from torch import Tensor


def cross_channel_max_pool(x: Tensor, num_groups: int) -> Tensor:
    size, larger = x.shape[1] // num_groups, x.shape[1] % num_groups
    if larger == 0:
        return _even_groups(x, size)
    first, last = x.split([(num_groups - larger) * size, larger * (size + 1)], 1)
    return torch.cat([_even_groups(first, size), _even_groups(last, size + 1)], 1)


def _even_groups(x: Tensor, size: int) -> Tensor:
    # `max` gives the first of tied maxima the gradient, where `amax` would share it.
    return x.unflatten(1, (x.shape[1] // size, size)).max(2).values
