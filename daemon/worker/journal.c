/* The undo journal.
 *
 * Before a task changes elements of an array, their old values are copied to memory that the
 * supervisor holds, and a record of them is counted on the page. A write takes effect only when the
 * supervisor accepts its Done. Until then this worker, or the next, can put everything back. A
 * large assignment that a second run would simply finish is committed instead, and saves nothing.
 *
 * A record costs what the write touches: its rows and their offsets, or the one dense extent that
 * covers them if that is smaller. A large scatter fills its own record, a tile at a time. Undoing
 * needs no memory, so it cannot fail for want of it. */
#include "daemon/worker/worker.h"

enum { STANDING_SIZE = 2 << 20, ALIGNMENT = 256 };

static mapping *standing; /* Small writes use this piece, and allocate nothing. */
static mapping *extra;    /* The pieces that the current job has taken, latest first. */
static mapping *idle;     /* Left by an earlier job: making a piece costs more than filling it. */
static bool reused; /* The current job has taken that one, which may be larger than it needs. */
static mapping *current;
static int64_t used; /* Of current. */
static journal_record committed_write;

void journal_open(void) {
    job work = {.order = &(job_order){.ceiling = INT64_MAX / 2}, .lane = &self.main};
    current = standing = mapping_create(&work, STANDING_SIZE, true);
    if (standing == NULL)
        exit_fenced(work.message);
    mapping_announce(NULL, standing);
    mappings_exempt(standing);
}

static void free_piece(const mapping *piece) {
    send_report(&(worker_report){REPORT_RELEASED, .released = piece->id}, NULL, 0, -1);
    mapping_detach(piece->id);
}

bool journal_shrink(void) {
    const bool had = idle != NULL;
    if (had)
        free_piece(idle);
    idle = NULL;
    return had || reused;
}

/* Arrays cannot take the reserve, so a piece that fits there is in no other worker's way. */
void journal_release(const job *work) {
    while (extra != NULL) {
        mapping *piece = extra;
        extra = extra->next;
        if (idle == NULL && work->code == 0 && piece->size <= work->order->reserve)
            idle = piece;
        else
            free_piece(piece);
    }
    current = standing;
    used = 0;
    reused = false;
}

int64_t journal_row_elements(const journal_record *record) {
    int64_t count = 1;
    for (int d = 0; d < record->rank; d++)
        count *= record->shape[d];
    return count;
}

/* Describes the region in its fewest axes, or as a dense extent if that takes less room. */
static journal_record describe(const mapping *array, const bk_region *region) {
    const int size = bk_dtype_size(region->base.dtype);
    if (size == 0)
        abort();
    journal_record record = {
        .array = array->id,
        .element_size = size,
        .origin = ((char *)region->base.data - (char *)array->device.writable) / size,
        .rows = region->offsets != NULL ? region->rows : 0,
    };
    int64_t first = record.origin + (record.rows > 0 ? region->lowest : 0);
    int64_t last = record.origin + (record.rows > 0 ? region->highest : 0);
    for (int d = 0; d < region->rank; d++) {
        const int64_t length = region->shape[d], stride = region->base.stride[d];
        if (length == 1 || stride == 0)
            continue;
        *(stride < 0 ? &first : &last) += (length - 1) * stride;
        if (record.rank > 0 && record.stride[record.rank - 1] == length * stride)
            record.shape[record.rank - 1] *= length;
        else
            record.shape[record.rank++] = length;
        record.stride[record.rank - 1] = stride;
    }
    first = first > 0 ? first : 0;
    last = last < array->device.size / size ? last : array->device.size / size - 1;

    const __int128 row_size = (__int128)journal_row_elements(&record) * size;
    const __int128 sparse = record.rows > 0 ? record.rows * (row_size + 8) : row_size;
    if ((last - first + 1) * size > sparse && record.rank < BK_MAX_RANK)
        return record;
    return (journal_record){.array = array->id,
                            .element_size = size,
                            .origin = first,
                            .rank = 1,
                            .shape = {last - first + 1},
                            .stride = {1}};
}

static bool is_dense(const journal_record *record) {
    return record->rows == 0 && record->rank == 1 && record->stride[0] == 1;
}

/* A program over a record's elements that has no steps yet, and these operands. */
enum { LIVE, SAVED, OFFSETS };

