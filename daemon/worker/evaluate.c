/* Runs a query: binds its variables to mappings, and is the evaluator's engine.
 *
 * New arrays are private until the whole query has succeeded, and so need no journal. The worker
 * changes no name: it reports what each must mean, and the supervisor publishes them together. */
#include "daemon/common/parses.h"
#include "daemon/worker/worker.h"

/* The owner of every bq_array that the evaluator is given. */
typedef struct operand {
    bq_array array;
    mapping *memory;     /* NULL if it is empty or in the payload. */
    const uint8_t *host; /* An argument, as this thread addresses it. */
    int variable;        /* Which held it at the start, or -1 if it is new. */
    bool kept;
    indexed_keys keys; /* If it is a stored array that is not empty. Otherwise its order is NULL. */
    struct operand *next;
} operand;

typedef struct {
    job *work;
    const query_order *order;
    size_t bound_count; /* Of the variables. */
    operand *created;
    mapping *output;
    int64_t output_used; /* The end of the last result there, from the start of the buffer. */
    int64_t payload_size;
    uint32_t handle_count;
    int result_count;
    int other_calls, maps; /* Made by the evaluator, of which the first map is in the tables. */
    /* Too large to clear for each request, so each entry is set before it is read. */
    struct tables {
        operand operands[BQ_MAX_NAMES];
        bq_variable variables[BQ_MAX_NAMES], *meanings[BQ_MAX_NAMES];
        bq_index indexes[BQ_MAX_NAMES]; /* For a quick job. */
        placed_array results[BQ_MAX_RESULTS];
        name_change changes[BQ_MAX_NAMES];
        changed_array changed[BQ_MAX_NAMES];
        bq_outcome outcome;
        plan_key key;
        bk_map map;
        bk_program program;
    } * tables;
} evaluation;

static bq_status status_of(bool ok) {
    return ok ? BQ_OK : BQ_ENGINE_ERROR;
}

static bq_status run(void *context, const bk_task *task) {
    job *work = ((evaluation *)context)->work;
    if (!job_wanted(work))
        return BQ_ENGINE_ERROR;
    const bool shared = task->kind == BK_BEST_ROWS && work->order->shared_room > 0;
    return status_of(shared ? shared_scan_join(work, task) : job_start(work, task));
}

static bq_status note_and_run(void *context, const bk_task *task) {
    evaluation *state = context;
    if (task->kind != BK_MAP) {
        state->other_calls++;
    } else if (state->maps++ == 0) {
        state->tables->map = task->map;
        state->tables->program = *task->map.program;
        state->tables->map.program = &state->tables->program;
    }
    return run(context, task);
}

static bq_status await_tasks(void *context, bool *bad_index) {
    job *work = ((evaluation *)context)->work;
    const bool ok = job_wait(work);
    *bad_index = work->bad_index;
    work->bad_index = false;
    return status_of(ok);
}

static bq_status scratch(void *context, int64_t size, void **out) {
    job *work = ((evaluation *)context)->work;
    ((evaluation *)context)->other_calls++;
    return status_of(job_check(work, bk_scratch(work->lane->device, size, out)));
}

static void scratch_free(void *context, void *memory) {
    bk_scratch_free(((evaluation *)context)->work->lane->device, memory);
}

static bq_status create(void *context, const bq_array *like, bq_array **out) {
    evaluation *state = context;
    const int64_t size = layout_size(like);
    mapping *memory = NULL;
    if (size > 0 && (memory = mapping_for_array(state->work, size)) == NULL)
        return BQ_ENGINE_ERROR;
    operand *made = must_allocate(sizeof *made);
    *made = (operand){.array = *like, .memory = memory, .variable = -1};
    made->array.data = memory != NULL ? memory->device.writable : NULL;
    made->array.owner = made;
    LL_PREPEND(state->created, made);
    *out = &made->array;
    return BQ_OK;
}

static bool place_in_output(evaluation *state, bq_array *array, placed_array *result) {
    const int64_t offset = round_up(state->output_used, RESULT_ALIGNMENT);
    const int64_t room = state->order->output.offset + state->order->output_size - offset;
    if (state->output == NULL || layout_size(array) > room)
        return false;
    result->place = PLACED_IN_OUTPUT;
    result->at = (uint64_t)offset;
    state->output_used = offset + layout_size(array);
    array->data = (char *)state->output->device.writable + offset;
    return true;
}

