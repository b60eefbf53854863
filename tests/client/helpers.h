/* What the C API's tests share. They talk to the daemon at $BULKHEAD_SOCKET. */
#ifndef BULKHEAD_TESTS_CLIENT_HELPERS_H
#define BULKHEAD_TESTS_CLIENT_HELPERS_H

#include <bulkhead.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* More int64 elements than one frame holds, and not a whole number of chunks. */
enum { LARGE = 1300003 };

/* A new connection for each test, and a query and a result that are freed after it. */
extern bh_conn *conn;
extern bh_query *query;
extern bh_result *result;

int set_up(void **unused);
int tear_down(void **unused);
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

void prepare(const char *text);                   /* Replaces query. */
void bind_ids(const int64_t *ids, int64_t count); /* As x. */
void expect(bh_status status);                    /* Runs query, and replaces result. */
void execute(const char *text);                   /* prepare, and expect success. */
int64_t *counting(int64_t count);                 /* 0, 1, 2 and so on. The caller frees it. */

/* Checks the values of one of a result's int64 arrays. */
void assert_values(const bh_result *from, size_t index, const int64_t *values, size_t count);
#define ASSERT_RESULT(...)                                                                         \
    assert_values(result, 0, (int64_t[]){__VA_ARGS__},                                             \
                  sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t))

#endif
