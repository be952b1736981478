#pragma once

#include <cstdint>

namespace singa {

enum class Schedule : uint8_t { Memory, Serial, Bfs, Eager };

struct Settings {
  Schedule schedule = Schedule::Memory;
  bool strict = false;
  uint16_t disabled = 0;  // bit i leaves out pass_names()[i]
};

}  // namespace singa
