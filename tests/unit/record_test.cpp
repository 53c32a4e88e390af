#include "planner/ir/text/record.h"

#include "tests/unit/support.h"

namespace gradplan {
namespace {

constexpr FileFormat kFormat{"sample", 2};
constexpr const char* kClean = "gradplan sample 2\n\nouter a key=1 @x {\n  inner\n  @y\n}\n\nend\n";

void readInto(Record& parent, RecordStream& stream) {
  while (const std::optional<Record> record = stream.next()) {
    parent.body.push_back(*record);
    if (record->opensBody)
      readInto(parent.body.back(), stream);
  }
}

llvm::Expected<Record> parseFile(FileFormat format, llvm::StringRef text) {
  auto stream = RecordStream::open(format, text);
  if (!stream)
    return stream.takeError();
  Record file;
  readInto(file, *stream);
  return file;
}

std::string reprint(llvm::StringRef text) {
  return printFile(kFormat, valueOf(parseFile(kFormat, text)));
}

TEST(Record, SplitsALineIntoItsParts) {
  const Record file = valueOf(parseFile(kFormat, kClean));
  ASSERT_EQ(file.body.size(), 1U);
  const Record& outer = file.body[0];
  EXPECT_EQ(outer.keyword, "outer");
  EXPECT_EQ(outer.line, 3U);
  EXPECT_THAT(outer.words, ElementsAre("a"));
  EXPECT_THAT(outer.fields, ElementsAre(testing::Pair("key", "1")));
  EXPECT_THAT(outer.symbols, ElementsAre("x"));
  ASSERT_EQ(outer.body.size(), 2U);
  EXPECT_EQ(outer.body[1].keyword, "");
}

TEST(Record, ReadsAFileAsEditorsSaveIt) {
  EXPECT_EQ(reprint(kClean), kClean);
  EXPECT_EQ(
      reprint("\xEF\xBB\xBF# note\r\n\r\ngradplan  sample 1 \r\nouter\t@x key=\"1\" a{ # why\r\n"
              "inner\r\r\n\t@y  \r\n }\r\nend\r\n\r\n# over"),
      kClean);
}

TEST(Record, AnyNameSurvives) {
  using namespace std::string_literals;
  for (const std::string& name :
       {""s, "a b"s, "\"\\"s, "#{}=@"s, "two\nlines\r"s, "\0"s, "權重.0"s, "end"s, "<script>"s}) {
    const Record file{.body = {{"line", {name}, {{"key", name}}, {name}}}};
    const Record read = valueOf(parseFile(kFormat, printFile(kFormat, file))).body.at(0);
    EXPECT_THAT(read.words, ElementsAre(name));
    EXPECT_THAT(read.fields, ElementsAre(testing::Pair("key", name)));
    EXPECT_THAT(read.symbols, ElementsAre(name));
  }
}

TEST(Record, NoPrefixOfAFileIsAFile) {
  const llvm::StringRef text = llvm::StringRef(kClean).rtrim();
  for (size_t length = 0; length < text.size(); ++length)
    EXPECT_NE(errorOf(parseFile(kFormat, text.take_front(length))), "no error") << length;
}

TEST(Record, ErrorsNameTheLineAndTheCause) {
  const std::string header = "gradplan sample 2\n";
  std::string deep = header;
  for (int i = 0; i < 3000; ++i)
    deep += "a {\n";
  for (const auto& [text, error] : std::vector<Rejection>{
           {"", "not a gradplan file"},
           {"PK\x03\x04", "not a gradplan file"},
           {"gradplan other 1\nend", "line 1: this is a other file, but a sample file is needed"},
           {"gradplan sample 3\nend", "version 3, and this gradplan reads up to 2"},
           {"gradplan sample x\nend", "'x' is not a version"},
           {header + "a\n", "line 2: the file is cut short"},
           {header + "a {\nend", "line 2: the brace opened here is not closed"},
           {header + "}\nend", "line 2: this '}' closes nothing"},
           {header + "a { b }\nend", "line 2: nothing may follow a brace"},
           {header + "{\n}\nend", "line 2: '{' must follow a keyword"},
           {header + "a \"b\nend", "line 2: the quoted string is not closed"},
           {header + "a \"\\n\"\nend", "line 2: a backslash must be followed"},
           {header + "a \x1B[0m\nend", "line 2: unexpected control character"},
           {header + "a key=\nend", "line 2: expected a word"},
           {header + "end\na", "line 3: nothing may follow 'end'"},
           {header + "end {", "line 2: nothing may follow 'end'"},
           {deep, "braces nest deeper than 2048"},
       })
    EXPECT_THAT(errorOf(parseFile(kFormat, text)), HasSubstr(error));
}

} // namespace
} // namespace gradplan
