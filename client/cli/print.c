/* Results as NumPy's repr shows them, with its default print options.
 *
 * An array is walked three times, over only the elements that will be shown: for their range, which
 * chooses the notation; for their widths; and to print them. */
#include "client/cli/cli.h"

#include <math.h>
#include <string.h>

enum { LINE_WIDTH = 75, THRESHOLD = 1000, EDGE_ITEMS = 3, PRECISION = 8, WORD_SIZE = 128 };
static const char PREFIX[] = "array(";

/* How the real parts, or the imaginary ones, line up. */
typedef struct {
    double least, most; /* Of the finite magnitudes that are not zero. */
    bool scientific, imaginary;
    int whole, decimals, exponent; /* The most characters in each. */
    int special;                   /* The longest of nan, inf and -inf. */
} float_style;

typedef struct {
    const bh_array *array;
    bh_dtype dtype;
    bool shortened;
    int width; /* Of integers. */
    float_style parts[2];
    int column;
} printer;

/* The position on an axis that is shown after i. */
static int64_t next_shown(const printer *to, int64_t i, int64_t length) {
    const bool skips = to->shortened && length > 2 * EDGE_ITEMS && i == EDGE_ITEMS - 1;
    return skips ? length - EDGE_ITEMS : i + 1;
}

static void visit(printer *to, int axis, int64_t index, void (*look)(printer *, const number *)) {
    if (axis == bh_array_rank(to->array)) {
        const number value = element_at(to->array, index);
        look(to, &value);
        return;
    }
    const int64_t length = bh_array_shape(to->array)[axis];
    for (int64_t i = 0; i < length; i = next_shown(to, i, length))
        visit(to, axis + 1, index * length + i, look);
}

static int part_count(const number *value) {
    return value->kind == COMPLEX ? 2 : value->kind == REAL;
}

static void widen(int *width, size_t size) {
    *width = (int)size > *width ? (int)size : *width;
}

static void note_range(printer *to, const number *value) {
    for (int p = 0; p < 2; p++) { /* A part that it lacks is zero. */
        const double size = fabs(value->parts[p]);
        if (isfinite(size) && size > 0) {
            to->parts[p].least = fmin(to->parts[p].least, size);
            to->parts[p].most = fmax(to->parts[p].most, size);
        }
    }
}

static bool needs_exponents(const float_style *style, bh_dtype dtype) {
    const double too_large = dtype == BH_FLOAT64 || dtype == BH_COMPLEX128  ? 1e8
                             : dtype == BH_FLOAT32 || dtype == BH_COMPLEX64 ? 1e6
                                                                            : 1e3;
    return style->most >= too_large || style->least < round_to_dtype(1e-4, dtype) ||
           round_to_dtype(style->most / style->least, dtype) > 1000;
}

/* Writes a finite value, with its point, and with this many decimals or else the fewest. */
static void float_text(char text[WORD_SIZE], const printer *to, const float_style *style,
                       double value, int decimals) {
    const bool fewest = decimals < 0;
    const decimal brief = shortest_decimal(value, to->dtype);
    const int needed = brief.digits - 1 - (style->scientific ? 0 : brief.exponent);
    if (fewest)
        decimals = needed < 0 ? 0 : needed > PRECISION ? PRECISION : needed;
    if (decimals == needed)
        value = brief.value;
    const bool plus = style->imaginary && !signbit(value);
    snprintf(text, WORD_SIZE, style->scientific ? "%s%#.*e" : "%s%#.*f", plus ? "+" : "", decimals,
             value);
    char *end = strchrnul(text, 'e'), *last = end;
    while (fewest && last[-1] == '0')
        last--;
    memmove(last, end, strlen(end) + 1);
}

static const char *special_text(const float_style *style, double value) {
    if (isnan(value))
        return style->imaginary ? "+nan" : "nan";
    return value < 0 ? "-inf" : style->imaginary ? "+inf" : "inf";
}

static void note_widths(printer *to, const number *value) {
    char text[WORD_SIZE];
    if (part_count(value) == 0) {
        integer_text(text, value);
        widen(&to->width, strlen(text));
    }
    for (int p = 0; p < part_count(value); p++) {
        float_style *style = &to->parts[p];
        if (!isfinite(value->parts[p])) {
            widen(&style->special, strlen(special_text(style, value->parts[p])));
            continue;
        }
        float_text(text, to, style, value->parts[p], -1);
        const size_t point = strcspn(text, "."), exponent = strcspn(text, "e");
        widen(&style->whole, point);
        widen(&style->decimals, exponent - point - 1);
        widen(&style->exponent, strlen(text) - exponent);
    }
}

/* Writes one part of an element, padded to line up with the others. Returns its end. */
static char *part_text(char *word, const printer *to, const float_style *style, double value) {
    const int right = 1 + style->decimals + style->exponent;
    const int whole = style->special - right > style->whole ? style->special - right : style->whole;
    const char *unit = style->imaginary ? "j" : "";
    char text[WORD_SIZE];
    if (!isfinite(value))
        return word + sprintf(word, "%*s%s", whole + right, special_text(style, value), unit);
    float_text(text, to, style, value, style->scientific ? style->decimals : -1);
    const int point = (int)strcspn(text, ".");
    char *exponent = strchr(text, 'e');
    if (exponent != NULL && (int)strlen(exponent) < style->exponent) { /* e+08 beside e+100. */
        memmove(exponent + 3, exponent + 2, strlen(exponent + 2) + 1);
        exponent[2] = '0';
    }
    return word + sprintf(word, "%*s%s%s%*s", whole - point, "", text, unit,
                          right - ((int)strlen(text) - point), "");
}

