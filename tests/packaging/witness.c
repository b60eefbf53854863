/* A client that stays connected while the daemon is killed and restarted: witness read|write.
 *
 * The writer adds 1 to all of two arrays in one request. The reader must always find them equal,
 * and never sees an error. At SIGTERM each exits with 0 if all was well. */
#include <bulkhead.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t stopped;
static bh_conn *conn;

static void on_signal(int number) {
    stopped = number;
}

static _Noreturn void fail(const char *why) {
    fprintf(stderr, "witness: %s\n", why);
    exit(EXIT_FAILURE);
}

static bh_result *run(const char *text) {
    bh_query *query;
    bh_result *result;
    bh_query_new(text, &query);
    bh_run(conn, query, &result);
    bh_query_free(query);
    return result;
}

static int64_t number(const bh_result *result, size_t index) {
    return *(const int64_t *)bh_array_data(bh_result_array(result, index));
}

static int64_t read_count(void) {
    bh_result *result = run("left.min(), left.max(), right.min(), right.max()");
    if (bh_result_status(result) != BH_OK)
        fail(bh_result_error(result));
    const int64_t count = number(result, 0);
    if (number(result, 1) != count || number(result, 2) != count || number(result, 3) != count)
        fail("a write is not whole");
    bh_result_free(result);
    return count;
}

int main(int argc, char **argv) {
    if (argc != 2 || bh_connect(NULL, &conn) != BH_OK)
        fail("it takes read or write, and needs a daemon");
    signal(SIGTERM, on_signal);
    const bool writer = strcmp(argv[1], "write") == 0;
    int64_t count = read_count(), requests = 0, unknown = 0;
    for (; !stopped; requests++, usleep(1000)) {
        bh_result *result = writer ? run("left += 1; right += 1") : NULL;
        const bool acknowledged = writer && bh_result_status(result) == BH_OK;
        if (writer && !acknowledged && bh_result_outcome(result) != BH_OUTCOME_UNKNOWN)
            fail(bh_result_error(result));
        bh_result_free(result);
        const int64_t least = count + acknowledged, most = writer ? count + 1 : INT64_MAX;
        count = read_count();
        if (count < least || count > most)
            fail("a write was lost or repeated");
        unknown += writer && !acknowledged;
    }
    printf("witness: %" PRId64 " %ss, %" PRId64 " of unknown outcome\n", requests, argv[1],
           unknown);
    bh_close(conn);
    return EXIT_SUCCESS;
}
