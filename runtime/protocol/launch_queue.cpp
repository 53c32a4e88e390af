#include "runtime/protocol/launch_queue.h"

namespace gradplan {

bool LaunchQueue::mayGoNow(const Progress& progress, size_t bucket) const {
  return progress.collectivesBefore(bucket) <= modelCollectives_ && progress.isDue(bucket);
}

bool LaunchQueue::canAdvance() const {
  if (current_ == wrappers_.size())
    return false;
  const Progress& progress = *wrappers_[current_];
  return progress.launched() == progress.buckets() || mayGoNow(progress, progress.launched());
}

void LaunchQueue::advance(Launch launch) {
  launchWhile([&](const Progress& progress, size_t bucket) { return mayGoNow(progress, bucket); },
              launch);
}

void LaunchQueue::yieldToModel(Launch launch) {
  launchWhile(
      [&](const Progress& progress, size_t bucket) {
        return progress.collectivesBefore(bucket) <= modelCollectives_;
      },
      launch);
  ++modelCollectives_;
}

void LaunchQueue::finish(Launch launch) {
  launchWhile([](const Progress&, size_t) { return true; }, launch);
}

void LaunchQueue::launchWhile(llvm::function_ref<bool(const Progress&, size_t)> mayGo,
                              Launch launch) {
  for (; current_ < wrappers_.size(); ++current_) {
    Progress& progress = *wrappers_[current_];
    while (progress.launched() < progress.buckets()) {
      if (!mayGo(progress, progress.launched()))
        return;
      launch(current_, progress.launched());
      progress.markNextLaunched();
    }
  }
}

} // namespace gradplan
