/* A crash report: a directory of plain files, which docs/crashes.md describes.
 *
 * Every later release must open a report of this format. So keys and files may be added, but none
 * may change its meaning unless the format's number does. */
#ifndef BULKHEAD_FORMATS_REPORT_H
#define BULKHEAD_FORMATS_REPORT_H

#include <json-c/json.h>

#include "formats/formats.h"

enum {
    REPORT_FORMAT = 1,
    REPORT_ID_SIZE = sizeof "20260131-235959-999999", /* UTC, so ids sort by age. */
    REPORT_MAX_FILE = 8 << 20,                        /* Of any but an operand. */
    REPORT_MAX_SHOWN = 64 << 10,
};

#define REPORT_INDEX "report.json"
#define REPORT_STATEMENT "statement.txt"
#define REPORT_SOURCE "kernel.cu"
#define REPORT_TASK "task.txt"
#define REPORT_GENERATED "generated.cu"
#define REPORT_ASSEMBLY "kernel.ptx"
#define REPORT_BINARY "kernel.cubin"

bool report_is_id(const char *text);

/* The index, with "path" and, as "text", the start of the statement or source. The caller frees it
 * with json_object_put. Returns NULL and fills error on failure. */
json_object *report_open(const char *directory, af_error *error);
/* Opens one of its files for reading. Returns -1 and fills error on failure. */
int report_open_file(const char *directory, const char *name, af_error *error);
/* All of one file, with a NUL added, which the caller frees. Or NULL and error. */
char *report_read_file(const char *directory, const char *name, size_t *size, af_error *error);

/* A member that is a string, or else "". */
const char *report_text(json_object *object, const char *key);

#endif
