#pragma once

#include "planner/ir/findings.h"
#include "planner/ir/text/record_reader.h"

// The records of what a step computes and allocates: a graph's `profile`, and a schedule's
// `memory`.

namespace gradplan {

void addProfile(Record& file, const Profile& profile);
Profile readProfile(RecordReader& reader, Record& record);

void addMemoryUse(Record& file, const MemoryUse& memory);
MemoryUse readMemoryUse(RecordReader& reader, Record& record);

} // namespace gradplan
