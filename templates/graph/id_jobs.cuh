// Jobs on arrays of ids. Each is called for every index below its `count`.
#pragma once

#include "graph/index.cuh"

namespace kernels {

struct Clear {
  int count;
  int* to;

  void operator()(int i) const { to[i] = 0; }
};

/// Narrows the caller's ids, and raises a flag if any is out of range.
struct CopyIds {
  int count;
  const void* from;
  bool is_wide;
  int limit;
  bool are_offsets;  ///< Then they must rise from 0 to `limit` - 1.
  int* to;
  int* has_fault;

  constexpr i64 id(int i) const {
    return is_wide ? static_cast<const i64*>(from)[i] : static_cast<const int*>(from)[i];
  }

  constexpr bool is_valid(int i) const {
    if (id(i) < 0 || id(i) >= limit) return false;
    return !are_offsets || ((i == 0 ? id(i) == 0 : id(i) >= id(i - 1)) && (i + 1 < count || id(i) == limit - 1));
  }

  void operator()(int i) const {
    const bool valid = is_valid(i);
    if (!valid) *has_fault = 1;
    to[i] = valid ? static_cast<int>(id(i)) : 0;
  }
};

/// How many of the rising values lie below `first` + i · `step`. That turns sorted ids into offsets, and back.
struct CountBelow {
  int count;
  const int* values;
  int length;
  int first;
  int step;
  int* to;

  void operator()(int i) const {
    int low = 0;
    for (int high = length; low < high;) {
      const int middle = low + (high - low) / 2;
      if (values[middle] < first + i * step) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    to[i] = low;
  }
};

template <class T>
struct Gather {
  int count;
  const T* from;
  const int* places;
  T* to;

  void operator()(int i) const { to[i] = from[places[i]]; }
};

using GatherIds = Gather<int>;
using GatherPieces = Gather<Piece>;

struct InvertOrder {
  int count;
  const int* order;
  int* places;

  void operator()(int i) const { places[order[i]] = i; }
};

}  // namespace kernels
