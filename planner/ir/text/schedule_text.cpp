#include "planner/ir/text/schedule_text.h"

#include "planner/ir/text/profile_text.h"

namespace gradplan {
namespace {

void mapEviction(Line line, Eviction& eviction) {
  line.field("bytes", eviction.bytes, kMaxBytes).field("time", eviction.time, kMaxTime);
  line.optional("values", eviction.values);
}

void mapRecording(Line line, Recording& recording) {
  line.field("at", recording.at, kMaxTime).body([&](Body& body) {
    body.each("obstacle", recording.obstacles,
              [](Line obstacle, std::string& name) { obstacle.word(name, "a name"); });
    body.each("evict", recording.evictions, mapEviction);
  });
}

void mapSegment(Line line, Segment& segment) {
  line.word(segment.kind, "a kind of segment").word(segment.node, "the name of a node");
  line.flag("collectives", segment.hasCollectives).flag("changes-state", segment.changesState);
  line.optional("forward", segment.forward).optional("depth", segment.depth);
  line.optional("at", segment.at, kMaxTime).field("recompute", segment.recompute, kMaxTime);
  line.optional("saves", segment.savedBytes, kMaxSegmentBytes).optional("module", segment.module);
  line.body([&](Body& body) {
    body.parameters("", segment.parameters);
    body.optional("recorded", segment.recording, mapRecording);
  });
}

void mapSharing(Line line, Sharing& sharing) {
  line.parameter(sharing.parameter).flag("tied", sharing.tied).flag("reused", sharing.reused);
  line.flag("outside", sharing.outside);
  line.field("uses", sharing.uses).field("forwards", sharing.forwards);
}

void mapUnused(Line line, Unused& unused) {
  line.parameter(unused.parameter).word(unused.cause, "a cause");
}

void mapVerdict(Line line, DdpVerdict& verdict) {
  line.word(verdict.setting, "a setting of DDP").word(verdict.fault, "a verdict");
  if (line.hasSymbol(verdict.parameter.has_value()))
    line.parameter(present(verdict.parameter));
}

void mapCompletion(Line line, Completion& completion) {
  line.parameter(completion.parameter).flag("sparse", completion.sparse);
  line.field("at", completion.at, kMaxTime).field("contributions", completion.contributions);
  line.optional("after", completion.after);
}

void mapTable(Line line, Table& table) {
  line.parameter(table.parameter).field("lookups", table.lookups);
  line.optional("dense-uses", table.denseUses).optional("dense-at", table.denseAt, kMaxTime);
  line.optional("dense-after", table.denseAfter);
}

void mapOperands(Line line, std::vector<Operand>& operands) {
  line.body([&](Body& body) {
    if (!body.isReading()) {
      for (auto [id, count] : operands)
        body.add(count == 1 ? "" : "await").optional("count", count, kMaxCount, 1).parameter(id);
      return;
    }
    uint32_t count = 1;
    ParameterIds ids;
    if (std::optional<Line> awaited = body.line("await"))
      awaited->field("count", count).parameters(ids);
    body.parameters("", ids);
    for (const ParameterId id : ids)
      operands.push_back({id, count});
  });
}

void mapBucket(Line line, Bucket& bucket) {
  line.word(bucket.reason, "a reason").optional("after", bucket.after);
  mapOperands(line.optional("pieces", bucket.pieces, kMaxCount, 1), bucket.operands);
}

void mapLateReduction(Line line, LateReduction& late) {
  mapOperands(line.word(late.reason, "a reason"), late.operands);
}

void mapRowExchange(Line line, RowExchange& rows) {
  line.word(rows.reason, "a reason").parameter(rows.table);
}

void mapBroadcast(Line line, Broadcast& broadcast) {
  line.field("owner", broadcast.owner);
  line.body([&](Body& body) { body.parameters("", broadcast.parameters); });
}

void mapSharding(Line line, Sharding& sharding) {
  line.word(sharding.reason, "a reason");
  line.body([&](Body& body) { body.each("broadcast", sharding.broadcasts, mapBroadcast); });
}

void mapChoice(Line line, CheckpointChoice& choice) {
  line.word(choice.reason, "a reason").field("segment", choice.segment);
  line.optional("evictions", choice.evictions);
  const bool keepsSome = choice.reason <= CheckpointReason::Partly;
  if (!line.hasKeyword(keepsSome ? "keep-activations" : "recompute"))
    line.rejectKeyword();
}

void mapBudget(Line line, BudgetPlan& plan) {
  line.field("bytes", plan.bytes, kMaxBytes).field("least", plan.least, kMaxBytes);
  line.body([&](Body& body) { body.each(Body::kAnyKeyword, plan.choices, mapChoice); });
}

void mapSaving(Body& body, llvm::StringRef keyword, bool& isTaken) {
  bool lacksRoom = true;
  if (std::optional<Line> line = body.once(keyword, isTaken)) {
    line->flag("no-room", lacksRoom);
    line->require(lacksRoom, "'{0}' needs the reason 'no-room'", keyword);
  }
}

void mapProgram(Line line, Program& program) {
  line.body([&](Body& body) {
    mapSaving(body, "chunk-loss", program.chunksLoss);
    mapSaving(body, "lazy-buckets", program.hasLazyBuckets);
    body.each("all-reduce", program.buckets, mapBucket);
    body.each("reduce-late", program.lateReductions, mapLateReduction);
    body.each("send-rows", program.rowExchanges, mapRowExchange);
    body.optional("shard-optimizer", program.sharding, mapSharding);
    body.optional("budget", program.budget, mapBudget);
  });
}

/// Older files have this record, and nothing depends on it.
void skipChains(Line line) {
  bool isInterleaved = false;
  line.flag("interleaved", isInterleaved);
  for (int64_t dropped = 0; const char* key : {"count", "first-at", "last-at"})
    line.field(key, dropped, kMaxTime);
}

/// Version 1 has no program. Its buckets and split tables stand among the findings.
struct ScheduleFile {
  Findings findings;
  std::optional<Program> program;
  Program firstVersion;

