if(GRADPLAN_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_files read_files.cpp)
  target_link_options(fuzz_files PRIVATE -fsanitize=fuzzer)
else()
  add_library(fuzz_files OBJECT EXCLUDE_FROM_ALL read_files.cpp) # For clang-tidy.
endif()
target_link_libraries(fuzz_files PRIVATE gradplan_passes gradplan_report)
