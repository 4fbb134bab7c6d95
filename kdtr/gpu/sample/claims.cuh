// What a node's pick holds until it is a token.
#pragma once

#include "runtime/ptx/ptx.cuh"

[[maybe_unused]] constexpr int kUnclaimed = -1, kClaimed = -2;