static bool place_in_payload(evaluation *state, bq_array *array, placed_array *result) {
    array->data = job_place_in_payload(state->work, result, &state->payload_size);
    return array->data != NULL;
}

static bool place_in_handle(evaluation *state, bq_array *array, placed_array *result) {
    bq_array *made;
    if (runs_in_company(state->work) || state->handle_count++ == state->order->max_handles)
        return job_fail(state->work, CODE(LIMIT),
                        "the result needs a handle, and there are too many handles or arrays");
    if (create(state, array, &made) != BQ_OK)
        return false;
    operand *held = made->owner;
    held->kept = true;
    result->place = PLACED_IN_MEMORY;
    result->at = held->memory != NULL ? held->memory->id : 0;
    array->data = made->data;
    return true;
}

static bq_status place_result(void *context, bq_array *array) {
    evaluation *state = context;
    placed_array *result = &state->tables->results[state->result_count++];
    *result = (placed_array){*array, .place = PLACED_NOWHERE};
    array->data = NULL;
    return status_of(layout_size(array) == 0 || place_in_output(state, array, result) ||
                     place_in_payload(state, array, result) ||
                     place_in_handle(state, array, result));
}

static bq_status before_write(void *context, const bq_array *array, const bk_region *region,
                              bk_undo *later) {
    const operand *target = array->owner;
    return status_of(target->variable < 0 || target->memory == NULL ||
                     journal_save(((evaluation *)context)->work, target->memory, region, later));
}

static bq_status commit(void *context, const bq_array *array, const bk_region *region) {
    const operand *target = array->owner;
    return status_of(journal_commit(((evaluation *)context)->work, target->memory, region));
}

static bq_status resize(void *context, bq_array *array, const bq_array *like, bool *done) {
    job *work = ((evaluation *)context)->work;
    mapping *memory = ((operand *)array->owner)->memory;
    const int64_t size = layout_size(like);
    *done = size >= layout_size(array) || !growth_prefers_copy(work, memory, size);
    if (!*done)
        return BQ_OK;
    if (!growth_reserve(work, memory, size))
        return BQ_ENGINE_ERROR;
    array->rank = like->rank;
    memcpy(array->shape, like->shape, sizeof array->shape);
    array->data = memory->device.writable;
    return BQ_OK;
}

static bq_status find_index(void *context, const bq_array *keys, bq_index *out) {
    return status_of(
        index_get(((evaluation *)context)->work, &((operand *)keys->owner)->keys, out));
}

static const void *pin(void *context, const void *bytes, int64_t size) {
    lane *on = ((evaluation *)context)->work->lane;
    const int64_t at = round_up(on->lists_used, 16);
    if (size > on->lists.size - at)
        return NULL;
    memcpy(on->lists.host + at, bytes, (size_t)size);
    on->lists_used = at + size;
    return on->lists.address + at;
}

static const bq_engine plain_engine = {run,    await_tasks,  scratch,      scratch_free,
                                       create, place_result, before_write, commit,
                                       resize, find_index,   pin};

static bool peek(void *context, const bq_array *argument, int64_t offset, void *out, size_t size) {
    ((evaluation *)context)->other_calls++;
    memcpy(out, ((const operand *)argument->owner)->host + offset, size);
    return true;
}

static bool bind(evaluation *state, int index) {
    const variable_order *wire = state->order->variables[index];
    bq_variable *variable = &state->tables->variables[index];
    operand *bound = &state->tables->operands[index];
    *variable = (bq_variable){.kind = wire->kind,
                              .stored_name = wire->stored_name,
                              .is_scalar = wire->is_scalar,
                              .from_list = wire->from_list};
    bound->keys.order = NULL;
    state->tables->indexes[index] = (bq_index){0};
    if (wire->kind == BQ_NUMBER)
        variable->number = wire->number;
    if (!wire->has_array)
        return true;

    *bound = (operand){.array = wire->layout, .variable = index};
    bound->array.owner = bound;
    variable->array = &bound->array;
    if (wire->place.memory == 0) {
        bound->array.data = state->work->lane->in.address + wire->place.offset;
        bound->host = state->work->lane->in.host + wire->place.offset;
        return true;
    }
    if ((bound->memory = mapping_find_variable(state->work, wire)) == NULL)
        return false;
    const bk_mapping *device = &bound->memory->device;
    bound->array.data =
        (char *)(wire->writable ? device->writable : device->readable) + wire->place.offset;
    if (bound->memory->host != NULL)
        bound->host = (const uint8_t *)bound->memory->host + wire->place.offset;
    if (wire->kind == BQ_STORED) {
        index_open(&bound->keys, wire, &bound->array, bound->memory);
        state->tables->indexes[index] = index_at_hand(&bound->keys);
    }
    return true;
}

