/* Framing, over a real socket pair. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "proto/bulkhead.pb-c.h"
#include "proto/frame.h"

#include <cmocka.h>

static int ends[2];
static frame_writer writer;
static frame_reader reader;
static frame_arena arena;

static int open_pair(void **unused) {
    (void)unused;
    return socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
}

static int close_pair(void **unused) {
    (void)unused;
    frame_writer_free(&writer);
    frame_reader_free(&reader);
    frame_arena_free(&arena);
    close(ends[0]);
    close(ends[1]);
    return 0;
}

static int put(uint64_t id, const void *payload, size_t size, int fd) {
    Bulkhead__Request request = BULKHEAD__REQUEST__INIT;
    request.id = id;
    return frame_put(&writer, &request.base, payload, size, fd);
}

/* Moves bytes until a frame or a failure comes out. */
static int pump(frame *out) {
    int rc;
    while ((rc = frame_next(&reader, out)) == 0) {
        frame_send(&writer, ends[0]);
        assert_true(frame_receive(&reader, ends[1]) > 0);
    }
    return rc;
}

static uint64_t id_of(const frame *from) {
    const Bulkhead__Request *request = frame_unpack(&arena, &bulkhead__request__descriptor, from);
    return request != NULL ? request->id : 0;
}

static void test_frames_of_every_size_arrive_whole_and_in_order(void **unused) {
    static const size_t sizes[] = {0, 1, 16374, FRAME_MAX_PAYLOAD, 3, 70000, 0, FRAME_MAX_PAYLOAD};
    static uint8_t bytes[FRAME_MAX_PAYLOAD + 8];
    (void)unused;
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(i * 2654435761U >> 13);
    for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; i++)
        assert_int_equal(put(i + 1, bytes + i, sizes[i], -1), 0);
    assert_int_equal(frame_send(&writer, ends[0]), -EAGAIN);
    for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; i++) {
        frame got;
        assert_int_equal(pump(&got), 1);
        assert_int_equal(id_of(&got), i + 1);
        assert_int_equal(got.payload_size, sizes[i]);
        assert_true(memcmp(got.payload, bytes + i, sizes[i]) == 0);
        frame_reader_trim(&reader);
        frame_writer_trim(&writer);
    }
    assert_int_equal(frame_unsent(&writer) + frame_unread(&reader), 0);
}

static void test_pipelined_frames_take_one_read(void **unused) {
    (void)unused;
    for (uint64_t id = 1; id <= 100; id++)
        put(id, "payload", 7, -1);
    const size_t size = frame_unsent(&writer);
    assert_int_equal(frame_send(&writer, ends[0]), 0);
    assert_int_equal(frame_receive(&reader, ends[1]), size);
    assert_int_equal(frame_receive(&reader, ends[1]), -EAGAIN);
}

static void test_each_fd_reaches_its_own_frame(void **unused) {
    (void)unused;
    for (int id = 1; id <= 60; id++) {
        const int fd = id % 3 != 0 ? memfd_create("test", 0) : -1;
        assert_true(fd < 0 || ftruncate(fd, id) == 0);
        assert_int_equal(put((uint64_t)id, NULL, 0, fd), 0);
        close(fd);
    }
    for (int id = 1; id <= 60; id++) {
        frame got;
        assert_int_equal(pump(&got), 1);
        if (id % 3 == 0)
            continue;
        const int fd = frame_take_fd(&reader);
        assert_int_equal(lseek(fd, 0, SEEK_END), id);
        assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
        assert_int_equal(frame_take_fd(&reader), -1);
        close(fd);
    }
}

static void test_an_fd_that_nobody_takes_is_an_error(void **unused) {
    frame got;
    (void)unused;
    put(1, NULL, 0, ends[0]);
    put(2, NULL, 0, -1);
    assert_int_equal(pump(&got), 1);
    assert_int_equal(pump(&got), 1);
    assert_int_equal(pump(&got), -EBADF);
}

static void test_limits_hold_on_both_sides(void **unused) {
    const uint32_t header[] = {FRAME_MAX_MESSAGE + 1, 0};
    frame got;
    (void)unused;
    assert_int_equal(put(1, header, FRAME_MAX_PAYLOAD + 1, -1), -EMSGSIZE);
    assert_int_equal(frame_unsent(&writer), 0);
    assert_int_equal(write(ends[0], header, sizeof header), sizeof header);
    assert_int_equal(pump(&got), -EMSGSIZE);
}

static void test_a_closed_peer_raises_no_signal(void **unused) {
    (void)unused;
    shutdown(ends[1], SHUT_RDWR);
    put(1, NULL, 0, -1);
    assert_int_equal(frame_send(&writer, ends[0]), -EPIPE);
    assert_int_equal(frame_receive(&reader, ends[0]), 0);
}