static bk_program lay_out(const journal_record *record, void *live, const void *offsets,
                          void *values) {
    static const bk_dtype moved_as[] = {
        [1] = BK_UINT8, [2] = BK_UINT16, [4] = BK_UINT32, [8] = BK_UINT64, [16] = BK_COMPLEX128};
    const bk_dtype dtype = moved_as[record->element_size];
    /* One row has no axis of its own, unless it has no other. */
    const int lead = record->rows > 1 || record->rank == 0;
    bk_program program = {.rank = lead + record->rank,
                          .operand_count = 2 + (record->rows > 0),
                          .shape = {record->rows > 0 ? record->rows : 1},
                          .operands = {{live, .dtype = dtype},
                                       {values, .dtype = dtype},
                                       {(void *)offsets, BK_INT64, {lead}}}};
    int64_t dense = 1;
    for (int d = record->rank - 1; d >= 0; d--) {
        program.shape[lead + d] = record->shape[d];
        program.operands[LIVE].stride[lead + d] = record->stride[d];
        program.operands[SAVED].stride[lead + d] = dense;
        dense *= record->shape[d];
    }
    if (lead)
        program.operands[SAVED].stride[0] = dense;
    return program;
}

static uint8_t add_step(bk_program *program, bk_step step, uint8_t a, uint8_t b) {
    step.a = a;
    step.b = b;
    step.c = BK_NONE;
    program->steps[program->step_count] = step;
    return (uint8_t)(program->value = program->step_count++);
}

static uint8_t add_load(bk_program *program, uint8_t operand, uint8_t offset) {
    const bk_class type = bk_dtype_class(program->operands[operand].dtype);
    return add_step(program, (bk_step){BK_LOAD, type, .operand = operand}, offset, BK_NONE);
}

/* An offset that addresses nothing unless it lies within the array. */
static uint8_t add_bound(bk_program *program, const journal_record *record, const mapping *array,
                         uint8_t offset) {
    const int64_t length = array->device.size / record->element_size;
    const bk_step within = {BK_INDEX, BK_CLASS_I, .bounds = BK_SKIP, .length = length, .stride = 1};
    return add_step(program, within, offset, BK_NONE);
}

bool journal_gather(job *work, const journal_record *record, const mapping *array,
                    const void *offsets, void *values) {
    char *live = (char *)array->device.writable + record->origin * record->element_size;
    if (is_dense(record))
        return job_copy(work, values, live, record->shape[0] * record->element_size);
    bk_program program = lay_out(record, live, offsets, values);
    uint8_t at = record->rows > 0 ? add_load(&program, OFFSETS, BK_NONE) : BK_NONE;
    /* Offsets from the array's start are never negative, so they can be bounded. A back end then
     * takes whole rows for a lookup, which shares its launch with small copies. */
    if (record->rows > 0 && record->origin == 0)
        at = add_bound(&program, record, array, at);
    add_load(&program, LIVE, at);
    return job_start(work, &(bk_task){BK_MAP, .map = {&program, program.operands[SAVED], BK_NONE}});
}

/* The record's job may have written to extensions that died with its worker. Nothing is put there.
 */
static bool restore(job *work, const journal_record *record, const mapping *array, char *piece) {
    const int size = record->element_size;
    const int64_t room = array->device.size / size - record->origin;
    char *values = piece + record->values_at;
    if (is_dense(record))
        return room <= 0 ||
               job_copy(work, (char *)array->device.writable + record->origin * size, values,
                        (record->shape[0] < room ? record->shape[0] : room) * size);

    bk_program program = lay_out(record, NULL, piece + record->offsets_at, values);
    const bk_step add = {BK_APPLY, BK_CLASS_I, .op = BK_ADD_I};
    const bk_step position = {BK_POSITION, BK_CLASS_I, .operand = LIVE};
    const bk_step origin = {BK_CONSTANT, BK_CLASS_I, .constant.I = record->origin};
    uint8_t at = add_step(&program, position, BK_NONE, BK_NONE);
    at = add_step(&program, add, at, add_step(&program, origin, BK_NONE, BK_NONE));
    if (record->rows > 0)
        at = add_step(&program, add, at, add_load(&program, OFFSETS, BK_NONE));
    at = add_bound(&program, record, array, at);
    add_load(&program, SAVED, BK_NONE);
    const bk_operand output = {array->device.writable, .dtype = program.operands[SAVED].dtype};
    return job_start(work, &(bk_task){BK_MAP, .map = {&program, output, at}});
}

static bool make_room(job *work, int64_t size) {
    if (current->size - used >= size)
        return true;
    if (idle != NULL && idle->size < size)
        journal_shrink();
    mapping *piece = idle;
    reused |= idle != NULL;
    idle = NULL;
    if (piece == NULL) {
        piece = mapping_create(work, size > STANDING_SIZE ? size : STANDING_SIZE, true);
        if (piece == NULL)
            return false;
        mapping_announce(NULL, piece);
    }
    LL_PREPEND(extra, piece);
    current = piece;
    used = 0;
    return true;
}

/* Nothing may change until what would settle it outlives the supervisor. */
static bool await_keeping(job *work) {
    while (self.page->kept < current->id) {
        if (!job_wanted(work))
            return false;
        await_supervisor(work);
    }
    return true;
}

void journal_await_acceptance(const job *work) {
    const bool wrote = work->committed || page_record_count(self.page) > 0;
    while (wrote && self.page->accepted < work->order->sequence)
        await_supervisor(work);
}

