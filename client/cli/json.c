/* Results as JSON, exactly and in full. It is written as it goes rather than built with json-c,
 * whose tree would take many times the memory of the arrays. No text in it comes from a user. */
#include "client/cli/cli.h"

#include <inttypes.h>
#include <math.h>

/* Every float is printed as the float64 that it equals. JSON has no numbers that are not finite. */
static void print_real(double value) {
    char text[SIZE_TEXT_SIZE];
    real_text(text, value, BH_FLOAT64);
    printf(isfinite(value) ? "%s" : "\"%s\"", text);
}

static void print_element(number value) {
    char text[SIZE_TEXT_SIZE];
    if (value.kind == BOOLEAN) {
        fputs(value.integer ? "true" : "false", stdout);
    } else if (value.kind == REAL) {
        print_real(value.parts[0]);
    } else if (value.kind == COMPLEX) {
        putchar('[');
        print_real(value.parts[0]);
        fputs(", ", stdout);
        print_real(value.parts[1]);
        putchar(']');
    } else {
        integer_text(text, &value);
        fputs(text, stdout);
    }
}

static void print_axis(const bh_array *array, int axis, int64_t *next) {
    if (axis == bh_array_rank(array)) {
        print_element(element_at(array, (*next)++));
        return;
    }
    putchar('[');
    for (int64_t i = 0; i < bh_array_shape(array)[axis] && !interrupted; i++) {
        fputs(i > 0 ? ", " : "", stdout);
        print_axis(array, axis + 1, next);
    }
    if (!interrupted) /* What was cut short must not parse. */
        putchar(']');
}

static void print_array(const bh_array *array) {
    printf("{\"dtype\": \"%s\", \"shape\": [", bh_dtype_name(bh_array_dtype(array)));
    for (int d = 0; d < bh_array_rank(array); d++)
        printf("%s%" PRId64, d > 0 ? ", " : "", bh_array_shape(array)[d]);
    fputs("], \"data\": ", stdout);
    print_axis(array, 0, &(int64_t){0});
    putchar('}');
}

void print_result_json(const bh_result *result) {
    const char *structure = bh_result_structure(result);
    size_t next = 0;
    for (const char *c = structure; *c != '\0'; c++) {
        if (c > structure && c[-1] != '(' && *c != ')')
            fputs(", ", stdout);
        if (*c == 'a')
            print_array(bh_result_array(result, next++));
        else
            fputs(*c == '(' ? "[" : *c == ')' ? "]" : "null", stdout);
    }
    puts(*structure == '\0' ? "null" : "");
}
