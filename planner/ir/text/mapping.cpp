#include "planner/ir/text/mapping.h"

#include <llvm/ADT/StringExtras.h>

namespace gradplan {
namespace {

bool parseType(llvm::StringRef text, Parameter& parameter) {
  auto [dtypeText, extentsText] = text.split('[');
  const auto dtype = fromSpelling<DType>(dtypeText);
  if (!dtype || !extentsText.consume_back("]"))
    return false;
  parameter.dtype = *dtype;
  return extentsText.empty() || llvm::all_of(llvm::split(extentsText, ','), [&](auto extent) {
           return llvm::to_integer(extent, parameter.shape.emplace_back(), 10);
         });
}

void mapLink(Line line, Link& link) {
  int64_t dropped = 0; // Older files have it, and nothing depends on it.
  line.optional("cpu", dropped, 100).field("ranks", link.ranks).field("latency", link.latency);
  line.field("bandwidth", link.bandwidth, kMaxBandwidth);
  line.optional("status", link.status, kMaxTime).optional("sync", link.sync, kMaxTime);
  line.optional("memory", link.memoryBandwidth, kMaxMemoryBandwidth);
  line.optional("launch", link.launch, kMaxCount / 2);
  line.require(link.ranks > 0 && link.bandwidth > 0,
               "a link needs at least one rank and some bandwidth");
}

} // namespace

bool Line::hasKeyword(llvm::StringRef keyword, bool isPresent) {
  if (!isReading() && isPresent)
    record_.keyword = keyword;
  return record_.keyword == keyword;
}

Line& Line::word(std::string& value, llvm::StringRef what) {
  if (!isReading()) {
    record_.words.push_back(value);
  } else if (record_.words.empty()) {
    fail(compose("'{0}' needs {1}", record_.keyword, what));
  } else {
    value = std::move(record_.words.front());
    record_.words.erase(record_.words.begin());
  }
  return *this;
}

Line& Line::flag(llvm::StringRef name, bool& isSet) {
  if (isReading())
    isSet = std::erase(record_.words, name) > 0;
  else if (isSet)
    record_.words.emplace_back(name);
  return *this;
}

std::optional<std::string> Line::text(llvm::StringRef key, std::optional<std::string> value) {
  if (!isReading()) {
    if (value)
      record_.fields.emplace_back(key, *value);
    return value;
  }
  const auto found = llvm::find_if(record_.fields, [&](auto& field) { return field.first == key; });
  if (found == record_.fields.end())
    return std::nullopt;
  value = std::move(found->second);
  record_.fields.erase(found);
  return value;
}

std::optional<int64_t> Line::number(llvm::StringRef key, std::optional<int64_t> value,
                                    int64_t limit) {
  const auto digits = text(key, value ? std::optional(std::to_string(*value)) : std::nullopt);
  if (!digits)
    return std::nullopt;
  int64_t read = 0;
  const bool isValid = llvm::to_integer(*digits, read, 10) && read >= 0 && read <= limit;
  require(isValid, "{0}={1} must be a whole number from 0 to {2}", key, *digits, limit);
  return isValid || !isReading() ? read : 0;
}

Line& Line::optional(llvm::StringRef key, std::string& value, llvm::StringRef assumed) {
  value = text(key, value == assumed ? std::nullopt : std::optional(value)).value_or(assumed.str());
  return *this;
}

Line& Line::optional(llvm::StringRef key, std::vector<uint32_t>& numbers) {
  std::string list = compose("{0:$[,]}", llvm::make_range(numbers.begin(), numbers.end()));
  optional(key, list);
  for (llvm::StringRef rest = list; isReading() && !rest.empty(); rest = rest.split(',').second)
    require(llvm::to_integer(rest.split(',').first, numbers.emplace_back(), 10),
            "'{0}' must be numbers with commas between them", key);
  return *this;
}

void Line::declaration(Parameter& parameter) {
  std::string type = parameter.type();
  word(parameter.name, "a name").word(type, "a type");
  require(!isReading() || parseType(type, parameter), "'{0}' is not a type such as f32[16,4]",
          type);
  flag("frozen", parameter.frozen).optional("device", parameter.device);
  for (const std::string& alias : parameter.aliases)
    text("alias", alias);
  while (std::optional<std::string> alias = text("alias", std::nullopt))
    parameter.aliases.push_back(std::move(*alias));
  optional("source", parameter.source);
  if (isReading())
    require(file_.ids.try_emplace(parameter.name, file_.ids.size()).second,
            "parameter '{0}' is declared twice", parameter.name);
  else
    file_.names.emplace_back(parameter.name);
}

Line& Line::parameter(ParameterId& id) {
  ParameterIds ids = isReading() ? ParameterIds() : ParameterIds{id};
  parameters(ids);
  id = ids.empty() ? 0 : ids.front();
  return require(ids.size() == 1, "expected exactly one @parameter");
}

Line& Line::parameters(ParameterIds& ids) {
  if (!isReading()) {
    for (const ParameterId id : ids)
      record_.symbols.emplace_back(file_.names[id]);
    return *this;
  }
  for (const std::string& name : std::exchange(record_.symbols, {})) {
    require(file_.ids.count(name) > 0, "parameter '{0}' is not declared above", name);
    ids.push_back(file_.ids.lookup(name));
  }
  return *this;
}

void Line::body(llvm::function_ref<void(Body&)> map) {
  if (!file_.stream) {
    Body all(file_, record_);
    map(all);
    return;
  }
  RecordStream& stream = *file_.stream;
  if (!std::exchange(record_.opensBody, false))
    return;
  while (std::optional<Record> child = file_.error.empty() ? stream.next() : std::nullopt) {
    Body one(file_, *child);
    map(one);
    if (!one.isTaken())
      Line(file_, *child).rejectKeyword();
    Line(file_, *child).rejectRest(stream);
  }
}

void Line::rejectKeyword() {
  fail(record_.keyword.empty() ? "expected a keyword"
                               : compose("'{0}' does not belong here", record_.keyword));
}

void Line::rejectRest(RecordStream& stream) {
  if (!record_.words.empty())
    fail(compose("unexpected '{0}'", record_.words.front()));
  if (!record_.fields.empty())
    fail(compose("unexpected '{0}='", record_.fields.front().first));
  if (!record_.symbols.empty())
    fail(compose("unexpected '@{0}'", record_.symbols.front()));
  require(!record_.opensBody || !stream.next(), "this line cannot have a body");
}

// The file itself has no line, so what it lacks is reported at its `end`.
void Line::fail(const std::string& problem) {
  if (file_.stream && file_.error.empty())
    file_.error =
        compose("line {0}: {1}", record_.line > 0 ? record_.line : file_.stream->line(), problem);
}

Line Body::add(llvm::StringRef keyword) {
  return {file_, record_.body.emplace_back(Record{keyword.str()})};
}

std::optional<Line> Body::line(llvm::StringRef keyword, bool isPresent) {
  if (!isReading())
    return isPresent ? std::optional(add(keyword)) : std::nullopt;
  if (keyword != kAnyKeyword && keyword != record_.keyword)
    return std::nullopt;
  isTaken_ = true;
  return Line(file_, record_);
}

std::optional<Line> Body::once(llvm::StringRef keyword, bool& isPresent) {
  const std::optional<Line> found =
      isReading() && isPresent ? std::nullopt : line(keyword, isPresent);
  isPresent |= found.has_value();
  return found;
}

void Body::parameters(llvm::StringRef keyword, ParameterIds& ids) {
  if (!isReading())
    each(keyword, ids, &Line::parameter);
  else if (std::optional<Line> found = line(keyword))
    found->parameters(ids);
}

void mapModel(Body& body, std::vector<std::string>& assumptions, std::vector<Parameter>& parameters,
              std::optional<Link>& link) {
  body.each("assume", assumptions, [](Line line, std::string& text) { line.word(text, "a text"); });
  body.each("parameter", parameters, &Line::declaration);
  body.optional("link", link, mapLink);
}

std::string printMapped(FileFormat format, llvm::function_ref<void(Line)> map) {
  Line::File file;
  Record root;
  map({file, root});
  return printFile(format, root);
}

llvm::Error readMapped(FileFormat format, llvm::StringRef text,
                       llvm::function_ref<void(Line)> map) {
  auto stream = RecordStream::open(format, text);
  if (!stream)
    return stream.takeError();
  Line::File file{*stream};
  Record root{.opensBody = true};
  map({file, root});
  return file.error.empty() ? llvm::Error::success() : makeError("{0}", file.error);
}

} // namespace gradplan
