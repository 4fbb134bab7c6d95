# Has kdtr judge PORT on the goldens of OPS, and writes each verdict to GRADES/<op>/<case>.json.
# It fails only if nothing could be judged, as when there is no GPU.

file(REMOVE_RECURSE "${GRADES}")
file(MAKE_DIRECTORY "${GRADES}")
string(REPLACE "'" "'\\''" quoted "${PORT}") # --exec takes a shell command
execute_process(COMMAND ${KDTR} check ${OPS} --exec "'${quoted}'" --require exact
                        --json "${GRADES}/report.json" RESULT_VARIABLE status)
if(NOT status MATCHES "^[01]$")
  message(FATAL_ERROR "kdtr could not judge the port (${status})")
endif()

file(READ "${GRADES}/report.json" report)
string(JSON count LENGTH "${report}" cases)
math(EXPR last "${count} - 1")
foreach(index RANGE ${last})
  string(JSON verdict GET "${report}" cases ${index})
  string(JSON id GET "${verdict}" id)
  file(WRITE "${GRADES}/${id}.json" "${verdict}")
endforeach()
