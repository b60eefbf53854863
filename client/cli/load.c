/* bulkhead load: streams files into the daemon through one small shared buffer.
 *
 * The file is read into one half of the buffer while the daemon copies the other. An array is
 * stored only after its last byte has been read and checked. A file of several arrays with
 * checksums is checked whole first, so that damage to its last does not leave its first replaced.
 */
#include "client/cli/cli.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { PIECE_SIZE = 4 << 20, BAR_WIDTH = 30 };
static const double REDRAW_SECONDS = 0.1;

typedef struct {
    array_file file;
    bh_conn *conn;
    uint8_t *pieces; /* Two of them. */
    const char *activity;
    uint64_t done, total;
    double drawn_at;
    bool terminal, drawn;
} loader;

static void start_progress(loader *load, const char *activity) {
    load->activity = activity;
    load->done = load->total = 0;
    load->drawn_at = seconds_now();
    for (size_t i = 0; i < af_count(load->file.reader); i++)
        load->total += af_entry(load->file.reader, i)->bytes;
}

static void show_progress(loader *load, size_t more) {
    char done[SIZE_TEXT_SIZE], total[SIZE_TEXT_SIZE];
    load->done += more;
    if (!load->terminal || seconds_now() - load->drawn_at < REDRAW_SECONDS)
        return;
    const double share = (double)load->done / (double)load->total;
    fprintf(stderr, "\r%s [", load->activity);
    for (int i = 0; i < BAR_WIDTH; i++)
        fputc(i < share * BAR_WIDTH ? '#' : ' ', stderr);
    fprintf(stderr, "] %3d%%  %s of %s\033[K", (int)(100 * share), size_text(done, load->done),
            size_text(total, load->total));
    load->drawn_at = seconds_now();
    load->drawn = true;
}

static void clear_progress(loader *load) {
    if (load->drawn)
        fputs("\r\033[K", stderr);
    load->drawn = false;
}

/* Waits for a request, if there is one, and frees it. */
static bool finish(loader *load, bh_result **result) {
    if (*result == NULL)
        return true;
    if (bh_wait(*result, 1000) != BH_OK)
        clear_progress(load);
    const bool succeeded = succeed(*result);
    bh_result_free(*result);
    *result = NULL;
    return succeeded;
}

/* Reads an array to its end, and sends it to upload unless that is NULL. */
static bool stream(loader *load, size_t index, bh_upload *upload) {
    af_reader *reader = load->file.reader;
    bh_result *sent[2] = {0};
    af_error error;
    bool readable = af_select(reader, index, &error), accepted = true;
    uint64_t left = af_entry(reader, index)->bytes;
    for (int half = 0; left > 0 && readable && !interrupted; half = !half) {
        uint8_t *piece = load->pieces + half * PIECE_SIZE;
        const size_t size = left < PIECE_SIZE ? left : PIECE_SIZE;
        if (!(accepted = finish(load, &sent[half])))
            break;
        readable = af_read(reader, piece, size, &error);
        if (readable && upload != NULL)
            bh_send_piece(upload, piece, size, &sent[half]);
        left -= size;
        show_progress(load, size);
    }
    accepted = accepted && readable && finish(load, &sent[0]) && finish(load, &sent[1]);
    bh_result_free(sent[0]);
    bh_result_free(sent[1]);
    if (!readable || interrupted)
        clear_progress(load);
    if (!readable && !interrupted)
        report_file(load->file.path, &error);
    return accepted && !interrupted;
}

static bool store(loader *load, size_t index, const char *name) {
    const af_array *array = af_entry(load->file.reader, index);
    int64_t shape[AF_MAX_RANK];
    for (int d = 0; d < array->rank; d++)
        shape[d] = array->shape[array->fortran ? array->rank - 1 - d : d];

    bh_upload *upload;
    bh_query *query;
    bh_result *result = NULL;
    bh_upload_new(load->conn, (bh_dtype)array->dtype, array->rank, shape, &upload);
    bh_query_new(array->fortran ? "name = x.T" : "name = x", &query);
    bh_bind_stored(query, "name", name);
    bh_bind_upload(query, "x", must(upload));
    bool stored = stream(load, index, upload);
    if (stored) {
        bh_send(load->conn, query, &result);
        must(result);
        stored = finish(load, &result);
    }
    bh_query_free(query);
    bh_upload_free(upload);
    if (stored) {
        char text[SHAPE_TEXT_SIZE];
        clear_progress(load);
        put_text(stdout, name);
        printf("  %s  %s\n", bh_dtype_name((bh_dtype)array->dtype),
               shape_text(text, array->rank, array->shape));
    }
    return stored;
}

/* The caller frees it. */
static char *choose_name(const array_file *file, size_t index, const char *as) {
    const char *own = af_entry(file->reader, index)->name;
    char *name;
    if (as != NULL && af_count(file->reader) > 1)
        return must(asprintf(&name, "%s.%s", as, own) >= 0 ? name : NULL);
    if (as != NULL || own != NULL)
        return must(strdup(as != NULL ? as : own));
    name = must(strdup(basename(file->path)));
    char *dot = strrchr(name, '.');
    if (dot != NULL && dot != name && strcasecmp(dot, ".npy") == 0)
        *dot = '\0';
    return name;
}

static bool load_arrays(loader *load, const char *as) {
    const char *path = load->file.path;
    const size_t count = af_count(load->file.reader);
    if (count == 0)
        return report("ValueError", "%s: the file has no arrays", path);
    const bool is_stream = strcmp(path, "-") == 0 || lseek(load->file.fd, 0, SEEK_CUR) < 0;
    if (is_stream && as == NULL && af_entry(load->file.reader, 0)->name == NULL)
        return report("ValueError", "%s: an array from a stream needs a name: use --as", path);

    start_progress(load, "checking");
    for (size_t i = 0; i < count && count > 1 && af_has_checksums(load->file.reader); i++)
        if (!stream(load, i, NULL))
            return false;
    start_progress(load, "loading");
    for (size_t i = 0; i < count; i++) {
        char *name = choose_name(&load->file, i, as);
        const bool stored = store(load, i, name);
        if (!stored && count > 1)
            report("bulkhead", "stopped at '%s', having stored %zu of %zu arrays", name, i, count);
        free(name);
        if (!stored)
            return false;
    }
    return true;
}

bool command_load(const invocation *call) {
    loader load = {.terminal = isatty(STDERR_FILENO)};
    bh_buffer *buffer;
    if (call->as != NULL && call->count > 1)
        return report("ValueError", "--as names the arrays of one file, and %d were given",
                      call->count);
    if ((load.conn = connection()) == NULL)
        return false;
    if (bh_buffer_new(load.conn, 2 * PIECE_SIZE, &buffer) != BH_OK)
        return report_errno("a shared buffer");
    load.pieces = bh_buffer_data(buffer);
    bool loaded = true;
    for (int i = 0; i < call->count && loaded; i++) {
        if (!(loaded = file_open(&load.file, call->words[i])))
            break;
        loaded = load_arrays(&load, call->as);
        file_close(&load.file);
    }
    bh_buffer_free(buffer);
    return loaded;
}
