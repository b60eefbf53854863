#include "tests/client/helpers.h"

#include <stdlib.h>

bh_conn *conn;
bh_query *query;
bh_result *result;

int set_up(void **unused) {
    (void)unused;
    return getenv("BULKHEAD_SOCKET") == NULL || bh_connect(NULL, &conn) != BH_OK;
}

int tear_down(void **unused) {
    (void)unused;
    bh_close(conn);
    bh_query_free(query);
    bh_result_free(result);
    conn = NULL;
    query = NULL;
    result = NULL;
    return 0;
}

void prepare(const char *text) {
    bh_query_free(query);
    assert_int_equal(bh_query_new(text, &query), BH_OK);
}

void bind_ids(const int64_t *ids, int64_t count) {
    assert_int_equal(bh_bind_array(query, "x", BH_INT64, 1, &count, ids), BH_OK);
}

void expect(bh_status status) {
    bh_result_free(result);
    if (bh_run(conn, query, &result) != status)
        fail_msg("expected %s, got %s: %s", bh_status_name(status),
                 bh_status_name(bh_result_status(result)), bh_result_error(result));
}

void execute(const char *text) {
    prepare(text);
    expect(BH_OK);
}

int64_t *counting(int64_t count) {
    int64_t *values = malloc((size_t)count * sizeof *values);
    if (values == NULL)
        abort();
    for (int64_t i = 0; i < count; i++)
        values[i] = i;
    return values;
}

void assert_values(const bh_result *from, size_t index, const int64_t *values, size_t count) {
    const bh_array *array = bh_result_array(from, index);
    if (array == NULL)
        fail_msg("no array %zu: %s", index, bh_result_error(from));
    assert_int_equal(bh_array_dtype(array), BH_INT64);
    assert_int_equal(bh_array_bytes(array), count * sizeof *values);
    assert_int_equal((uintptr_t)bh_array_data(array) % 16, 0);
    assert_memory_equal(bh_array_data(array), values, count * sizeof *values);
}
