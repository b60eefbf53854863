/* libbulkhead against a scripted peer, for what a real daemon never does: stay silent, hang up at a
 * chosen moment, or talk nonsense. The library never blocks, so both ends are on one thread. */
#include <bulkhead.h>
#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include <cmocka.h>

#include "proto/bulkhead.pb-c.h"
#include "proto/frame.h"

static bh_conn *conn;
static bh_query *query;
static bh_result *result;
static int peer;
static frame_reader reader;
static frame_arena arena;

static const Bulkhead__Request *next_request(void) {
    frame in;
    while (frame_next(&reader, &in) != 1)
        assert_true(frame_receive(&reader, peer) > 0);
    const int fd = frame_take_fd(&reader);
    if (fd >= 0)
        close(fd);
    return frame_unpack(&arena, &bulkhead__request__descriptor, &in);
}

/* body is of the given kind. The payload is eight bytes. */
static void reply(uint64_t id, Bulkhead__Reply__KindCase kind, void *body) {
    frame_writer writer = {0};
    Bulkhead__Reply message = BULKHEAD__REPLY__INIT;
    message.id = id;
    message.kind_case = kind;
    message.result = body;
    assert_int_equal(frame_put(&writer, &message.base, "12345678", 8, -1), 0);
    assert_int_equal(frame_send(&writer, peer), 0);
    frame_writer_free(&writer);
}

static void refuse(uint64_t id, Bulkhead__Error__Code code, char *message) {
    Bulkhead__Error error = BULKHEAD__ERROR__INIT;
    error.code = code;
    error.message = message;
    reply(id, BULKHEAD__REPLY__KIND_ERROR, &error);
}

static int set_up(void **unused) {
    (void)unused;
    char directory[] = "/tmp/bulkhead-test-XXXXXX";
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", mkdtemp(directory));
    assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(listener, 1), 0);
    assert_int_equal(bh_connect(address.sun_path, &conn), BH_OK);
    peer = accept(listener, NULL, NULL);
    close(listener);
    unlink(address.sun_path);
    rmdir(directory);

    Bulkhead__Welcome welcome = BULKHEAD__WELCOME__INIT;
    welcome.max_payload_size = FRAME_MAX_PAYLOAD;
    welcome.max_in_flight = 3;
    reply(next_request()->id, BULKHEAD__REPLY__KIND_WELCOME, &welcome);
    assert_null(bh_collect(conn));
    return bh_query_new("x", &query);
}

static int tear_down(void **unused) {
    (void)unused;
    bh_result_free(result);
    result = NULL;
    bh_query_free(query);
    bh_close(conn);
    close(peer);
    frame_reader_free(&reader);
    frame_arena_free(&arena);
    return 0;
}

static void ignore(int caught) {
    (void)caught;
}

static void test_a_wait_ends_at_its_timeout_or_a_signal(void **unused) {
    (void)unused;
    bh_set_timeout(query, 1234);
    bh_set_spin(conn, 500);
    bh_send(conn, query, &result);
    assert_int_equal(bh_wait(result, 0), BH_PENDING);
    assert_int_equal(bh_wait(result, 5), BH_PENDING);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    assert_int_equal(bh_wait(result, -1), BH_PENDING);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);

    const Bulkhead__Request *asked = next_request();
    assert_int_equal(asked->query->timeout_us, 1234);
    reply(asked->id, BULKHEAD__REPLY__KIND__NOT_SET, NULL);
    assert_int_equal(bh_wait(result, -1), BH_OK);
}

static void test_a_hangup_tells_sent_from_unsent(void **unused) {
    (void)unused;
    bh_result *sent[3]; /* The peer's limit lets two through. */
    for (int i = 0; i < 3; i++)
        bh_send(conn, query, &sent[i]);
    const int fd = bh_fd(conn);
    shutdown(peer, SHUT_RDWR);
    for (int i = 0; i < 3; i++) {
        assert_int_equal(bh_wait(sent[i], -1), BH_ERR_CONNECTION);
        assert_int_equal(bh_result_outcome(sent[i]), i < 2 ? BH_OUTCOME_UNKNOWN : BH_NOT_APPLIED);
        bh_result_free(sent[i]);
    }
    assert_int_equal(bh_send(conn, query, &result), BH_ERR_CONNECTION);
    assert_int_equal(bh_fd(conn), fd);
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0), 0);
}

static void test_last_words_are_read_when_a_write_fails(void **unused) {
    (void)unused;
    refuse(0, BULKHEAD__ERROR__CODE__LIMIT, "too many connections");
    shutdown(peer, SHUT_RDWR);
    assert_int_equal(bh_run(conn, query, &result), BH_ERR_LIMIT); /* And no SIGPIPE. */
    assert_string_equal(bh_result_error(result), "too many connections");
}

static void test_a_refused_buffer_is_offered_again(void **unused) {
    (void)unused;
    bh_buffer *buffer;
    assert_int_equal(bh_buffer_new(conn, 1, &buffer), BH_OK);
    bh_set_output(query, bh_buffer_data(buffer), 16);
    for (int i = 0; i < 2; i++) {
        bh_result_free(result);
        bh_send(conn, query, &result);
        const Bulkhead__Request *asked = next_request();
        assert_int_equal(asked->kind_case, BULKHEAD__REQUEST__KIND_SHARE);
        refuse(asked->id, BULKHEAD__ERROR__CODE__LIMIT, "too much is pinned");
        assert_int_equal(bh_wait(result, -1), BH_ERR_LIMIT);
        assert_int_equal(bh_result_outcome(result), BH_NOT_APPLIED);
    }
    bh_buffer_free(buffer);
}

