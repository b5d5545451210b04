#include "torch/frozen_weights.h"

#include <map>

#include "engine/digest.h"
#include "engine/state_lock.h"
#include "torch/host.h"
#include "torch/signature.h"

namespace dilconv::ops {
namespace {

using engine::PackedWeights;

struct Identity {
  std::variant<const void*, engine::Digest> values;
  std::vector<Index> form;  // dtype, shape and strides

  auto operator<=>(const Identity&) const = default;
};

// It owns nothing. An entry goes when its Ownership does.
std::map<Identity, std::weak_ptr<PackedWeights>>& known() {
  static auto* const weights = new std::map<Identity, std::weak_ptr<PackedWeights>>;
  return *weights;
}

std::shared_ptr<PackedWeights> find(const Identity& identity) {
  const auto lock = engine::lock_state();
  const auto found = known().find(identity);
  return found == known().end() ? nullptr : found->second.lock();
}

class Ownership {
 public:
  Ownership(Identity identity, std::shared_ptr<PackedWeights> packed)
      : identity_(std::move(identity)), packed_(std::move(packed)) {
    const auto lock = engine::lock_state();
    known()[identity_] = packed_;
  }
  ~Ownership() {
    const auto lock = engine::lock_state();
    const auto found = known().find(identity_);
    if (found != known().end() && !found->second.owner_before(packed_) &&
        !packed_.owner_before(found->second)) {
      known().erase(found);
    }
  }

 private:
  Identity identity_;
  std::shared_ptr<PackedWeights> packed_;
};

struct Unowned {
  Identity by_place, by_digest;
  std::shared_ptr<PackedWeights> packed;
};
thread_local const Unowned* unowned = nullptr;

}  // namespace

std::shared_ptr<PackedWeights> packed_weights_of(const Tensor& weight) {
  Identity by_place{weight.data(), {weight.dtype()}};
  for (const auto sizes : {weight.shape(), weight.strides()}) {
    by_place.form.insert(by_place.form.end(), sizes.begin(), sizes.end());
  }
  if (auto packed = find(by_place)) return packed;
  const Identity by_digest{engine::digest_of(weight.data(), weight.extent_bytes()), by_place.form};
  if (auto packed = find(by_digest)) return packed;

  const Unowned fresh{by_place, by_digest, std::make_shared<PackedWeights>()};
  if (host().has_ops()) {
    static const Signature signature("own_packed_weights(Tensor weight) -> ()");
    unowned = &fresh;
    signature.call("dilconv_host", {weight});
    unowned = nullptr;
    host().raise_op_failure();
  } else {
    // New values take the place of those that lay there before.
    static auto* const owners = new std::map<Identity, std::shared_ptr<void>>;
    std::shared_ptr<void> ownership = std::make_shared<Ownership>(by_digest, fresh.packed);
    const auto lock = engine::lock_state();
    (*owners)[by_place].swap(ownership);
  }
  return fresh.packed;
}

std::shared_ptr<void> take_packed_weights(bool pinned) {
  if (!unowned) throw std::logic_error("no packed weights are waiting for an owner");
  return std::make_shared<Ownership>(pinned ? unowned->by_place : unowned->by_digest,
                                     unowned->packed);
}

}  // namespace dilconv::ops
