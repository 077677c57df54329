#pragma once

#include "formats/weight/packing.hpp"

namespace nmgen {

class CodedMatrix;

/// A tensor as an ordinary checkpoint would have it, however this one stores it. It points into its checkpoint.
struct ModelTensor : TensorInfo {
  std::vector<const Tensor*> parts;          ///< What it is made of. The first decides its shard.
  std::string form;                          ///< Such as `GPTQ`. Empty if it is stored as it is.
  ReadRows decode;                           ///< Empty if it is stored as it is. A tensor that is no matrix is one row.
  std::shared_ptr<const CodedMatrix> codes;  ///< If it is quantised. They are [n, k], even if this is [k, n].
  bool is_transposed = false;                ///< `decode` gives rows of [n, k] too, and this is [k, n].

  /// `decode`, or else a copy of the stored rows.
  ReadRows rows() const;

  SharedBytes read() const;

  int64_t stored_bytes() const;

  /// As `Tensor::release`.
  void release() const;
};

}  // namespace nmgen
