add_library(kernel-harness STATIC harness.c random.c reference.c)
target_link_libraries(kernel-harness PUBLIC PkgConfig::cmocka m)

# Builds PROGRAM.c as kernel-PROGRAM-BACKEND.
function(kernel_program program backend)
  add_executable(kernel-${program}-${backend} ${program}.c)
  target_link_libraries(kernel-${program}-${backend} PRIVATE kernel-harness kernels-${backend})
endfunction()

foreach(program tasks)
  kernel_program(${program} cpu)
  add_test(NAME kernel-${program} COMMAND kernel-${program}-cpu)
endforeach()
