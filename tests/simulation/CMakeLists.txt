file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(simulation_tests ${sources} ../unit/random_job.cpp)
target_link_libraries(simulation_tests PRIVATE gradplan_protocol gradplan_recompute GTest::gmock GTest::gtest_main)
gtest_discover_tests(simulation_tests)
