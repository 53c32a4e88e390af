find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(unit_tests
  graph_test.cpp
  passes_test.cpp
  random_job.cpp
  record_test.cpp
  rendezvous_test.cpp
  report_test.cpp
  round_test.cpp
  schedule_test.cpp
  side_channel_test.cpp
  simulation.cpp
  simulation_test.cpp
  status_test.cpp)
target_link_libraries(unit_tests PRIVATE gradplan_passes gradplan_protocol GTest::gmock
                                         GTest::gtest_main)
gtest_discover_tests(unit_tests)
