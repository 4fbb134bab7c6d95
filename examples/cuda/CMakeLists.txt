# Builds the port, and makes each golden of its ops a CTest case:
#
#   cmake -S examples/cuda -B build && cmake --build build && ctest --test-dir build -j 8

cmake_minimum_required(VERSION 3.20)
project(kdtr_cuda_port LANGUAGES CUDA)

set(KDTR kdtr CACHE STRING "The kdtr command; it may be a list, such as python;-m;kdtr")
set(ops --op tree_build --op tree_accept)

function(ask_kdtr answer)
  execute_process(COMMAND ${KDTR} ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE text
                  ERROR_VARIABLE complaint OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Cannot run '${KDTR}' (${status}). Install kdtr, or set -DKDTR.\n"
                        "${complaint}")
  endif()
  string(REPLACE "\n" ";" lines "${text}")
  set(${answer} "${lines}" PARENT_SCOPE)
endfunction()

ask_kdtr(include_dir include-dir)
ask_kdtr(case_ids check --list ${ops})

# No --use_fast_math: it flushes subnormal log-probs to zero, and goldens notice.
add_executable(port port.cu)
target_compile_features(port PRIVATE cuda_std_17)
target_include_directories(port PRIVATE "${include_dir}")

# Making a CUDA context takes far longer than a case does. So one process answers every golden, in
# a fixture that CTest runs before any selection of cases, and each case reports its own grade.
enable_testing()
set(grades "${CMAKE_CURRENT_BINARY_DIR}/grades")
add_test(NAME run-port
         COMMAND "${CMAKE_COMMAND}" "-DKDTR=${KDTR}" "-DOPS=${ops}" "-DPORT=$<TARGET_FILE:port>"
                 "-DGRADES=${grades}" -P "${CMAKE_CURRENT_SOURCE_DIR}/run_port.cmake")
set_tests_properties(run-port PROPERTIES FIXTURES_SETUP grades)

foreach(id IN LISTS case_ids)
  add_test(NAME "${id}" COMMAND "${CMAKE_COMMAND}" "-DGRADE=${grades}/${id}.json"
                                -P "${CMAKE_CURRENT_SOURCE_DIR}/report_case.cmake")
  set_tests_properties("${id}" PROPERTIES FIXTURES_REQUIRED grades)
endforeach()
