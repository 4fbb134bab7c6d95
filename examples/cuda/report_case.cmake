# Fails unless the verdict in the file GRADE is `exact`. A case that the port skips fails too.

file(READ "${GRADE}" verdict)
foreach(field id grade detail about log replay)
  string(JSON ${field} GET "${verdict}" ${field})
endforeach()
if(NOT grade STREQUAL "exact")
  message(NOTICE "${detail}\nThe case hunts: ${about}\n${log}\n${replay}")
  message(FATAL_ERROR "${id} is ${grade}")
endif()