static bq_status plan_and_run(evaluation *state, const bq_engine *engine) {
    const query_order *order = state->order;
    bq_outcome *outcome = &state->tables->outcome;
    bq_variable **meanings = state->tables->meanings;
    for (size_t i = 0; i < order->meaning_count; i++)
        meanings[i] = &state->tables->variables[order->meanings[i]];
    parse *parsed = parse_get(order->text, order->text_size, &outcome->error);
    if (parsed == NULL)
        return outcome->error.status;
    const bq_request request = {.query = parsed->query,
                                .variables = meanings,
                                .bounds = order->bounds,
                                .engine = engine,
                                .peek = peek,
                                .context = state,
                                .mailbox = (bk_cell *)state->work->lane->mailbox.host,
                                .repeat_room = order->repeat_room,
                                .leave_running = runs_in_company(state->work),
                                .exact_regions = state->work->order->logged};
    const bq_status status = bq_evaluate(&request, outcome);
    parse_drop(parsed);
    return status;
}

static bq_status run_quickly(evaluation *state) {
    struct tables *t = state->tables;
    plan *kept = plan_find(state->order, t->variables, t->indexes, &t->key);
    if (kept != NULL) {
        memcpy(t->outcome.structure, "a", sizeof "a");
        return plan_run(kept, t->variables, t->indexes, &plain_engine, state);
    }
    bq_engine engine = plain_engine;
    engine.run = note_and_run;
    const bq_status status = plan_and_run(state, &engine);
    if (status == BQ_OK && state->maps == 1 && state->other_calls == 0 &&
        strcmp(t->outcome.structure, "a") == 0)
        plan_keep(&t->key, t->variables, t->indexes, state->order->variable_count,
                  &t->outcome.results[0], &t->map);
    return status;
}

static bool run_query(evaluation *state) {
    const query_order *order = state->order;
    job *work = state->work;
    for (; state->bound_count < order->variable_count; state->bound_count++)
        if (!bind(state, (int)state->bound_count))
            return false;
    if (order->output.memory != 0) {
        if ((state->output = mapping_find(work, order->output.memory)) == NULL)
            return false;
        state->output_used = order->output.offset;
    }
    memcpy(work->lane->in.host, work->frame->payload, work->frame->payload_size);
    mappings_budget(work);
    const bq_status status =
        work->order->quick ? run_quickly(state) : plan_and_run(state, &plain_engine);
    if (status != BQ_OK) /* A failure that the engine has noted comes first. */
        job_fail(work, (error_code)status, "%s", state->tables->outcome.error.message);
    return work->code == 0;
}

/* The next stored array, from *at on, that the job may have written. Or NULL. */
static operand *next_writable(const evaluation *state, size_t *at) {
    while (*at < state->bound_count) {
        operand *each = &state->tables->operands[(*at)++];
        if (each->keys.order != NULL && each->keys.order->writable)
            return each;
    }
    return NULL;
}

static bool update_indexes(evaluation *state) {
    operand *each;
    for (size_t at = 0; (each = next_writable(state, &at)) != NULL;)
        if (!index_follow(state->work, &each->keys))
            return false;
    return true;
}

/* Only an array that is to have a name keeps what it has grown by. */
static void settle_stored_arrays(evaluation *state, bool ok) {
    operand *each;
    for (size_t at = 0; (each = next_writable(state, &at)) != NULL;) {
        const bool kept = ok && each->kept;
        growth_finish(state->work, each->memory, each->keys.order->extension_count,
                      kept ? layout_size(&each->array) : 0);
        if (ok)
            index_offer(state->work, &each->keys);
    }
}