const journal_record *journal_written(const job *work, size_t *count) {
    *count = work->committed ? 1 : page_record_count(self.page);
    return work->committed ? &committed_write : self.page->records;
}

/* Gives a record its place in the current piece. */
static bool place(job *work, journal_record *record) {
    if (page_record_count(self.page) == JOURNAL_MAX_RECORDS)
        return job_fail(work, CODE(LIMIT), "the request has more than %d writes",
                        JOURNAL_MAX_RECORDS);
    const int64_t offsets_size = round_up(record->rows * (int64_t)sizeof(int64_t), ALIGNMENT);
    const int64_t elements = (record->rows > 0 ? record->rows : 1) * journal_row_elements(record);
    const int64_t size = offsets_size + round_up(elements * record->element_size, ALIGNMENT);
    if (!make_room(work, size))
        return false;
    record->piece = current->id;
    record->piece_size = current->size;
    record->offsets_at = used;
    record->values_at = used + offsets_size;
    used += size;
    return true;
}

static bool count_record(job *work, const journal_record *record) {
    if (!job_wait(work) || !await_keeping(work))
        return false;
    self.page->records[page_record_count(self.page)] = *record;
    self.page->position++;
    return true;
}

static bool save_now(job *work, const mapping *array, journal_record record,
                     const int64_t *offsets) {
    if (!place(work, &record))
        return false;
    char *piece = current->device.writable;
    if (record.rows > 0 &&
        !job_copy(work, piece + record.offsets_at, offsets, record.rows * (int64_t)sizeof *offsets))
        return false;
    return journal_gather(work, &record, array, offsets, piece + record.values_at) &&
           count_record(work, &record);
}

/* The tiles of a dense line are the rows of a record. Each is missing until the task saves it. */
static bool save_later(job *work, const mapping *array, journal_record line, bk_undo *later) {
    journal_record tiles = line;
    tiles.rows = line.shape[0] / BK_UNDO_TILE;
    tiles.shape[0] = BK_UNDO_TILE;
    line.origin += tiles.rows * BK_UNDO_TILE;
    line.shape[0] %= BK_UNDO_TILE;
    if ((line.shape[0] > 0 && !save_now(work, array, line, NULL)) || !place(work, &tiles))
        return false;
    char *piece = current->device.writable;
    *later = (bk_undo){piece + tiles.values_at, (int64_t *)(piece + tiles.offsets_at), tiles.rows};
    bk_program missing = {.rank = 1, .shape = {tiles.rows}};
    add_step(&missing, (bk_step){BK_CONSTANT, BK_CLASS_I, .constant.I = BK_MISSING}, BK_NONE,
             BK_NONE);
    const bk_map clear = {&missing, {later->offsets, BK_INT64, {1}}, BK_NONE};
    return job_start(work, &(bk_task){BK_MAP, .map = clear}) && count_record(work, &tiles);
}

bool journal_save(job *work, const mapping *array, const bk_region *region, bk_undo *later) {
    bool empty = region->offsets != NULL && region->rows == 0;
    for (int d = 0; d < region->rank; d++)
        empty |= region->shape[d] == 0;
    if (empty)
        return true;
    const journal_record record = describe(array, region);
    if (journal_row_elements(&record) <= 0)
        return true; /* Every row is missing. */
    return later != NULL ? save_later(work, array, record, later)
                         : save_now(work, array, record, region->offsets);
}

bool journal_commit(job *work, const mapping *array, const bk_region *region) {
    if (work->order->logged) {
        committed_write = describe(array, region);
        if (!capture_reserve(work, &committed_write))
            return false;
    }
    const bool outlives = self.page->accepted != PAGE_SETTLED;
    if (!job_wanted(work) || !await_keeping(work) || (outlives && !redo_record_save(work)))
        return false;
    self.page->position |= JOURNAL_COMMITTED;
    return work->committed = true;
}

bool journal_undo(job *work, const void *records, size_t count) {
    bool ok = true;
    while (ok && count-- > 0) {
        journal_record record;
        memcpy(&record, (const char *)records + count * sizeof record, sizeof record);
        const mapping *array = mapping_find(work, record.array);
        const mapping *piece = mapping_find(work, record.piece);
        ok =
            array != NULL && piece != NULL && restore(work, &record, array, piece->device.writable);
    }
    return job_wait(work) && ok;
}

void journal_roll_back(const job *work) {
    job undoing = {.order = work->order, .lane = &self.main};
    /* Want of memory is found before any store. Anything else may have cut the write short. */
    if (work->committed && work->code != CODE(MEMORY))
        exit_unfenced("cannot finish a write", work->message);
    if (!journal_undo(&undoing, self.page->records, page_record_count(self.page)))
        exit_unfenced("cannot undo a write", undoing.message); /* The next worker tries again. */
    self.page->position = work->order->sequence << JOURNAL_COUNT_BITS;
}
