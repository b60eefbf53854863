/* What a worker sends may be anything, and must never take the supervisor outside its message. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/common/messages.h"

#include <cmocka.h>

static frame_writer writer;
static frame_arena arena;

static int free_all(void **unused) {
    (void)unused;
    frame_writer_free(&writer);
    frame_arena_free(&arena);
    return 0;
}

static frame queued_frame(size_t payload_size) {
    const uint8_t *message = writer.queue.data + FRAME_HEADER_SIZE;
    const size_t size = frame_unsent(&writer) - FRAME_HEADER_SIZE - payload_size;
    return (frame){message, message + size, (uint32_t)size, (uint32_t)payload_size};
}

static frame put_done(void) {
    placed_array results[] = {{{BK_INT64, 2, .shape = {3, 4}}, PLACED_IN_PAYLOAD, 16}};
    name_change changes[] = {
        {CHANGE_DELETED, .variable = 1},
        {CHANGE_CREATED, 2, .created = {results[0].layout, PLACED_IN_MEMORY, 9}}};
    const job_done done = {7,
                           .structure = "(an)",
                           .result_count = 1,
                           .change_count = 2,
                           .results = results,
                           .changes = changes};
    assert_int_equal(report_put(&writer, &(worker_report){REPORT_DONE, .done = done}, "xy", 2, -1),
                     0);
    return queued_frame(2);
}

static void test_a_done_arrives_whole(void **unused) {
    const frame sent = put_done();
    const job_done *done = &report_unpack(&arena, &sent)->done;
    (void)unused;
    assert_int_equal(done->sequence, 7);
    assert_string_equal(done->message, "");
    assert_string_equal(done->structure, "(an)");
    assert_int_equal(done->results[0].layout.shape[1], 4);
    assert_int_equal(done->changes[1].created.at, 9);
    assert_memory_equal(sent.payload, "xy", 2);
}

static void test_a_report_of_the_wrong_length_is_refused(void **unused) {
    frame sent = put_done();
    (void)unused;
    sent.message_size++;
    assert_null(report_unpack(&arena, &sent));
    for (sent.message_size--; sent.message_size-- > 0;)
        assert_null(report_unpack(&arena, &sent));
}

static void test_a_garbled_done_is_refused_or_possible(void **unused) {
    const frame sent = put_done();
    uint8_t *bytes = (uint8_t *)sent.message;
    int refused = 0;
    (void)unused;
    for (size_t bit = 0; bit < 8 * (size_t)sent.message_size; bit++) {
        bytes[bit / 8] ^= 1 << bit % 8;
        const worker_report *report = report_unpack(&arena, &sent);
        bytes[bit / 8] ^= 1 << bit % 8;
        refused += report == NULL;
        if (report == NULL || report->kind != REPORT_DONE)
            continue;
        const job_done *done = &report->done;
        const char *end = (const char *)report + sent.message_size;
        assert_true(strchr(done->structure, '\0') < end);
        assert_true((const char *)(done->changes + done->change_count) <= end);
        assert_in_range(done->results[0].layout.rank, 0, BK_MAX_RANK);
        assert_in_range(done->results[0].layout.dtype, 0, BK_DTYPE_COUNT - 1);
        assert_null(done->changes[1].created.layout.owner);
    }
    assert_int_not_equal(refused, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_a_done_arrives_whole, free_all),
        cmocka_unit_test_teardown(test_a_report_of_the_wrong_length_is_refused, free_all),
        cmocka_unit_test_teardown(test_a_garbled_done_is_refused_or_possible, free_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
