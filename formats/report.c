#include "formats/report.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/internal.h"

bool report_is_id(const char *text) {
    return strlen(text) == REPORT_ID_SIZE - 1 && text[strspn(text, "0123456789-")] == '\0';
}

const char *report_text(json_object *object, const char *key) {
    json_object *member = json_object_object_get(object, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : "";
}

int report_open_file(const char *directory, const char *name, af_error *error) {
    char path[PATH_MAX];
    int fd = -1;
    if (strchr(name, '/') != NULL) /* The index may name no file outside the report. */
        errno = EINVAL;
    else if (snprintf(path, sizeof path, "%s/%s", directory, name) >= (int)sizeof path)
        errno = ENAMETOOLONG;
    else
        fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        af_fail(error, AF_SYSTEM, "%.200s: %s", name, strerror(errno));
    return fd;
}

char *report_read_file(const char *directory, const char *name, size_t *size, af_error *error) {
    struct stat about;
    const int fd = report_open_file(directory, name, error);
    if (fd < 0)
        return NULL;
    char *bytes = NULL;
    if (fstat(fd, &about) != 0 || !S_ISREG(about.st_mode) || about.st_size > REPORT_MAX_FILE) {
        af_fail(error, AF_INVALID, "%s is not a file of at most %d bytes", name, REPORT_MAX_FILE);
    } else if ((bytes = calloc(about.st_size + 1, 1)) == NULL ||
               read(fd, bytes, about.st_size) != about.st_size) {
        af_fail(error, AF_SYSTEM, "%s: %s", name, strerror(errno));
        free(bytes);
        bytes = NULL;
    } else {
        *size = about.st_size;
    }
    close(fd);
    return bytes;
}

static void add_text(json_object *report, const char *directory) {
    const bool kernel = strcmp(report_text(report, "request"), "kernel") == 0;
    size_t size;
    char *text = report_read_file(directory, kernel ? REPORT_SOURCE : REPORT_STATEMENT, &size,
                                  &(af_error){0});
    if (text == NULL)
        return;
    if (size > REPORT_MAX_SHOWN)
        for (size = REPORT_MAX_SHOWN; size > 0 && (text[size] & 0xc0) == 0x80;)
            size--; /* Not in the middle of a character. */
    json_object_object_add(report, "text", json_object_new_string_len(text, (int)size));
    free(text);
}

json_object *report_open(const char *directory, af_error *error) {
    size_t size;
    char *text = report_read_file(directory, REPORT_INDEX, &size, error);
    if (text == NULL)
        return NULL;
    json_object *report = json_tokener_parse(text);
    free(text);
    const int format = json_object_is_type(report, json_type_object)
                           ? json_object_get_int(json_object_object_get(report, "format"))
                           : 0;
    if (format < 1 || format > REPORT_FORMAT) {
        json_object_put(report);
        if (format < 1)
            af_fail(error, AF_INVALID, REPORT_INDEX " is damaged, or is not a crash report");
        else
            af_fail(error, AF_INVALID, "the report has format %d, and this release reads up to %d",
                    format, REPORT_FORMAT);
        return NULL;
    }
    json_object_object_add(report, "path", json_object_new_string(directory));
    add_text(report, directory);
    return report;
}
