find_library(UNISTRING unistring REQUIRED)

add_library(query STATIC
  assign.c builtins.c call_create.c call_gather.c call_reduce.c call_scatter.c call_view.c check.c compile.c
  convert.c dtype.c evaluate.c fold.c gather.c index.c lexer.c memory.c names.c node.c number.c
  parser.c scope.c shape.c task.c ufunc.c view.c write.c)
# Initialisers leave out the members that are zero.
target_compile_options(query PRIVATE -Wno-missing-field-initializers)
target_link_libraries(query PUBLIC ${UNISTRING} m)

bulkhead_unit_test(query query.c query)
bulkhead_fuzzer(query query.c query kernels-cpu)
