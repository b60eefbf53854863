pkg_check_modules(supervisor_needs REQUIRED IMPORTED_TARGET libuv libsystemd json-c inih)

add_library(
  supervisor STATIC
  access.c archive.c bind.c catalog.c checkpoint.c claims.c config.c connection.c control.c crash.c
  events.c inherit.c jobs.c keep.c kernel.c listener.c locks.c logbook.c loop.c manifest.c metrics.c
  persistence.c pool.c porter.c publish.c query.c recovery.c reload.c request.c restore.c save.c
  settings.c shelf.c status.c store.c transfer.c watchdog.c)
target_link_libraries(supervisor PUBLIC catalog-proto daemon-common PkgConfig::supervisor_needs)

add_executable(bulkheadd main.c)
target_link_libraries(bulkheadd PRIVATE supervisor)
install(TARGETS bulkheadd)

bulkhead_unit_test(supervisor supervisor.c supervisor)
bulkhead_fuzzer(frame frame.c supervisor -Wl,--wrap=log_line)