static void element_text(char word[2 * WORD_SIZE], const printer *to, int64_t index) {
    const number value = element_at(to->array, index);
    char text[SIZE_TEXT_SIZE];
    if (value.kind == BOOLEAN) {
        stpcpy(word, value.integer ? " True" : "False");
    } else if (part_count(&value) == 0) {
        integer_text(text, &value);
        sprintf(word, "%*s", to->width, text);
    }
    for (int p = 0; p < part_count(&value); p++)
        word = part_text(word, to, &to->parts[p], value.parts[p]);
}

/* Starts the next item of a list, on a new line if it is a row or does not fit. */
static void separate(printer *to, int axis, size_t size) {
    const int below = bh_array_rank(to->array) - 1 - axis;
    if (below == 0 && to->column + 2 + (int)size <= LINE_WIDTH - 2 - axis) {
        to->column += printf(", ");
        return;
    }
    fputs(",\n", stdout);
    for (int i = 1; i < below; i++)
        putchar('\n');
    to->column = printf("%*s", (int)strlen(PREFIX) + axis + 1, "");
}

static void print_axis(printer *to, int axis, int64_t index) {
    const int64_t length = bh_array_shape(to->array)[axis];
    const bool last = axis + 1 == bh_array_rank(to->array);
    to->column += printf("[");
    for (int64_t i = 0, before = -1; i < length && !interrupted;
         before = i, i = next_shown(to, i, length)) {
        char word[2 * WORD_SIZE] = "";
        if (i > before + 1) {
            separate(to, axis, strlen("..."));
            to->column += printf("...");
        }
        if (last)
            element_text(word, to, index * length + i);
        if (i > 0)
            separate(to, axis, strlen(word));
        to->column += printf("%s", word);
        if (!last)
            print_axis(to, axis + 1, index * length + i);
    }
    to->column += printf("]");
}

static void print_scalar(const bh_array *array) {
    const number value = element_at(array, 0);
    char text[SIZE_TEXT_SIZE];
    if (value.kind == BOOLEAN) {
        fputs(value.integer ? "True" : "False", stdout);
    } else if (part_count(&value) == 0) {
        integer_text(text, &value);
        fputs(text, stdout);
    }
    for (int p = 0; p < part_count(&value); p++) {
        real_text(text, value.parts[p], bh_array_dtype(array));
        printf("%s%s%s", p == 1 && text[0] != '-' ? "+" : "", text, p == 1 ? "j" : "");
    }
}

/* Ends an array with whatever its elements do not show of its shape and dtype. */
static void print_extras(const printer *to, bool empty) {
    char shape[SHAPE_TEXT_SIZE], extras[SHAPE_TEXT_SIZE + WORD_SIZE] = "", *at = extras;
    const int rank = bh_array_rank(to->array);
    if (to->shortened || (empty && rank > 1))
        at += sprintf(at, ", shape=%s", shape_text(shape, rank, bh_array_shape(to->array)));
    if (empty || (to->dtype != BH_BOOL && to->dtype != BH_INT64 && to->dtype != BH_FLOAT64 &&
                  to->dtype != BH_COMPLEX128))
        at += sprintf(at, ", dtype=%s", bh_dtype_name(to->dtype));
    if (at > extras && to->column + (at - extras) + 1 > LINE_WIDTH)
        printf(",\n%*s%s)", (int)strlen(PREFIX), "", extras + strlen(", "));
    else
        printf("%s)", extras);
}

static void print_array(const bh_array *array) {
    printer to = {.array = array,
                  .dtype = bh_array_dtype(array),
                  .parts = {{.least = INFINITY}, {.least = INFINITY, .imaginary = true}}};
    const size_t count = bh_array_bytes(array) / bh_dtype_size(to.dtype);
    to.shortened = count > THRESHOLD;
    to.column = printf("%s%s", PREFIX, count == 0 ? "[]" : "");
    if (count > 0) {
        visit(&to, 0, 0, note_range);
        for (int p = 0; p < 2; p++)
            to.parts[p].scientific = needs_exponents(&to.parts[p], to.dtype);
        visit(&to, 0, 0, note_widths);
        print_axis(&to, 0, 0);
    }
    print_extras(&to, count == 0);
}

void print_result(const bh_result *result) {
    const char *structure = bh_result_structure(result);
    size_t next = 0;
    bool only_scalars = true;
    for (size_t i = 0; i < bh_result_count(result); i++)
        only_scalars &= bh_array_rank(bh_result_array(result, i)) == 0;
    for (const char *c = structure; *c != '\0'; c++) {
        const bh_array *array = *c == 'a' ? bh_result_array(result, next++) : NULL;
        if (c > structure && c[-1] != '(' && *c != ')')
            fputs(only_scalars ? ", " : ",\n", stdout);
        if (*c == ')' && c - structure >= 2 && c[-2] == '(' && strchr("an", c[-1]) != NULL)
            putchar(','); /* A tuple of one. */
        if (array == NULL)
            fputs(*c == 'n' ? "None" : *c == '(' ? "(" : ")", stdout);
        else if (bh_array_rank(array) == 0)
            print_scalar(array);
        else
            print_array(array);
    }
    if (*structure != '\0')
        putchar('\n');
}
