// Runs a job on XLA's thread pool, with results that do not depend on the number of threads.
//
// A job is a list of units, each with a range of keys. A long range is cut into parts, at places that follow
// from the range alone. Threads take parts in order, and the one that ends a unit's last part joins them all,
// from first to last. A `Job` has:
//
//     int64_t units(), work_per_key();
//     Range keys(unit);
//     int64_t part_end(Range keys, start);
//     Part work(unit, Range);
//     void finish(unit, std::vector<Part>&);
#pragma once

#include <atomic>
#include <memory>

#include "pages.h"

namespace jaxops {

struct Range {
  int64_t start, end;
  int64_t size() const { return std::max<int64_t>(end - start, 0); }
};

// The least range that holds `[start[i], end[i])` for each of the `queries`. It is `[0, 0)` if all are empty.
inline Range hull(const int32_t* start, const int32_t* end, Range queries) {
  Range seen = {INT32_MAX, 0};
  for (int64_t query = queries.start; query < queries.end; query++) {
    if (start[query] >= end[query]) continue;
    seen = {std::min<int64_t>(seen.start, start[query]), std::max<int64_t>(seen.end, end[query])};
  }
  return {std::min(seen.start, seen.end), seen.end};
}

constexpr int64_t kLeastPartKeys = 1024;
constexpr int64_t kMostParts = 64;
// In multiply-adds. Waking a thread takes about as long as this much work.
constexpr int64_t kWorkPerThread = 1 << 19;

// The size of equal parts of `keys`, in whole tiles.
inline int64_t even_part(Range keys, int64_t most_parts) {
  int64_t parts = std::max<int64_t>(std::min(keys.size() / kLeastPartKeys, most_parts), 1);
  return (keys.size() + parts * kTile - 1) / (parts * kTile) * kTile;
}

template <class Job>
class Tasks {
 public:
  explicit Tasks(Job job) : job_(std::move(job)), units_(job_.units()) {
    for (int64_t unit = 0; unit < job_.units(); unit++) {
      Range keys = job_.keys(unit);
      int64_t parts = 0;
      for (int64_t start = keys.start; !parts || start < keys.end; start = tasks_.back().keys.end) {
        tasks_.push_back({unit, parts++, {start, std::min(job_.part_end(keys, start), keys.end)}});
      }
      units_[unit].parts.resize(parts);
      units_[unit].pending = parts;
      total_keys_ += keys.size();
    }
  }

  int64_t useful_threads() const {
    return std::min<int64_t>(tasks_.size(), total_keys_ * job_.work_per_key() / kWorkPerThread);
  }

  void take_until_done() {
    for (size_t index; (index = next_++) < tasks_.size();) {
      const Task& task = tasks_[index];
      Unit& unit = units_[task.unit];
      unit.parts[task.part] = job_.work(task.unit, task.keys);
      if (--unit.pending == 0) {
        job_.finish(task.unit, unit.parts);
        unit.parts.clear();
      }
    }
  }

 private:
  struct Task {
    int64_t unit, part;
    Range keys;
  };
  struct Unit {
    std::vector<typename Job::Part> parts;
    std::atomic<int64_t> pending;
  };
  Job job_;
  std::vector<Unit> units_;
  std::vector<Task> tasks_;
  int64_t total_keys_ = 0;
  std::atomic<size_t> next_{0};
};

// This thread works too, and never waits: it may itself be one of the pool's.
template <class Job>
ffi::Future run(ffi::ThreadPool& pool, Job job) {
  auto tasks = std::make_shared<Tasks<Job>>(std::move(job));
  int64_t threads = std::max<int64_t>(std::min(tasks->useful_threads(), pool.num_threads()), 1);
  ffi::CountDownPromise done(threads);
  ffi::Future future(done);
  auto take = [tasks, done]() mutable {
    tasks->take_until_done();
    done.CountDown();
  };
  for (int64_t i = 1; i < threads; i++) pool.Schedule(decltype(take)(take));
  take();
  return future;
}

}  // namespace jaxops
