/* bulkhead kernel. Each word after the entry is one parameter, and its form says what it is. */
#include "client/cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_READ = 1 << 20 }; /* Past the daemon's limit. */

static char *read_source(const char *path) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (file == NULL) {
        report_errno(path);
        return NULL;
    }
    char *source = must(calloc(MOST_READ + 1, 1));
    const size_t size = fread(source, 1, MOST_READ, file);
    const bool fine = ferror(file)        ? report_errno(path)
                      : size == MOST_READ ? report("LimitError", "%s: the source is too long", path)
                      : strlen(source) < size
                          ? report("ValueError", "%s: the source must be UTF-8 without NUL", path)
                          : true;
    if (file != stdin)
        fclose(file);
    if (!fine)
        free(source);
    return fine ? source : NULL;
}

/* Reads up to `most` lengths, with x or a comma between. Returns how many, and moves *at on. */
static int read_lengths(const char **at, int64_t *lengths, int most) {
    int count = 0;
    for (const char *next = *at; count < most && isdigit((unsigned char)*next); next = *at + 1) {
        lengths[count++] = strtoll(next, (char **)at, 10);
        if (**at != 'x' && **at != ',')
            break;
    }
    return count;
}

static bool read_option(const char *option, const char *text, uint32_t *out, int most) {
    int64_t lengths[3];
    const char *at = text;
    if (text == NULL)
        return true;
    const int count = read_lengths(&at, lengths, most);
    bool fine = count > 0 && *at == '\0';
    for (int i = 0; i < count; i++)
        fine &= (out[i] = (uint32_t)lengths[i]) == lengths[i];
    return fine || report("ValueError", "%s is %s, not '%s'", option,
                          most > 1 ? "1 to 3 lengths, such as 64,4" : "a number of bytes", text);
}

/* Moves *at past a word and the colon after it, if they are there. */
static bool take(const char **at, const char *word) {
    const size_t size = strlen(word);
    if (strncmp(*at, word, size) != 0 || (*at)[size] != ':')
        return false;
    *at += size + 1;
    return true;
}

static bh_dtype take_dtype(const char **at) {
    for (bh_dtype dtype = BH_BOOL; bh_dtype_name(dtype) != NULL; dtype++)
        if (take(at, bh_dtype_name(dtype)))
            return dtype;
    return 0;
}

static bool bind_output(bh_query *kernel, const char *name, const char *text) {
    int64_t shape[AF_MAX_RANK];
    const char *at = text;
    const bh_dtype dtype = take_dtype(&at);
    const int rank = read_lengths(&at, shape, AF_MAX_RANK);
    if (dtype == 0 || (*at != '\0' && *at != ':'))
        return report("ValueError", "'out:%s' is not like out:float32:3x4 or out:int64:8:NAME",
                      text);
    bh_bind_output(kernel, name, dtype, rank, shape, *at == ':' ? at + 1 : NULL);
    return true;
}

static bool bind_typed(bh_query *kernel, const char *name, bh_dtype dtype, const char *text) {
    const int spare_bits = 64 - 8 * (int)bh_dtype_size(dtype);
    union {
        int64_t integer;
        uint64_t natural;
        float single;
        double real;
    } value;
    char *end = (char *)text;
    bool fits = true;
    errno = 0;
    if (dtype == BH_BOOL) {
        value.integer = strcmp(text, "True") == 0 || strcmp(text, "1") == 0;
        fits = value.integer || strcmp(text, "False") == 0 || strcmp(text, "0") == 0;
        end += strlen(text);
    } else if (dtype <= BH_INT64) {
        value.integer = strtoll(text, &end, 10);
        fits = errno == 0 && value.integer <= INT64_MAX >> spare_bits &&
               value.integer >= -(INT64_MAX >> spare_bits) - 1;
    } else if (dtype <= BH_UINT64) {
        value.natural = strtoull(text, &end, 10);
        fits = errno == 0 && strchr(text, '-') == NULL && value.natural <= UINT64_MAX >> spare_bits;
    } else if (dtype == BH_FLOAT32) {
        value.single = strtof(text, &end);
        fits = errno == 0 || !isinf(value.single);
    } else if (dtype == BH_FLOAT64) {
        value.real = strtod(text, &end);
        fits = errno == 0 || !isinf(value.real);
    } else {
        return report("TypeError",
                      "argument %s: a scalar here is an integer, a bool, a float32 or "
                      "a float64",
                      name);
    }
    if (!fits || end == text || *end != '\0')
        return report("ValueError", "argument %s: '%s' is not a value of %s", name, text,
                      bh_dtype_name(dtype));
    bh_bind_scalar(kernel, name, dtype, &value);
    return true;
}

static bool bind_parameter(bh_query *kernel, char *const *words, int index, void **storage) {
    const char *at = words[index];
    char name[16];
    snprintf(name, sizeof name, "%d", index + 1);
    if (at[0] == '@')
        return bind_file(kernel, name, at + 1, storage);
    if (take(&at, "out"))
        return bind_output(kernel, name, at);
    const bh_dtype dtype = take_dtype(&at);
    if (dtype != 0)
        return bind_typed(kernel, name, dtype, at);
    if (!take(&at, "stored") && (strchr("0123456789+-.[", at[0]) != NULL ||
                                 strcmp(at, "True") == 0 || strcmp(at, "False") == 0))
        return bind_literal(kernel, name, at, storage);
    bh_bind_stored(kernel, name, at);
    return true;
}

bool command_kernel(const invocation *call) {
    uint32_t grid[3] = {1, 1, 1}, block[3] = {1, 1, 1}, shared_size = 0;
    char *source;
    if (!read_option("--grid", call->grid, grid, 3) ||
        !read_option("--block", call->block, block, 3) ||
        !read_option("--shared", call->shared, &shared_size, 1) ||
        (source = read_source(call->words[0])) == NULL)
        return false;
    bh_query *kernel;
    bh_kernel_new(source, call->words[1], &kernel);
    free(source);
    bh_set_launch(kernel, grid, block, shared_size);
    return run_query(call, must(kernel), 2, bind_parameter);
}
