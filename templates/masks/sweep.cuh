// Which tokens a block owns, and which it meets, step by step.
//
// An item is `own_tokens` tokens of one head, and for wide heads by columns, one slice of the results' features. One
// block makes all its sums, in the index's order, so they need no atomics and have the same bits each time.
#pragma once

#include "masks/arguments.cuh"
#include "ptx/thread.cuh"

namespace kernels::masks {

struct Item {
  int sequence;
  int head;  ///< By columns, of k and v.
  int first_token;
  int slice;
  int steps;

  /// By rows.
  int key_head(const Operands& call) const { return static_cast<u32>(head) / call.group(); }
};

/// `step` streamed tokens.
struct alignas(16) Step {
  int head;  ///< Of q.
  int first_token;
  int pattern;
};

/// Items come longest first, so a block that has several takes them from each end of a round in turn.
void for_each_item(int items, auto&& visit) {
  int place = ptx::block_index();
#pragma unroll 1
  for (int first = 0; first + place < items; first += ptx::block_count(), place = ptx::block_count() - 1 - place) {
    visit(first + place);
  }
}

template <class Config>
class Sweep {
  static constexpr bool by_columns = Config::by_columns;
  static constexpr u32 shares = tile_size / Config::own_tokens;
  static constexpr u32 slices = Config::width / Config::slice_width;
  static constexpr bool skips_halves = Config::step <= half_tile;

 public:
  Sweep(const SweepArguments& arguments, u32 number) : mask_(arguments.call.mask) {
    const Operands& call = arguments.call;
    const u32 heads = by_columns ? call.key_heads : call.heads;
    const u32 section_items = arguments.planes_together * mask_.shape.lines(by_columns);
    const u32 whole = number / (shares * slices);
    const u32 first_plane = whole / section_items * arguments.planes_together;
    const u32 planes = smaller<u32>(arguments.planes_together, call.batch * heads - first_plane);
    const u32 rank = whole % section_items / planes;
    const u32 plane = first_plane + whole % section_items % planes;
    item_.sequence = plane / heads;
    item_.head = plane % heads;
    item_.slice = number / shares % slices;

    const int group = by_columns ? call.group() : 1;
    head_ = item_.head * group;
    line_ = lines_of(head_)[rank].nth_longest;
    item_.first_token = line_ * tile_size + number % shares * Config::own_tokens;
    open_line();
    item_.steps = 0;
#pragma unroll 1
    for (int i = 0; i < group; ++i) {
      const Line& line = lines_of(head_ + i)[line_];
      item_.steps += skips_halves ? line.halves * (half_tile / Config::step) : line.entries;
    }
  }

  const Item& item() const { return item_; }

  /// Call it `item().steps` times.
  Step next() {
    while (by_columns && entries_left_ == 0) ++head_, open_line();
    if (skips_halves && entry_.halves == 0b10) offset_ |= half_tile;
    const Step step{head_, static_cast<int>(entry_.tile) * tile_size + offset_, entry_.pattern};
    offset_ = (offset_ + Config::step) & ((skips_halves && entry_.halves == 0b01 ? half_tile : tile_size) - 1);
    if (offset_ == 0) --entries_left_, entry_ = *mask_.entry(++place_);
    return step;
  }

 private:
  const Line* lines_of(int head) const { return mask_.lines(by_columns, mask_.shape.mask_of(item_.sequence, head)); }

  void open_line() {
    const Line& line = lines_of(head_)[line_];
    place_ = line.first_entry;
    entries_left_ = line.entries;
    entry_ = *mask_.entry(place_);
  }

  const MaskIndex& mask_;
  Item item_;
  int line_;
  int head_;
  int place_;
  int entries_left_;
  int offset_ = 0;
  Entry entry_;
};

}  // namespace kernels::masks
