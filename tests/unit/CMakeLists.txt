file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(unit_tests ${sources})
target_link_libraries(unit_tests PRIVATE gradplan_protocol GTest::gmock GTest::gtest_main)
gtest_discover_tests(unit_tests)
