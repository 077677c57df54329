// The three ways to score an edge from column j to row i, and their derivatives. `key` is k[j] + edge_key[e].
//
//   dot     scale · q[i] · key + bias
//   gat     leaky_relu(att[0] · q[i] + att[1] · key + bias)
//   gatv2   att[0] · leaky_relu(q[i] + key) + bias
//
// Each has a sum that ends in the bias, and the backward pass carries the gradient of that sum, `of_sum`.
#pragma once

#include "attention/att.cuh"
#include "attention/csr/incoming.cuh"
#include "attention/leaky_relu.cuh"

namespace kernels {

struct EdgeScore {
  float value;
  float slope = 1;  ///< Its derivative by the sum.
};

/// Scores the edges of one head of a row, and gathers the gradients of the row's query and of `att`.
template <class Config, Scoring = Config::scoring>
class RowScorer;

template <class Config>
class RowScorer<Config, Scoring::dot> {
  using Floats = typename Team<Config>::Floats;

 public:
  RowScorer(const AttentionOperands& operands, const Team<Config>& team, int row)
      : query_(team.scaled(operands.scale, team.load(operands.q, row))) {}

  EdgeScore score(const Incoming<Config>& edge) const { return {edge.plus_bias(Team<Config>::dot(query_, edge.key))}; }

  void add_gradient(float of_sum, const Incoming<Config>& edge) { of_query_.add(of_sum, edge.key); }

  Floats key_gradient(float of_sum, const Incoming<Config>& /*edge*/) const {
    return Team<Config>::scaled(of_sum, query_);
  }

  Floats query_gradient(const AttentionOperands& operands, const Team<Config>& team) const {
    return team.scaled(operands.scale, of_query_);
  }

 private:
  Floats query_;
  Floats of_query_;
};

template <class Config>
class RowScorer<Config, Scoring::gat> {
  using Floats = typename Team<Config>::Floats;

 public:
  RowScorer(const AttentionOperands& operands, const Team<Config>& team, int row)
      : query_(team.load(operands.q, row)),
        key_att_(team.load_att(operands.att, 1)),
        row_term_(team.dot(team.load_att(operands.att, 0), query_)),
        negative_slope_(operands.negative_slope) {}

  EdgeScore score(const Incoming<Config>& edge) const {
    const float sum = edge.plus_bias(row_term_ + Team<Config>::dot(key_att_, edge.key));
    const float slope = sum > 0 ? 1 : negative_slope_;
    return {slope * sum, slope};
  }

  void add_gradient(float of_sum, const Incoming<Config>& edge) {
    of_row_term_ += of_sum;
    of_key_att_.add(of_sum, edge.key);
  }

  Floats key_gradient(float of_sum, const Incoming<Config>& /*edge*/) const {
    return Team<Config>::scaled(of_sum, key_att_);
  }

  Floats query_gradient(const AttentionOperands& operands, const Team<Config>& team) const {
    return team.scaled(of_row_term_, team.load_att(operands.att, 0));
  }

  Floats att_gradient(int part) const { return part == 0 ? Team<Config>::scaled(of_row_term_, query_) : of_key_att_; }

 private:
  typename Team<Config>::Slice query_;
  Floats key_att_;
  float row_term_;
  float negative_slope_;
  float of_row_term_ = 0;
  Floats of_key_att_;
};

template <class Config>
class RowScorer<Config, Scoring::gatv2> {
  using Floats = typename Team<Config>::Floats;
  static constexpr int features = Team<Config>::features;

 public:
  RowScorer(const AttentionOperands& operands, const Team<Config>& team, int row)
      : query_(team.scaled(1, team.load(operands.q, row))),
        att_(team.load_att(operands.att, 0)),
        negative_slope_(operands.negative_slope) {}

  /// A leaky ReLU is a blend of x and |x|, which takes two instructions fewer for each feature than choosing does.
  EdgeScore score(const Incoming<Config>& edge) const {
    if constexpr (Config::edge_dim > 0) return {edge.plus_bias(edge.projected_score)};
    float plain = 0;
    float folded = 0;
#pragma unroll
    for (int i = 0; i < features; ++i) {
      const float input = query_[i] + edge.key[i];
      plain += att_[i] * input;
      folded += att_[i] * ptx::magnitude(input);
    }
    return {
        edge.plus_bias(Team<Config>::total((1 + negative_slope_) / 2 * plain + (1 - negative_slope_) / 2 * folded))};
  }

  void add_gradient(float of_sum, const Incoming<Config>& edge) {
    const LeakyGradient gradient(of_sum, negative_slope_);
#pragma unroll
    for (int i = 0; i < features; ++i) {
      const float input = query_[i] + edge.key[i];
      const float of_input = gradient.at(Config::edge_dim > 0 ? edge.is_positive[i] : input > 0);
      of_inputs_.at[i] += of_input;
      of_att_.at[i] += of_input * input;
    }
  }

