#include "planner/ir/schedule_text.h"

#include "planner/ir/record_reader.h"

namespace gradplan {
namespace {

class SchedulePrinter {
public:
  explicit SchedulePrinter(const Schedule& schedule) : schedule_(schedule) {}

  std::string run() {
    addAssumptions(file_, schedule_.assumptions);
    addDeclarations(file_, schedule_.parameters);
    addLink(file_, schedule_.link);
    addAll(schedule_.segments);
    addAll(schedule_.shared);
    addAll(schedule_.unused);
    addAll(schedule_.verdicts);
    if (schedule_.forwardDuration != 0)
      file_.add("forward").field("duration", schedule_.forwardDuration);
    if (schedule_.duration != 0 || schedule_.collectives != 0 || schedule_.varies)
      file_.add("backward")
          .flag("varies", schedule_.varies)
          .field("duration", schedule_.duration)
          .fieldUnless("collectives", schedule_.collectives, 0);
    addAll(schedule_.completions);
    addAll(schedule_.tables);
    if (schedule_.chains)
      add(*schedule_.chains);
    addAll(schedule_.buckets);
    return printFile(kScheduleFormat, file_);
  }

private:
  template <typename Entries>
  void addAll(const Entries& entries) {
    for (const auto& entry : entries)
      add(entry);
  }

  Record& line(llvm::StringRef keyword, ParameterId id) {
    return addSymbols(file_.add(keyword), id, schedule_.parameters);
  }

  /// One parameter a line, so that a diff shows which one moved.
  void addMembers(Record& record, llvm::ArrayRef<ParameterId> ids) const {
    for (const ParameterId id : ids)
      addSymbols(record.add(""), id, schedule_.parameters);
  }

  void add(const Segment& segment) {
    Record& record = file_.add("segment").word(spell(segment.kind)).word(segment.node);
    if (segment.forward)
      record.field("forward", *segment.forward);
    record.fieldUnless("depth", segment.depth, 0).fieldUnless("at", segment.at, 0);
    record.field("recompute", segment.recompute).fieldUnless("saves", segment.savedBytes, 0);
    addMembers(record, segment.parameters);
  }

  void add(const Sharing& sharing) {
    line("shared", sharing.parameter)
        .flag("tied", sharing.tied)
        .flag("reused", sharing.reused)
        .flag("outside", sharing.outside)
        .field("uses", sharing.uses)
        .field("forwards", sharing.forwards);
  }

  void add(const Unused& unused) { line("unused", unused.parameter).word(spell(unused.cause)); }

  void add(const DdpVerdict& verdict) {
    Record& record = verdict.parameter ? line("ddp", *verdict.parameter) : file_.add("ddp");
    record.word(spell(verdict.setting)).word(spell(verdict.fault));
  }

  void add(const Completion& completion) {
    line("complete", completion.parameter)
        .flag("sparse", completion.sparse)
        .field("at", completion.at)
        .field("contributions", completion.contributions)
        .fieldUnless("after", completion.after, 0);
  }

  void add(const Table& table) {
    line("table", table.parameter)
        .flag("split", table.split)
        .field("lookups", table.lookups)
        .fieldUnless("dense-uses", table.denseUses, 0)
        .fieldUnless("dense-at", table.denseAt, 0)
        .fieldUnless("dense-after", table.denseAfter, 0);
  }

  void add(const Chains& chains) {
    file_.add("chains")
        .flag("interleaved", chains.interleaved)
        .field("count", chains.count)
        .field("first-at", chains.firstAt)
        .field("last-at", chains.lastAt);
  }

  void add(const Bucket& bucket) {
    Record& record = file_.add("bucket").word(spell(bucket.reason));
    record.fieldUnless("after", bucket.after, 0).fieldUnless("pieces", bucket.pieces, 1);
    addMembers(record, bucket.parameters);
  }