enum { PAIR_SIZE = 4096, CAPACITY = PAIR_SIZE / 2 - sizeof(mailbox_header) };

static void use_mailbox(void) {
    static void *pair;
    if (pair == NULL)
        pair = mmap(NULL, PAIR_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    writer.mailbox = mailbox_in(memset(pair, 0, PAIR_SIZE), PAIR_SIZE, MAILBOX_REPLIES);
    frame_use_mailbox(&reader, writer.mailbox);
}

/* Sends a frame, and returns whether the socket was spared. */
static bool mailed(uint64_t id, size_t size, int fd) {
    static const uint8_t zeros[CAPACITY];
    int before, after;
    ioctl(ends[1], FIONREAD, &before);
    assert_int_equal(put(id, zeros, size, fd), 0);
    assert_int_equal(frame_send(&writer, ends[0]), 0);
    ioctl(ends[1], FIONREAD, &after);
    return after == before;
}

static void expect(uint64_t id) {
    frame got;
    assert_int_equal(pump(&got), 1);
    assert_int_equal(id_of(&got), id);
}

static void test_a_mailbox_is_used_only_when_it_keeps_the_order(void **unused) {
    (void)unused;
    use_mailbox();
    assert_false(mailed(1, 0, -1)); /* It is shut. */
    assert_true(frame_is_due(&reader));
    assert_false(mailed(2, 0, -1)); /* It would pass the first. */
    expect(1);
    expect(2);
    assert_false(frame_is_due(&reader));
    assert_true(mailed(3, CAPACITY / 3, -1));
    assert_true(mailed(4, CAPACITY / 3, -1));
    assert_false(mailed(5, CAPACITY / 3, -1)); /* It is full. */
    assert_false(mailed(6, 0, -1));
    for (uint64_t id = 3; id <= 6; id++)
        expect(id);
    assert_false(frame_has_mail(&reader, true));
    assert_false(mailed(7, 0, ends[0]));
    expect(7);
    assert_int_equal(close(frame_take_fd(&reader)), 0);
}

static void test_a_reader_that_polls_leaves_it_open_until_it_has_read_all(void **unused) {
    (void)unused;
    use_mailbox();
    reader.polls = true;
    assert_false(mailed(1, 0, -1));
    expect(1);
    for (uint64_t id = 2; id < 10; id++) {
        assert_true(mailed(id, CAPACITY / 3, -1));
        expect(id);
    }
    assert_int_equal(frame_receive(&reader, ends[1]), -EAGAIN);
    assert_false(mailed(10, 0, -1));
}

enum { RACES = 20000 };

static void dawdle(unsigned *seed) {
    for (volatile int turns = rand_r(seed) % 2000; turns > 0; turns--)
        continue;
    if (rand_r(seed) % 4 == 0)
        sched_yield();
}

static _Noreturn void race_to_write(void) {
    unsigned seed = 1;
    for (uint64_t id = 1; id <= RACES; id++) {
        put(id, &id, sizeof id, -1);
        while (frame_send(&writer, ends[0]) == -EAGAIN)
            sched_yield();
        dawdle(&seed);
    }
    _exit(0);
}

static void test_a_reader_that_polls_and_sleeps_by_turns_misses_nothing(void **unused) {
    unsigned seed = 2;
    int by_mail = 0;
    (void)unused;
    use_mailbox();
    const pid_t child = fork();
    if (child == 0)
        race_to_write();
    for (uint64_t id = 1; id <= RACES;) {
        frame got;
        reader.polls = rand_r(&seed) % 2 == 0;
        frame_has_mail(&reader, true);
        dawdle(&seed);
        by_mail += frame_has_mail(&reader, true);
        if (frame_receive(&reader, ends[1]) == -EAGAIN)
            assert_int_equal(poll(&(struct pollfd){.fd = ends[1], .events = POLLIN}, 1, 60000), 1);
        for (; frame_next(&reader, &got) == 1; id++) {
            assert_int_equal(id_of(&got), id);
            assert_memory_equal(got.payload, &id, sizeof id);
        }
    }
    assert_int_equal(waitpid(child, NULL, 0), child);
    assert_int_not_equal(by_mail, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_frames_of_every_size_arrive_whole_and_in_order),
        TEST(test_pipelined_frames_take_one_read),
        TEST(test_each_fd_reaches_its_own_frame),
        TEST(test_an_fd_that_nobody_takes_is_an_error),
        TEST(test_limits_hold_on_both_sides),
        TEST(test_a_closed_peer_raises_no_signal),
        TEST(test_a_mailbox_is_used_only_when_it_keeps_the_order),
        TEST(test_a_reader_that_polls_leaves_it_open_until_it_has_read_all),
        TEST(test_a_reader_that_polls_and_sleeps_by_turns_misses_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
