// The lanes that own one head of one piece of a row. Each holds `chunks` vectors of that head's features:
//
//   features   | lane 0 | lane 1 | ... | lane 0 | lane 1 | ...
//              |<------ chunk 0 ------>|<------ chunk 1 ------>|
//
// A piece's teams lie side by side, so a warp reads whole rows of k and v.
#pragma once

#include "attention/destination.cuh"
#include "graph/index.cuh"
#include "ptx/thread.cuh"

namespace kernels {

template <class Config>
class Team {
  using T = typename Config::Value;
  static constexpr int vector = Config::vector;
  static constexpr int chunk_features = vector * Config::lanes;
  static constexpr int chunks = ceil_div(Config::d, chunk_features);
  static constexpr int threads_ahead = 1 << 17;
  using Chunk = Packed<T, vector>;

 public:
  static constexpr int features = chunks * vector;

  /// A lane's features, as they were loaded. Those past d are zero.
  struct Slice {
    Chunk at[chunks];

    float operator[](int i) const { return at[i / vector][i % vector]; }
  };

  /// The same in fp32.
  struct Floats {
    float at[features] = {};

    float operator[](int i) const { return at[i]; }

    template <class Other>
    void add(float factor, const Other& other) {
#pragma unroll
      for (int i = 0; i < features; ++i) at[i] += factor * other[i];
    }

    void scale(float factor) {
#pragma unroll
      for (int i = 0; i < features; ++i) at[i] *= factor;
    }

    Floats times(const Floats& other) const {
      Floats product;
#pragma unroll
      for (int i = 0; i < features; ++i) product.at[i] = at[i] * other[i];
      return product;
    }
  };

  /// A bit for each.
  struct Bits {
    u32 at[chunks] = {};

    bool operator[](int i) const { return (at[i / vector] >> i % vector & 1) != 0; }
  };

  /// For a kernel that finds its own work, and loads from the features of one head.
  Team() = default;

  /// A team past the last piece gets an empty one of no row, since its warp needs it for shuffles.
  explicit Team(const GraphIndex& index) {
    const i64 team = (i64{ptx::block_index()} * Config::threads + ptx::thread_index()) / Config::lanes;
    head = team % Config::heads;
    if (team / Config::heads < index.piece_count) piece = read_piece(index.pieces + team / Config::heads);
    // Where the operands overflow L2, a later block would otherwise begin by waiting for device memory.
    const i64 later = (team + threads_ahead / Config::lanes) / Config::heads;
    if (later < index.piece_count) ptx::prefetch_to_l2(index.pieces + later);
  }

  const int lane = ptx::thread_index() % Config::lanes;
  int head = 0;
  Piece piece = {-1, 0, 0, -1};

  /// This head's place in an array with one value for each head of each node or edge.
  i64 place(int node) const { return i64{node} * Config::heads + head; }

  /// Zeros if `node` is negative.
  Slice load(const Features& from, int node) const {
    const T* own = reinterpret_cast<const T*>(from.data) + head * Config::d + lane * vector;
    const u8* first = Features{reinterpret_cast<const u8*>(own), from.stride_bytes}.of(node);
    Slice slice = {};
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (node >= 0 && is_in_head(chunk))
        slice.at[chunk] = reinterpret_cast<const Chunk*>(first)[chunk * Config::lanes];
    }
    return slice;
  }

  /// From [parts, heads, d].
  Floats load_att(const float* att, int part) const {
    constexpr int at_once = smaller(vector, 4);
    const float* own = att + place(part) * Config::d + lane * vector;
    Floats floats;
#pragma unroll
    for (int i = 0; i < features; i += at_once) {
      if (!is_in_head(i / vector)) continue;
      const auto run = *reinterpret_cast<const Packed<fp32, at_once>*>(own + i / vector * chunk_features + i % vector);
#pragma unroll
      for (int j = 0; j < at_once; ++j) floats.at[i + j] = run[j];
    }
    return floats;
  }

  /// From [edges, heads, ⌈d / 8⌉].
  Bits load_bits(const u8* from, int edge) const {
    Bits bits;
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int first = chunk * chunk_features + lane * vector;
      if (is_in_head(chunk)) bits.at[chunk] = from[place(edge) * ceil_div(Config::d, 8) + first / 8] >> first % 8;
    }
    return bits;
  }

  template <class Other>
  static Floats scaled(float factor, const Other& other) {
    Floats floats;
#pragma unroll
    for (int i = 0; i < features; ++i) floats.at[i] = factor * other[i];
    return floats;
  }

  /// Over the team, and the same in each lane.
  static float total(float sum) {
#pragma unroll
    for (int distance = Config::lanes / 2; distance > 0; distance /= 2) sum += ptx::exchange(sum, distance);
    return sum;
  }

  template <class Other>
  static float dot(const Floats& a, const Other& b) {
    float sum = a[0] * b[0];
#pragma unroll
    for (int i = 1; i < features; ++i) sum += a[i] * b[i];
    return total(sum);
  }

  Destination<Config> destination(const AttentionArguments& arguments) const {
    return {arguments, piece.row, piece.slot, 0, head};
  }

  template <class To>
  void store(const To& to, int which, const Floats& sums, float factor) const {
    to.template store<vector, chunk_features>(which, lane * vector, sums.at, factor);
  }

  template <class Stored>
  void store_head(Stored* to, const Floats& values) const {
    store_runs<Config::d, vector, chunk_features>(to, lane * vector, values.at, 1);
  }

  void store_for_edge(void* to, int edge, const Floats& values) const {
    store_head(static_cast<T*>(to) + place(edge) * Config::d, values);
  }

 private:
  bool is_in_head(int chunk) const {
    return (chunk + 1) * chunk_features <= Config::d || chunk * chunk_features + lane * vector < Config::d;
  }
};

}  // namespace kernels
