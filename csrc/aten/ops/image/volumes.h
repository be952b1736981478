// Ops on volumes, whose sizes are NCDHW, are made of ops on images. A channels-last volume is a batch of channels-last
// images in two ways, and so needs no copy between them.
#pragma once

#include "aten/native.h"

namespace singa::aten {

inline Tensor empty_volume(IntArrayRef sizes, ScalarType dtype = at::kFloat) {
  return empty(sizes, dtype, at::MemoryFormat::ChannelsLast3d);
}

// A channels-last copy, with a batch dimension. The scheduler leaves it out if the source is channels-last already.
inline Tensor as_volume(const char* name, const Tensor& tensor, ScalarType dtype = at::kFloat) {
  return copied(name, tensor.dim() == 4 ? tensor.unsqueeze(0) : tensor, dtype, at::MemoryFormat::ChannelsLast3d);
}

inline Tensor channels_last_image(const Tensor& dense, int64_t batch, int64_t height, int64_t width) {
  const int64_t channels = dense.size(1);
  return restrided(dense, {batch, channels, height, width}, {height * width * channels, 1, width * channels, channels});
}

// One image of height by width for each sample and depth.
inline Tensor planes_of(const Tensor& volume) {
  return channels_last_image(volume, volume.size(0) * volume.size(2), volume.size(3), volume.size(4));
}

// One image for each sample, with a row for each depth.
inline Tensor depth_rows_of(const Tensor& volume) {
  return channels_last_image(volume, volume.size(0), volume.size(2), volume.size(3) * volume.size(4));
}

// The result of an op on `input`, with the rank, the dtype and the memory format that eager gives it.
inline Tensor like_input(const char* name, const Tensor& volume, const Tensor& input, ScalarType dtype) {
  return input.dim() == 4 ? copied(name, volume.squeeze(0), dtype, at::MemoryFormat::Contiguous)
                          : copied(name, volume, dtype, input.suggest_memory_format());
}

}  // namespace singa::aten
