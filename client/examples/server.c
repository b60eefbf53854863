/* A query server on one thread. A caller sends a line of ids, and gets back the sum of those rows
 * of a stored array, or an error.
 *
 *     ./server /tmp/lookup.sock emb &
 *     echo 3 1 4 | nc -NU /tmp/lookup.sock
 *     bulkhead drill
 *
 * It has no code for faults. A lookup that meets one is only slower. Each caller has one request at
 * a time, so its answers are in order, and the callers' requests are pipelined together. */
#include <bulkhead.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_CALLERS = 64, MAX_LINE = 4096 };

typedef struct {
    int fd;            /* -1 if this place is free. */
    bh_result *result; /* While it waits for the daemon. */
    char input[MAX_LINE];
    size_t input_size;
    int64_t ids[MAX_LINE / 2]; /* The library borrows these until result finishes. */
} caller;

static caller callers[MAX_CALLERS];
static bh_conn *conn;
static bh_query *query;

static void hang_up(caller *who) {
    close(who->fd);
    who->fd = -1;
    who->input_size = 0;
}

/* A caller that does not read its answers is dropped, and holds up no other. */
static void reply(caller *who, const char *text, size_t size) {
    if (send(who->fd, text, size, MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)size)
        hang_up(who);
}

static void reply_with_result(caller *who) {
    char *text = NULL;
    size_t size;
    FILE *line = open_memstream(&text, &size);
    const bh_array *sum = bh_result_array(who->result, 0);
    if (line != NULL && sum == NULL)
        fprintf(line, "%s: %s", bh_result_error_name(who->result), bh_result_error(who->result));
    for (size_t i = 0; line != NULL && sum != NULL && i < bh_array_bytes(sum) / sizeof(float); i++)
        fprintf(line, "%s%.9g", i > 0 ? " " : "", ((const float *)bh_array_data(sum))[i]);
    if (line != NULL)
        fputc('\n', line);
    if (line != NULL && fclose(line) == 0)
        reply(who, text, size);
    else
        hang_up(who);
    free(text);
    bh_result_free(who->result);
    who->result = NULL;
}

/* Returns how many ids the line has, or -1 if it has anything else. */
static int64_t parse_ids(const char *line, const char *line_end, int64_t *ids) {
    int64_t count = 0;
    errno = 0;
    for (char *end;; line = end) {
        const int64_t id = strtoll(line, &end, 10);
        if (end == line)
            return errno != ERANGE && line + strspn(line, " \t\r") == line_end ? count : -1;
        ids[count++] = id;
    }
}

/* Works through a caller's complete lines, until one is with the daemon. */
static void serve(caller *who) {
    static const char refusal[] = "ValueError: send integers, separated by spaces\n";
    char *end;
    while (who->result == NULL && (end = memchr(who->input, '\n', who->input_size)) != NULL) {
        *end = '\0';
        const int64_t count = parse_ids(who->input, end, who->ids);
        who->input_size -= (size_t)(end + 1 - who->input);
        memmove(who->input, end + 1, who->input_size);
        if (count < 0) {
            reply(who, refusal, strlen(refusal));
            continue;
        }
        bh_bind_array(query, "ids", BH_INT64, 1, &count, who->ids);
        if (bh_send(conn, query, &who->result) == BH_OK)
            bh_result_set_context(who->result, who);
        else
            reply_with_result(who);
    }
}

static void read_from(caller *who) {
    const ssize_t size = read(who->fd, who->input + who->input_size, MAX_LINE - who->input_size);
    if (size <= 0) { /* It has gone, or its line is too long. */
        hang_up(who);
        return;
    }
    who->input_size += (size_t)size;
    serve(who);
}

static void admit(int listener) {
    const int fd = accept(listener, NULL, NULL);
    for (int i = 0; i < MAX_CALLERS; i++) {
        if (callers[i].fd < 0) {
            callers[i].fd = fd;
            return;
        }
    }
    close(fd);
}

static int listen_on(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    memcpy(address.sun_path, path, strlen(path));
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    const bool ready = fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
                       listen(fd, MAX_CALLERS) == 0;
    return ready ? fd : -1;
}

int main(int count, char **words) {
    if (count != 3) {
        fputs("usage: server SOCKET ARRAY\n", stderr);
        return 2;
    }
    if (bh_connect(NULL, &conn) != BH_OK || bh_fd(conn) < 0) {
        perror("cannot connect to bulkheadd");
        return 1;
    }
    const int listener = listen_on(words[1]);
    if (listener < 0) {
        perror(words[1]);
        return 1;
    }
    bh_query_new("table[ids].sum(axis=0).astype(float32)", &query);
    bh_bind_stored(query, "table", words[2]);
    for (int i = 0; i < MAX_CALLERS; i++)
        callers[i].fd = -1;

    for (;;) {
        struct pollfd fds[2 + MAX_CALLERS] = {{listener, POLLIN, 0}, {bh_fd(conn), POLLIN, 0}};
        for (int i = 0; i < MAX_CALLERS; i++)
            fds[2 + i] = (struct pollfd){callers[i].result == NULL ? callers[i].fd : -1, POLLIN, 0};
        if (poll(fds, 2 + MAX_CALLERS, -1) < 0)
            continue;
        for (int i = 0; i < MAX_CALLERS; i++)
            if (fds[2 + i].revents != 0)
                read_from(&callers[i]);
        if (fds[0].revents != 0)
            admit(listener);
        for (bh_result *done; fds[1].revents != 0 && (done = bh_collect(conn)) != NULL;) {
            caller *who = bh_result_context(done);
            reply_with_result(who);
            serve(who);
        }
    }
}
