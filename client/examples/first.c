/* Stores a table, looks up two rows, and then asks for one that is not there.
 *
 *     cc first.c $(pkg-config --cflags --libs bulkhead) -o first && ./first */
#include <bulkhead.h>
#include <stdio.h>

int main(void) {
    const float table[3][2] = {{0.0F, 0.5F}, {1.0F, 1.5F}, {2.0F, 2.5F}};
    int64_t ids[] = {2, 0};
    bh_conn *conn;
    bh_query *store, *lookup;
    bh_result *result;

    if (bh_connect(NULL, &conn) != BH_OK) {
        perror("cannot connect to bulkheadd");
        return 1;
    }
    /* A query remembers its own errors, so only the requests need checking. */
    bh_query_new("first = table", &store);
    bh_bind_array(store, "table", BH_FLOAT32, 2, (int64_t[]){3, 2}, table);
    bh_query_new("first[ids]", &lookup);
    bh_bind_array(lookup, "ids", BH_INT64, 1, (int64_t[]){2}, ids);

    bh_status status = bh_run(conn, store, &result);
    if (status == BH_OK) {
        bh_result_free(result);
        status = bh_run(conn, lookup, &result);
    }
    if (status == BH_OK) {
        const float *rows = bh_array_data(bh_result_array(result, 0));
        printf("%g %g\n%g %g\n", rows[0], rows[1], rows[2], rows[3]);
        bh_result_free(result);
        ids[1] = 7; /* The query reads ids afresh each time. */
        status = bh_run(conn, lookup, &result);
    }
    if (status != BH_OK)
        printf("%s: %s\n", bh_result_error_name(result), bh_result_error(result));

    bh_result_free(result);
    bh_query_free(lookup);
    bh_query_free(store);
    bh_close(conn);
    return status == BH_ERR_INDEX ? 0 : 1;
}
