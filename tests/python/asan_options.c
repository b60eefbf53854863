/* Lets an ordinary Python import a sanitized build of the extension. The heap is then watched only
 * if ASan's runtime is preloaded, as `./dev test --sanitize` does for tests/python. */
#include <sanitizer/asan_interface.h>

__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0:detect_leaks=0";
}