  const Schedule& schedule_;
  Record file_;
};

class ScheduleReader : RecordReader {
public:
  llvm::Expected<Schedule> run(Record& file) {
    readBody(file, [&](Record& record) { return read(record); });
    if (auto error = takeError())
      return error;
    if (auto error = verify(schedule_))
      return error;
    return std::move(schedule_);
  }

private:
  bool read(Record& record) {
    if (record.keyword == "parameter")
      schedule_.parameters.push_back(declaration(record));
    else if (record.keyword == "link" && !schedule_.link)
      schedule_.link = link(record);
    else if (record.keyword == "table")
      schedule_.tables.push_back(readTable(record));
    else if (record.keyword == "segment")
      schedule_.segments.push_back(readSegment(record));
    else if (record.keyword == "shared")
      schedule_.shared.push_back(readSharing(record));
    else if (record.keyword == "unused")
      schedule_.unused.push_back({parameter(record), enumerator<UnusedCause>(record, "a cause")});
    else if (record.keyword == "ddp")
      schedule_.verdicts.push_back(readVerdict(record));
    else if (record.keyword == "assume")
      schedule_.assumptions.push_back(word(record, "a text"));
    else if (record.keyword == "chains" && !schedule_.chains)
      schedule_.chains = readChains(record);
    else if (record.keyword == "forward")
      schedule_.forwardDuration = time(record, "duration");
    else if (record.keyword == "backward")
      readBackward(record);
    else if (record.keyword == "complete")
      schedule_.completions.push_back(readCompletion(record));
    else if (record.keyword == "bucket")
      schedule_.buckets.push_back(readBucket(record));
    else
      return false;
    return true;
  }

  ParameterIds members(Record& record) {
    ParameterIds ids;
    readBody(record, [&](Record& member) {
      llvm::append_range(ids, parameters(member));
      return member.keyword.empty();
    });
    return ids;
  }

  void readBackward(Record& record) {
    schedule_.varies = flag(record, "varies");
    schedule_.duration = time(record, "duration");
    schedule_.collectives = optionalCount(record, "collectives").value_or(0);
  }

  Segment readSegment(Record& record) {
    return {.kind = enumerator<SegmentKind>(record, "a kind of segment"),
            .node = word(record, "the name of a node"),
            .forward = optionalCount(record, "forward"),
            .depth = optionalCount(record, "depth").value_or(0),
            .at = optionalTime(record, "at").value_or(0),
            .recompute = time(record, "recompute"),
            .savedBytes = bytesOrZero(record, "saves"),
            .parameters = members(record)};
  }

  Sharing readSharing(Record& record) {
    return {.parameter = parameter(record),
            .tied = flag(record, "tied"),
            .reused = flag(record, "reused"),
            .outside = flag(record, "outside"),
            .uses = count(record, "uses"),
            .forwards = count(record, "forwards")};
  }

  DdpVerdict readVerdict(Record& record) {
    return {.setting = enumerator<DdpSetting>(record, "a setting of DDP"),
            .fault = enumerator<DdpFault>(record, "a verdict"),
            .parameter = record.symbols.empty() ? std::nullopt : std::optional(parameter(record))};
  }

  Completion readCompletion(Record& record) {
    return {.parameter = parameter(record),
            .contributions = count(record, "contributions"),
            .at = time(record, "at"),
            .after = optionalCount(record, "after").value_or(0),
            .sparse = flag(record, "sparse")};
  }

  Table readTable(Record& record) {
    return {.parameter = parameter(record),
            .lookups = count(record, "lookups"),
            .denseUses = optionalCount(record, "dense-uses").value_or(0),
            .denseAt = optionalTime(record, "dense-at").value_or(0),
            .denseAfter = optionalCount(record, "dense-after").value_or(0),
            .split = flag(record, "split")};
  }

  Chains readChains(Record& record) {
    return {.count = count(record, "count"),
            .firstAt = time(record, "first-at"),
            .lastAt = time(record, "last-at"),
            .interleaved = flag(record, "interleaved")};
  }

  Bucket readBucket(Record& record) {
    return {.reason = enumerator<BucketReason>(record, "a reason"),
            .after = optionalCount(record, "after").value_or(0),
            .pieces = optionalCount(record, "pieces").value_or(1),
            .parameters = members(record)};
  }

  Schedule schedule_;
};

} // namespace

std::string print(const Schedule& schedule) {
  return SchedulePrinter(schedule).run();
}

llvm::Expected<Schedule> parseSchedule(llvm::StringRef text) {
  auto file = parseFile(kScheduleFormat, text);
  if (!file)
    return file.takeError();
  return ScheduleReader().run(*file);
}

} // namespace gradplan
