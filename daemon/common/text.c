#include "daemon/common/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <unistr.h>

bool text_is_valid(const void *text, size_t size) {
    return size == 0 || (u8_check(text, size) == NULL && memchr(text, '\0', size) == NULL);
}

char *text_mend(char *text) {
    char *bad = (char *)u8_check((const uint8_t *)text, strlen(text));
    if (bad != NULL)
        *bad = '\0';
    return text;
}

size_t text_escape(char *out, size_t room, const char *text) {
    size_t size = 0;
    for (; *text != '\0' && size + sizeof "\\xNN" <= room; text++) {
        const uint8_t byte = (uint8_t)*text;
        if (byte < ' ' || byte > '~')
            size += (size_t)snprintf(out + size, room - size, "\\x%02x", byte);
        else
            size += (size_t)snprintf(out + size, room - size, byte == '\\' ? "\\%c" : "%c", byte);
    }
    out[size] = '\0';
    return size;
}

void log_line(const char *format, ...) {
    char text[1024], line[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    size_t size = (size_t)snprintf(line, sizeof line, "%.64s: ", program_invocation_short_name);
    size += text_escape(line + size, sizeof line - size, text);
    line[size++] = '\n';
    while (write(STDERR_FILENO, line, size) < 0 && errno == EINTR)
        continue;
}