static void answer(uint64_t id, char *structure, int dtype, uint64_t length, int place) {
    Bulkhead__Range range = BULKHEAD__RANGE__INIT;
    Bulkhead__Array array = BULKHEAD__ARRAY__INIT, *arrays = &array;
    Bulkhead__Result body = BULKHEAD__RESULT__INIT;
    array.dtype = (Bulkhead__Dtype)dtype;
    array.n_shape = body.n_arrays = 1;
    array.shape = &length;
    array.place_case = (Bulkhead__Array__PlaceCase)place;
    if (place == BULKHEAD__ARRAY__PLACE_SHARED)
        array.shared = &range;
    body.arrays = &arrays;
    body.structure = structure;
    reply(id, BULKHEAD__REPLY__KIND_RESULT, &body);
}

static void test_an_abandoned_result_is_released_unfetched(void **unused) {
    (void)unused;
    bh_result *abandoned;
    bh_send(conn, query, &abandoned);
    bh_result_free(abandoned);
    answer(next_request()->id, "a", BH_INT8, 100, BULKHEAD__ARRAY__PLACE_HANDLE);
    assert_null(bh_collect(conn));
    assert_int_equal(next_request()->kind_case, BULKHEAD__REQUEST__KIND_RELEASE);
}

static void test_nonsense_ends_the_connection(void **unused) {
    enum { PAYLOAD = BULKHEAD__ARRAY__PLACE_PAYLOAD_OFFSET };
    static const struct {
        const char *name;
        char *structure;
        uint64_t length;
        int id_error, dtype, place;
        bh_status status;
    } rows[] = {
        {"a sound reply", "(an())", 8, 0, BH_INT8, PAYLOAD, BH_OK},
        {"an id that was never sent", "a", 8, 1, BH_INT8, PAYLOAD, BH_ERR_PROTOCOL},
        {"more than the payload", "a", 9, 0, BH_INT8, PAYLOAD, BH_ERR_PROTOCOL},
        {"a size that overflows", "a", 1ULL << 61, 0, BH_INT64, PAYLOAD, BH_ERR_PROTOCOL},
        {"an unknown dtype", "a", 8, 0, 77, PAYLOAD, BH_ERR_PROTOCOL},
        {"no place", "a", 8, 0, BH_INT8, 0, BH_ERR_PROTOCOL},
        {"no such buffer", "a", 8, 0, BH_INT8, BULKHEAD__ARRAY__PLACE_SHARED, BH_ERR_PROTOCOL},
        {"a short chunk", "a", 9, 0, BH_INT8, BULKHEAD__ARRAY__PLACE_HANDLE, BH_ERR_PROTOCOL},
        {"too few arrays", "(aa)", 8, 0, BH_INT8, PAYLOAD, BH_ERR_PROTOCOL},
        {"an open tuple", "(a", 8, 0, BH_INT8, PAYLOAD, BH_ERR_PROTOCOL},
    };
    for (size_t i = 0; i < sizeof rows / sizeof rows[0]; i++) {
        set_up(unused);
        bh_send(conn, query, &result);
        answer(next_request()->id + rows[i].id_error, rows[i].structure, rows[i].dtype,
               rows[i].length, rows[i].place);
        if (bh_wait(result, 0) == BH_PENDING)
            reply(next_request()->id, BULKHEAD__REPLY__KIND__NOT_SET, NULL);
        if (bh_wait(result, 0) != rows[i].status)
            fail_msg("%s", rows[i].name);
        tear_down(unused);
    }
}

static void test_default_socket(void **unused) {
    (void)unused;
    char directory[] = "/tmp/bulkhead-test-XXXXXX", users[64], path[64];
    snprintf(users, sizeof users, "%s/bulkhead.sock", mkdtemp(directory));
    setenv("XDG_RUNTIME_DIR", directory, 1);
    setenv("BULKHEAD_SOCKET", "", 1);
    bh_default_socket(path, sizeof path);
    assert_string_equal(path, "/run/bulkhead.sock");
    assert_int_equal(symlink(directory, users), 0);
    bh_default_socket(path, sizeof path);
    assert_string_equal(path, users);
    setenv("BULKHEAD_SOCKET", "chosen", 1);
    assert_int_equal(bh_default_socket(path, 4), strlen("chosen"));
    assert_string_equal(path, "cho");
    unlink(users);
    rmdir(directory);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_a_wait_ends_at_its_timeout_or_a_signal),
        TEST(test_a_hangup_tells_sent_from_unsent),
        TEST(test_last_words_are_read_when_a_write_fails),
        TEST(test_a_refused_buffer_is_offered_again),
        TEST(test_an_abandoned_result_is_released_unfetched),
        cmocka_unit_test(test_nonsense_ends_the_connection),
        cmocka_unit_test(test_default_socket),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
