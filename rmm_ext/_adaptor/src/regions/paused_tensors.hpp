// Makes an operator raise where it would hand a paused tensor to a kernel. An observer cannot
// raise, but a storage can be told to refuse its address. That lasts as long as the operator does,
// so views, `data_ptr()` and all else that reads no element go on working.
#pragma once

#include "../core.hpp"
#include "op_observer.hpp"

namespace rmm_ext::adaptor {

class Refusals : public at::ObserverContext {
 public:
  ~Refusals() override {
    const std::lock_guard guard(mutex_);
    for (const c10::Storage& storage : storages_) {
      const auto entry = users().find(storage.unsafeGetStorageImpl());
      if (--entry->second) continue;
      allow_address(*entry->first);
      users().erase(entry);
    }
  }

  void add(const c10::Storage& storage, const char* message) {
    const std::lock_guard guard(mutex_);
    c10::StorageImpl* const impl = storage.unsafeGetStorageImpl();
    if (!users().contains(impl) && is_refusing(storage)) return;  // for a reason of torch's own
    storages_.push_back(storage);
    if (++users()[impl] == 1) refuse_address(*impl, message);
  }

 private:
  static bool is_refusing(const c10::Storage& storage) try {
    storage.data();
    return false;
  } catch (const c10::Error&) {
    return true;
  }

  // Operators nest, and several threads may run them on one storage.
  using Users = std::unordered_map<c10::StorageImpl*, int>;
  static Users& users() { return immortal<Users>(); }
  static inline std::mutex mutex_;

  std::vector<c10::Storage> storages_;
};

inline void refuse_if_paused(const c10::IValue& input, std::unique_ptr<Refusals>& refusals) {
  if (input.isList() && !input.isIntList())
    for (const c10::IValue& item : input.toListRef()) refuse_if_paused(item, refusals);
  if (!input.isTensor()) return;
  const at::Tensor& tensor = input.toTensor();
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return;
  const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (!data || !data.device().is_cuda()) return;
  try {
    rmm_ext_refuse_if_paused(data.device().index(), data.get());
  } catch (const std::runtime_error& error) {
    if (is_capturing(current_stream(data.device().index()))) return;  // no kernel runs yet
    if (!refusals) refusals = std::make_unique<Refusals>();
    refusals->add(storage, error.what());
  }
}

inline std::unique_ptr<at::ObserverContext> refuse_paused_inputs(const at::RecordFunction& op) {
  std::unique_ptr<Refusals> refusals;
  for (const c10::IValue& input : op.inputs()) refuse_if_paused(input, refusals);
  // What is no operator, such as an autograd.Function, may resume its own inputs.
  if (refusals && (!op.operator_name() || std::string_view(op.name()) == "aten::record_stream"))
    return nullptr;
  return refusals;
}

inline void watch_for_paused_tensors(bool any_paused) noexcept {
  observe_operators<refuse_paused_inputs>(any_paused);
}

}  // namespace rmm_ext::adaptor
