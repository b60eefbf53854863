/* bench-burst SOCKET TEXT FD BURST IDS RESULT_BYTES.
 *
 * For each byte on its input it runs TEXT BURST times, back to back, and then writes a byte. FD is
 * a file shared with the harness, which holds for one burst, in this order: the nanoseconds that
 * each request took, each one's IDS int64 ids, and each one's result. The harness makes the ids and
 * checks the results, as it does for the peers. */
#include <string.h>
#include <sys/mman.h>

#include "tests/bench/client.h"

/* Times all that a caller does for one lookup, from binding its ids to freeing its result. */
static int64_t time_request(bh_conn *conn, bh_query *query, const int64_t *ids, int64_t count,
                            char *output, size_t size) {
    bh_result *result;
    const int64_t start = now_ns();
    bh_bind_array(query, "ids", BH_INT64, 1, &count, ids);
    bh_set_output(query, output, size);
    bh_send(conn, query, &result);
    finish(result, output, size);
    return now_ns() - start;
}

int main(int word_count, char **words) {
    require(word_count == 7, "usage: bench-burst SOCKET TEXT FD BURST IDS RESULT_BYTES");
    const int fd = (int)strtol(words[3], NULL, 10);
    const size_t burst = strtoull(words[4], NULL, 10), count = strtoull(words[5], NULL, 10),
                 size = strtoull(words[6], NULL, 10), ids_size = burst * count * sizeof(int64_t);
    int64_t *times = mmap(NULL, burst * sizeof *times + ids_size + burst * size,
                          PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(times != MAP_FAILED, "cannot map the harness's file");

    bh_conn *conn;
    bh_query *query;
    bh_buffer *in, *out;
    require(bh_connect(words[1], &conn) == BH_OK, "cannot connect");
    require(bh_buffer_new(conn, ids_size, &in) == BH_OK, "no buffer for the ids");
    require(bh_buffer_new(conn, burst * size + 1, &out) == BH_OK, "no buffer for the results");
    bh_query_new(words[2], &query);
    int64_t *ids = bh_buffer_data(in);
    char *results = bh_buffer_data(out);

    for (char byte; read(STDIN_FILENO, &byte, 1) == 1;) {
        memcpy(ids, times + burst, ids_size);
        for (size_t i = 0; i < burst; i++)
            times[i] = time_request(conn, query, ids + i * count, (int64_t)count,
                                    results + i * size, size);
        memcpy((char *)(times + burst) + ids_size, results, burst * size);
        require(write(STDOUT_FILENO, &byte, 1) == 1, "the harness has gone");
    }
    bh_query_free(query);
    bh_buffer_free(in);
    bh_buffer_free(out);
    bh_close(conn);
    return 0;
}
