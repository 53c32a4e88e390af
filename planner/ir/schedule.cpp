#include "planner/ir/schedule.h"

#include "planner/ir/error.h"

#include <llvm/ADT/BitVector.h>

#include <map>

namespace gradplan {
namespace {

class ProgramVerifier {
public:
  explicit ProgramVerifier(const Schedule& schedule)
      : findings_(schedule.findings), program_(schedule.program),
        completions_(findings_.parameters.size()), placed_(findings_.parameters.size()) {
    for (const Completion& completion : awaitedCompletions(findings_, program_))
      completions_[completion.parameter] = completion;
  }

  llvm::Error run() {
    for (size_t i = 0; i < program_.buckets.size(); ++i) {
      const Bucket& bucket = program_.buckets[i];
      if (bucket.operands.empty())
        return makeError("bucket {0} is empty", i);
      if (i > 0 && bucket.after < program_.buckets[i - 1].after)
        return makeError("bucket {0} follows fewer collectives than the bucket before it", i);
      if (auto error = verifyBucket(bucket))
        return makeError("bucket {0}: {1}", i, llvm::toString(std::move(error)));
    }
    for (const LateReduction& late : program_.lateReductions) {
      for (const Operand& operand : late.operands) {
        if (auto error = place(operand))
          return makeError("'reduce-late': {0}", llvm::toString(std::move(error)));
      }
    }
    if (auto error = verifyRowExchanges())
      return error;
    if (auto error = verifyBroadcasts())
      return error;
    return program_.budget ? verifyBudget(*program_.budget) : llvm::Error::success();
  }

private:
  llvm::Error place(const Operand& operand) {
    if (operand.parameter >= placed_.size())
      return makeError("parameter {0} is not declared", operand.parameter);
    if (placed_.test(operand.parameter))
      return makeError("'{0}' is in a bucket already",
                       findings_.parameters[operand.parameter].name);
    placed_.set(operand.parameter);
    return llvm::Error::success();
  }

  llvm::Error verifyBucket(const Bucket& bucket) {
    int64_t elements = 0;
    for (const Operand& operand : bucket.operands) {
      if (auto error = place(operand))
        return error;
      if (auto error = verifyMember(operand.parameter, bucket))
        return error;
      elements += findings_.parameters[operand.parameter].elements();
    }
    if (bucket.pieces == 0 || std::cmp_greater(bucket.pieces, std::max<int64_t>(elements, 1)))
      return makeError("{0} elements cannot go in {1} pieces", elements, bucket.pieces);
    return llvm::Error::success();
  }

  llvm::Error verifyMember(ParameterId id, const Bucket& bucket) const {
    const Parameter& parameter = findings_.parameters[id];
    const Parameter& first = findings_.parameters[bucket.operands.front().parameter];
    const std::optional<Completion>& completion = completions_[id];
    if (!completion)
      return makeError("'{0}' has no 'complete' line", parameter.name);
    if (completion->sparse || parameter.dtype == DType::Opaque)
      return makeError("'{0}' has no dense gradient", parameter.name);
    if (parameter.lane() != first.lane())
      return makeError("'{0}' and '{1}' differ in type or device", first.name, parameter.name);
    if (completion->after > bucket.after)
      return makeError("'{0}' is complete only after {1} of the model's collectives, not {2}",
                       parameter.name, completion->after, bucket.after);
    return llvm::Error::success();
  }

  llvm::Error verifyRowExchanges() const {
    llvm::BitVector mayBeSplit(placed_.size());
    for (const Table& table : findings_.tables)
      mayBeSplit.set(table.parameter);
    for (const RowExchange& rows : program_.rowExchanges) {
      if (rows.table >= mayBeSplit.size() || !mayBeSplit.test(rows.table))
        return makeError("each 'send-rows' needs a parameter of its own with a 'table' line");
      mayBeSplit.reset(rows.table);
    }
    return llvm::Error::success();
  }

  // Owners are not checked against the link, as a plan may be followed by more ranks than it has.
  llvm::Error verifyBroadcasts() const {
    const std::vector<Parameter>& parameters = findings_.parameters;
    llvm::BitVector hasOwner(parameters.size());
    for (const auto& [owner, ids] : program_.sharding.value_or(Sharding()).broadcasts) {
      if (ids.empty() || std::ranges::max(ids) >= parameters.size())
        return makeError("each 'broadcast' needs parameters that are declared");
      for (const ParameterId id : ids) {
        if (hasOwner.test(id))
          return makeError("'{0}' is in a broadcast already", parameters[id].name);
        if (parameters[id].lane() != parameters[ids.front()].lane())
          return makeError("'{0}' and '{1}' share a broadcast, but differ in type or device",
                           parameters[ids.front()].name, parameters[id].name);
        hasOwner.set(id);
      }
    }
    return llvm::Error::success();
  }

  llvm::Error verifyBudget(const BudgetPlan& plan) const {
    llvm::BitVector isChosen(findings_.segments.size());
    for (const auto& [reason, segment, evictions] : plan.choices) {
      if (segment >= isChosen.size() || isChosen.test(segment))
        return makeError("each choice in a 'budget' needs a 'segment' line of its own");
      isChosen.set(segment);
      if (reason == CheckpointReason::Partly
              ? evictions == 0 || evictions >= evictionsOf(findings_.segments[segment]).size()
              : evictions != 0)
        return makeError("only 'partly' has 'evictions', which must be some of its segment's");
    }
    return llvm::Error::success();
  }

  const Findings& findings_;
  const Program& program_;
  std::vector<std::optional<Completion>> completions_;
  llvm::BitVector placed_;
};

} // namespace

RowExchange rowExchangeFor(const Table& table) {
  return {table.denseUses > 0 ? RowsReason::Tied : RowsReason::Untied, table.parameter};
}

std::vector<Completion> awaitedCompletions(const Findings& findings, const Program& program) {
  std::vector<const Table*> split(findings.parameters.size());
  for (const Table& table : findings.tables)
    split[table.parameter] = program.splits(table.parameter) ? &table : nullptr;
  std::vector<Completion> completions = findings.completions;
  for (Completion& whole : completions) {
    if (const Table* table = split[whole.parameter])
      whole = {whole.parameter, table->denseUses, table->denseAt, table->denseAfter, whole.sparse};
  }
  return completions;
}

void reduceTheRestLate(const Findings& findings, Program& program) {
  llvm::BitVector isPlaced(findings.parameters.size());
  const auto leaveOut = [&](const auto& operations) {
    for (const auto& operation : operations) {
      for (const Operand& operand : operation.operands)
        isPlaced.set(operand.parameter);
    }
  };
  leaveOut(program.buckets);
  leaveOut(program.lateReductions);
  std::map<LateReason, std::vector<Operand>> rest;
  for (const auto& [id, contributions, at, after, sparse] : awaitedCompletions(findings, program)) {
    if (!isPlaced[id] && (contributions > 0 || !program.splits(id)))
      rest[sparse ? LateReason::Sparse : LateReason::Unplaced].push_back({id, contributions});
  }
  for (auto& [reason, operands] : rest)
    program.lateReductions.push_back({reason, std::move(operands)});
}

llvm::Error verify(const Schedule& schedule) {
  if (auto error = verify(schedule.findings))
    return error;
  return ProgramVerifier(schedule).run();
}

} // namespace gradplan