static bool is_resized(const operand *held) {
    if (held == NULL || held->keys.order == NULL)
        return false;
    const bq_array *now = &held->array, *before = &held->keys.order->layout;
    return now->rank != before->rank ||
           memcmp(now->shape, before->shape, now->rank * sizeof *now->shape) != 0;
}

/* Returns false if the variable's name means what it did. */
static bool describe_change(evaluation *state, int index, name_change *change) {
    const bq_variable *variable = &state->tables->variables[index];
    operand *held = variable->array != NULL ? variable->array->owner : NULL;
    if (variable->kind != BQ_STORED || !state->order->variables[index]->writable ||
        (held != NULL && held->variable == index && !is_resized(held)))
        return false;
    *change = (name_change){CHANGE_DELETED, .variable = (uint32_t)index};
    if (is_resized(held)) {
        held->kept = true;
        change->kind = CHANGE_RESIZED;
        change->source = (uint32_t)held->variable;
        change->created.layout = held->array;
    } else if (held != NULL && held->variable >= 0) {
        change->kind = CHANGE_MOVED;
        change->source = (uint32_t)held->variable;
    } else if (held != NULL) {
        held->kept = true;
        change->kind = CHANGE_CREATED;
        change->created = (placed_array){held->array, PLACED_IN_MEMORY,
                                         held->memory != NULL ? held->memory->id : 0};
    }
    return true;
}

static bool capture_named_arrays(evaluation *state, job_done *done) {
    variable_order *const *given = state->order->variables;
    size_t count = 0;
    for (uint32_t i = 0; i < state->order->variable_count; i++) {
        const bq_variable *variable = &state->tables->variables[i];
        const operand *held = variable->array != NULL ? variable->array->owner : NULL;
        if (variable->kind != BQ_STORED || !given[i]->writable || held == NULL ||
            held->memory == NULL)
            continue;
        const bool is_new = held->variable < 0 || given[held->variable]->kind != BQ_STORED;
        const int64_t old_size = is_new ? 0 : layout_size(&given[held->variable]->layout);
        state->tables->changed[count++] =
            (changed_array){held->memory, layout_size(&held->array), old_size, i, is_new};
    }
    if (capture_changes(state->work, state->tables->changed, count, done, &state->payload_size))
        return true;
    if (state->work->committed) /* Want of memory would pass for a write that never began. */
        state->work->code = CODE(FAULTED);
    return false;
}

static void report_success(evaluation *state, job_done done) {
    done.structure = state->tables->outcome.structure;
    done.result_count = (size_t)state->result_count;
    done.results = state->tables->results;
    done.changes = state->tables->changes;
    for (size_t i = 0; i < state->order->variable_count; i++)
        done.change_count += describe_change(state, (int)i, &done.changes[done.change_count]);
    for (operand *made = state->created; made != NULL; made = made->next)
        if (made->kept && made->memory != NULL)
            mapping_announce(state->work, made->memory);
    settle_stored_arrays(state, true);
    job_finish(state->work, &done, (size_t)state->payload_size);
    if (done.change_count > 0 || state->work->order->logged)
        journal_await_acceptance(state->work);
}

void evaluate(job *work) {
    static struct tables *tables[JOB_SLOTS];
    if (tables[work->slot] == NULL)
        tables[work->slot] = must_allocate(sizeof **tables);
    const bool journalled = !runs_in_company(work);
    if (journalled)
        work->lane->lists_used = 0;
    evaluation state = {.work = work, .order = work->order->query, .tables = tables[work->slot]};
    job_done done = {0};
    bool ok = run_query(&state) && update_indexes(&state);
    if (ok && work->order->logged)
        ok = capture_named_arrays(&state, &done);
    if (!ok && journalled) {
        journal_roll_back(work);
        settle_stored_arrays(&state, false);
    }
    if (ok)
        report_success(&state, done);
    else
        job_finish(work, NULL, 0);
    if (journalled)
        journal_release(work);
    while (state.created != NULL) {
        operand *made = state.created;
        state.created = made->next;
        if (made->memory != NULL && !(ok && made->kept))
            mapping_discard(made->memory);
        free(made);
    }
}
