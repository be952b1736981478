// What a kernel and its host side agree on about the shape of a launch.
#pragma once

namespace singa::cuda {

constexpr int kWarpThreads = 32;
// The most in a block. Several such blocks share a multiprocessor, so one's barrier does not idle it.
constexpr int kBlockThreads = 256;
// Channels that a thread of an image kernel takes together where it can: four floats are the widest load.
constexpr int kPackChannels = 4;

}  // namespace singa::cuda