  void operator()(Body& body) {
    mapModel(body, findings.assumptions, findings.parameters, findings.link);
    body.each("segment", findings.segments, mapSegment);
    body.each("shared", findings.shared, mapSharing);
    body.each("unused", findings.unused, mapUnused);
    body.each("leak", findings.leaks, &Line::parameter);
    body.each("ddp", findings.verdicts, mapVerdict);
    if (std::optional<Line> line = body.line("forward", findings.forwardDuration != 0))
      line->field("duration", findings.forwardDuration, kMaxTime);
    const bool hasBackward = findings.duration != 0 || findings.collectives != 0 || findings.varies;
    if (std::optional<Line> line = body.line("backward", hasBackward)) {
      line->flag("varies", findings.varies).field("duration", findings.duration, kMaxTime);
      line->optional("collectives", findings.collectives);
    }
    body.each("complete", findings.completions, mapCompletion);
    body.each("table", findings.tables, [&](Line line, Table& table) {
      bool isSplit = false;
      mapTable(line.flag("split", isSplit), table);
      if (isSplit)
        firstVersion.rowExchanges.push_back(rowExchangeFor(table));
    });
    body.optional("memory", findings.memory, mapMemoryUse);
    body.optional("program", program, mapProgram);
    body.each("bucket", firstVersion.buckets, mapBucket);
    if (const std::optional<Line> line = body.line("chains", /*isPresent=*/false))
      skipChains(*line);
  }
};

/// Under version 1, the runtime took the counts of contributions from the findings.
void migrate(Schedule& schedule) {
  std::vector<uint32_t> expected(schedule.findings.parameters.size());
  for (const Completion& completion : awaitedCompletions(schedule.findings, schedule.program))
    expected[completion.parameter] = completion.contributions;
  for (Bucket& bucket : schedule.program.buckets) {
    for (Operand& operand : bucket.operands)
      operand.contributions = expected[operand.parameter];
  }
  reduceTheRestLate(schedule.findings, schedule.program);
}

} // namespace

std::string print(const Schedule& schedule) {
  ScheduleFile records{schedule.findings, schedule.program};
  return printMapped(kScheduleFormat, [&](Line file) { file.body(records); });
}

llvm::Expected<Schedule> parseSchedule(llvm::StringRef text) {
  ScheduleFile records;
  if (auto error = readMapped(kScheduleFormat, text, [&](Line file) { file.body(records); }))
    return error;
  if (records.program && records.firstVersion != Program())
    return makeError("a file with a 'program' cannot have 'bucket' or 'table split' as well");
  Schedule schedule{std::move(records.findings), records.program.value_or(records.firstVersion)};
  if (auto error = verify(schedule))
    return error;
  if (!records.program)
    migrate(schedule);
  return schedule;
}

} // namespace gradplan
