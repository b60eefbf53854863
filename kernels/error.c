#include <stdarg.h>
#include <stdio.h>

#include "kernels/support.h"

static _Thread_local char message[512];

const char *bk_error(void) {
    return message;
}

bk_status bk_fail(bk_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}