  Floats key_gradient(float of_sum, const Incoming<Config>& edge) const {
    const LeakyGradient gradient(of_sum, negative_slope_);
    Floats of_input;
#pragma unroll
    for (int i = 0; i < features; ++i) of_input.at[i] = gradient.at(query_[i] + edge.key[i] > 0);
    return of_input.times(att_);
  }

  Floats query_gradient(const AttentionOperands& /*operands*/, const Team<Config>& /*team*/) const {
    return of_inputs_.times(att_);
  }

  Floats att_gradient(int /*part*/) const { return of_att_; }

 private:
  Floats query_;
  Floats att_;
  float negative_slope_;
  Floats of_inputs_;  ///< Short of the factor `att`.
  Floats of_att_;
};

/// Gathers the gradient that the scores give to one head of a column's key. `load` only starts an edge's loads.
template <class Config, Scoring = Config::scoring>
class ColumnScorer;

template <class Config>
class ColumnScorer<Config, Scoring::dot> {
 public:
  using Outgoing = typename Team<Config>::Slice;

  ColumnScorer(const AttentionOperands& /*operands*/, const Team<Config>& /*team*/) {}

  static Outgoing load(const AttentionArguments& arguments, const Team<Config>& team, const Edge& edge) {
    return team.load(arguments.operands.q, edge.column);
  }

  void add_gradient(float of_sum, const Outgoing& query) { of_key_.add(of_sum, query); }

  auto key_gradient(const AttentionOperands& /*operands*/, const Team<Config>& /*team*/) const { return of_key_; }

 private:
  typename Team<Config>::Floats of_key_;
};

template <class Config>
class ColumnScorer<Config, Scoring::gat> {
 public:
  struct Outgoing {};

  ColumnScorer(const AttentionOperands& /*operands*/, const Team<Config>& /*team*/) {}

  static Outgoing load(const AttentionArguments& /*arguments*/, const Team<Config>& /*team*/, const Edge& /*edge*/) {
    return {};
  }

  void add_gradient(float of_sum, const Outgoing& /*edge*/) { of_column_term_ += of_sum; }

  auto key_gradient(const AttentionOperands& operands, const Team<Config>& team) const {
    return team.scaled(of_column_term_, team.load_att(operands.att, 1));
  }

 private:
  float of_column_term_ = 0;
};

template <class Config>
class ColumnScorer<Config, Scoring::gatv2> {
  using Floats = typename Team<Config>::Floats;

 public:
  struct Outgoing {
    typename Team<Config>::Slice query;
    typename Team<Config>::Slice edge_key;
    typename Team<Config>::Bits is_positive;  ///< In place of both, after projection.cuh.
  };

  ColumnScorer(const AttentionOperands& operands, const Team<Config>& team)
      : key_(team.scaled(1, team.load(operands.k, team.piece.row))), negative_slope_(operands.negative_slope) {}

  static Outgoing load(const AttentionArguments& arguments, const Team<Config>& team, const Edge& edge) {
    Outgoing outgoing = {};
    if constexpr (Config::edge_dim == 0) {
      outgoing.query = team.load(arguments.operands.q, edge.column);
    } else if (edge.exists()) {
      outgoing.is_positive = team.load_bits(arguments.positive_inputs, edge.id);
    }
    if constexpr (Config::edge_key) {
      const bool is_moved = edge.exists() && edge.id < arguments.operands.loops.first_id && arguments.row_edge_ids;
      const int id = is_moved ? ptx::read_index(arguments.row_edge_ids + edge.id) : edge.id;
      outgoing.edge_key = team.load(arguments.operands.edge_key, id);
    }
    return outgoing;
  }

  /// It adds in the order that the row did, and so finds the same signs.
  void add_gradient(float of_sum, const Outgoing& edge) {
    const LeakyGradient gradient(of_sum, negative_slope_);
#pragma unroll
    for (int i = 0; i < Team<Config>::features; ++i) {
      const float input = edge.query[i] + (Config::edge_key ? key_[i] + edge.edge_key[i] : key_[i]);
      of_inputs_.at[i] += gradient.at(Config::edge_dim > 0 ? edge.is_positive[i] : input > 0);
    }
  }

  Floats key_gradient(const AttentionOperands& operands, const Team<Config>& team) const {
    return of_inputs_.times(team.load_att(operands.att, 0));
  }

 private:
  Floats key_;
  float negative_slope_;
  Floats of_inputs_;  ///< Short of the factor `att`.
};

}  // namespace kernels
