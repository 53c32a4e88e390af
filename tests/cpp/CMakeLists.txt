# test_cpp.py starts this on two ranks.
add_executable(trainer_tests trainer_test.cpp)
target_link_libraries(trainer_tests PRIVATE gradplan GTest::gmock GTest::gtest_main)

# For clang-tidy. The tests build the example as a project of its own.
add_executable(example_trainer EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/cpp/train.cpp")
target_link_libraries(example_trainer PRIVATE gradplan)
