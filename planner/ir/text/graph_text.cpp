#include "planner/ir/text/graph_text.h"

#include "planner/ir/text/profile_text.h"

namespace gradplan {
namespace {

class GraphPrinter {
public:
  explicit GraphPrinter(const Graph& graph) : graph_(graph) {}

  std::string run() const {
    Record file;
    addAssumptions(file, graph_.assumptions);
    addDeclarations(file, graph_.parameters);
    addLink(file, graph_.link);
    for (const Accumulate& carried : graph_.carried)
      name(file.add("carried").flag("sparse", carried.sparse), carried.parameter);
    for (const Forward& forward : graph_.forwards)
      addForward(file.add("forward").fieldUnless("duration", forward.duration, 0), forward);
    addOps(file.add("backward").field("duration", graph_.duration), graph_.backward);
    if (graph_.profile)
      addProfile(file, *graph_.profile);
    return printFile(kGraphFormat, file);
  }

private:
  Record& name(Record& record, llvm::ArrayRef<ParameterId> ids) const {
    return addSymbols(record, ids, graph_.parameters);
  }

  void addForward(Record& record, const Forward& forward) const {
    record.flag("differentiated", forward.differentiated).flag("rewritten", forward.rewritten);
    record.fieldUnless("first-kernel", forward.firstKernel, 0);
    for (const ParameterId id : forward.reads)
      name(record.add("read"), id);
    for (const ParameterId id : forward.noGradReads)
      name(record.add("read").word("no-grad"), id);
    for (const Call& call : forward.calls)
      name(record.add("call")
               .word(call.name)
               .flag("detached", call.detached)
               .flag("reached", call.reached)
               .flag("leaks", call.leaks),
           call.reads);
    for (const ParameterId id : forward.reaches)
      name(record.add("reach"), id);
  }

  void addOps(Record& parent, llvm::ArrayRef<Op> ops) const {
    for (const Op& op : ops) {
      Record& record = parent.add("").field("at", op.start);
      std::visit([&](const auto& kind) { fill(record, kind); }, op.kind);
      addOps(record, op.body);
    }
  }

  void fill(Record& record, const Node& node) const {
    record.keyword = "node";
    name(record.word(node.name), node.feeds);
    if (node.forward)
      record.field("forward", *node.forward);
    if (node.rows)
      record.field("rows", *node.rows);
  }

  static void fill(Record& record, const Task& /*task*/) { record.keyword = "task"; }

  void fill(Record& record, const Recompute& recompute) const {
    record.keyword = "recompute";
    record.flag("changes-state", recompute.changesState);
    record.field("duration", recompute.duration).field("operators", recompute.operators);
    name(record.fieldUnless("saves", recompute.savedBytes, 0), recompute.reads);
    if (!recompute.module.empty())
      record.field("module", recompute.module);
  }

  void fill(Record& record, const Accumulate& accumulate) const {
    record.keyword = "accumulate";
    name(record.flag("sparse", accumulate.sparse), accumulate.parameter);
  }

  static void fill(Record& record, const Collective& collective) {
    record.keyword = "collective";
    record.word(collective.name);
  }

  const Graph& graph_;
};

class GraphReader : RecordReader {
public:
  using RecordReader::RecordReader;

  llvm::Expected<Graph> run() {
    const Record end = readFile([&](Record& record) { return readTopLevel(record); });
    if (!hasBackward_)
      fail(end, "the graph has no 'backward'");
    if (auto error = takeError())
      return error;
    if (auto error = verify(graph_))
      return error;
    return std::move(graph_);
  }

private:
  bool readTopLevel(Record& record) {
    if (record.keyword == "parameter") {
      graph_.parameters.push_back(declaration(record));
    } else if (record.keyword == "link" && !graph_.link) {
      graph_.link = link(record);
    } else if (record.keyword == "assume") {
      graph_.assumptions.push_back(word(record, "a text"));
    } else if (record.keyword == "profile" && !graph_.profile) {
      graph_.profile = readProfile(*this, record);
    } else if (record.keyword == "carried") {
      graph_.carried.push_back(readAccumulate(record));
    } else if (record.keyword == "forward") {
      Forward& forward = graph_.forwards.emplace_back();
      forward.duration = optionalTime(record, "duration").value_or(0);
      forward.differentiated = flag(record, "differentiated");
      forward.rewritten = flag(record, "rewritten");
      forward.firstKernel = optionalCount(record, "first-kernel").value_or(0);
      readBody(record, [&](Record& child) { return readIntoForward(child, forward); });
    } else if (record.keyword == "backward" && !std::exchange(hasBackward_, true)) {
      graph_.duration = time(record, "duration");
      graph_.backward = readOps(record);
    } else {
      return false;
    }
    return true;
  }

  bool readIntoForward(Record& record, Forward& forward) {
    if (record.keyword == "read")
      llvm::append_range(flag(record, "no-grad") ? forward.noGradReads : forward.reads,
                         parameters(record));
    else if (record.keyword == "reach")
      llvm::append_range(forward.reaches, parameters(record));
    else if (record.keyword == "call")
      forward.calls.push_back({word(record, "a name"), flag(record, "detached"), parameters(record),
                               flag(record, "reached"), flag(record, "leaks")});
    else
      return false;
    return true;
  }

  Accumulate readAccumulate(Record& record) { return {parameter(record), flag(record, "sparse")}; }

  std::vector<Op> readOps(Record& parent) {
    std::vector<Op> ops;
    readBody(parent, [&](Record& record) { return readOp(record, ops.emplace_back()); });
    return ops;
  }

  bool readOp(Record& record, Op& op) {
    if (record.keyword == "node")
      op.kind = Node{word(record, "a name"), optionalCount(record, "forward"), parameters(record),
                     optionalCount(record, "rows")};
    else if (record.keyword == "task")
      op.kind = Task{};
    else if (record.keyword == "recompute")
      op.kind = Recompute{count(record, "operators"),
                          time(record, "duration"),
                          parameters(record),
                          bytesOrZero(record, "saves"),
                          optionalText(record, "module").value_or(""),
                          flag(record, "changes-state")};
    else if (record.keyword == "accumulate")
      op.kind = readAccumulate(record);
    else if (record.keyword == "collective")
      op.kind = Collective{word(record, "a name")};
    else
      return false;
    op.start = time(record, "at");
    op.body = readOps(record);
    return true;
  }

  Graph graph_;
  bool hasBackward_ = false;
};

} // namespace

std::string print(const Graph& graph) {
  return GraphPrinter(graph).run();
}

llvm::Expected<Graph> parseGraph(llvm::StringRef text) {
  auto file = RecordStream::open(kGraphFormat, text);
  if (!file)
    return file.takeError();
  return GraphReader(*file).run();
}

} // namespace gradplan
