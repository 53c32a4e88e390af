cmake_minimum_required(VERSION 3.24)
project(gradplan_example LANGUAGES CXX)

find_package(gradplan REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE gradplan::gradplan)
