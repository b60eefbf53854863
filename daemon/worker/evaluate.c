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
    struct operand *next;
} operand;

typedef struct {
    job *work;
    const Worker__Evaluate *order;
    operand *created;
    mapping *output;
    uint64_t output_used; /* The end of the last result there, from the start of the buffer. */
    int64_t payload_size;
    uint32_t handle_count;
    int result_count;
    /* Too large to clear for each request, so each entry is set before it is read. */
    struct tables {
        operand operands[BQ_MAX_NAMES];
        bq_variable variables[BQ_MAX_NAMES];
        bq_array layouts[BQ_MAX_RESULTS];
        Bulkhead__Array results[BQ_MAX_RESULTS];
        Bulkhead__Range ranges[BQ_MAX_RESULTS];
        bq_outcome outcome;
    } * tables;
} evaluation;

static bq_status status_of(bool ok) {
    return ok ? BQ_OK : BQ_ENGINE_ERROR;
}

static bq_status run(void *context, const bk_task *task) {
    job *work = ((evaluation *)context)->work;
    return status_of(job_wanted(work) && job_start(work, task));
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
    return status_of(job_check(work, bk_scratch(work->lane->device, size, out)));
}

static void scratch_free(void *context, void *memory) {
    bk_scratch_free(((evaluation *)context)->work->lane->device, memory);
}

static bq_status create(void *context, const bq_array *like, bq_array **out) {
    evaluation *state = context;
    const int64_t size = layout_size(like);
    mapping *memory = NULL;
    if (size > 0 && (memory = mapping_create(state->work, size, false)) == NULL)
        return BQ_ENGINE_ERROR;
    operand *made = must_allocate(sizeof *made);
    *made = (operand){.array = *like, .memory = memory, .variable = -1};
    made->array.data = memory != NULL ? memory->device.writable : NULL;
    made->array.owner = made;
    LL_PREPEND(state->created, made);
    *out = &made->array;
    return BQ_OK;
}

static bool place_in_output(evaluation *state, bq_array *array, Bulkhead__Array *result) {
    const Bulkhead__Range *output = state->order->output;
    const uint64_t size = (uint64_t)layout_size(array);
    const uint64_t offset = (uint64_t)round_up((int64_t)state->output_used, RESULT_ALIGNMENT);
    if (state->output == NULL || offset + size > output->offset + output->size)
        return false;
    result->place_case = BULKHEAD__ARRAY__PLACE_SHARED;
    result->shared = &state->tables->ranges[state->result_count - 1];
    *result->shared = *output;
    result->shared->offset = offset;
    result->shared->size = size;
    state->output_used = offset + size;
    array->data = (char *)state->output->device.writable + offset;
    return true;
}

static bool place_in_payload(evaluation *state, bq_array *array, Bulkhead__Array *result) {
    const int64_t offset = round_up(state->payload_size, RESULT_ALIGNMENT);
    if (layout_size(array) > FRAME_MAX_PAYLOAD - offset)
        return false;
    /* The gap would otherwise show an earlier request's result. */
    memset(state->work->lane->out.host + state->payload_size, 0,
           (size_t)(offset - state->payload_size));
    result->place_case = BULKHEAD__ARRAY__PLACE_PAYLOAD_OFFSET;
    result->payload_offset = (uint64_t)offset;
    state->payload_size = offset + layout_size(array);
    array->data = state->work->lane->out.address + offset;
    return true;
}

static bool place_in_handle(evaluation *state, bq_array *array, Bulkhead__Array *result) {
    bq_array *made;
    if (state->work->order->quick || state->handle_count++ == state->order->max_handles)
        return job_fail(state->work, CODE(LIMIT),
                        "the result needs a handle, and there are too many handles or arrays");
    if (create(state, array, &made) != BQ_OK)
        return false;
    operand *held = made->owner;
    held->kept = true;
    result->place_case = BULKHEAD__ARRAY__PLACE_HANDLE;
    result->handle = held->memory != NULL ? held->memory->id : 0;
    array->data = made->data;
    return true;
}

static bq_status place_result(void *context, bq_array *array) {
    evaluation *state = context;
    bq_array *layout = &state->tables->layouts[state->result_count];
    Bulkhead__Array *result = &state->tables->results[state->result_count++];
    *layout = *array;
    *result = wire_array(layout);
    array->data = NULL;
    return status_of(layout_size(array) == 0 || place_in_output(state, array, result) ||
                     place_in_payload(state, array, result) ||
                     place_in_handle(state, array, result));
}

static bq_status before_write(void *context, const bq_array *array, const bk_region *region) {
    const operand *target = array->owner;
    return status_of(target->variable < 0 || target->memory == NULL ||
                     journal_save(((evaluation *)context)->work, target->memory, region));
}

static bq_status commit(void *context) {
    return status_of(journal_commit(((evaluation *)context)->work));
}

static bool peek(void *context, const bq_array *argument, int64_t offset, void *out, size_t size) {
    (void)context;
    memcpy(out, ((const operand *)argument->owner)->host + offset, size);
    return true;
}

static bool bind(evaluation *state, int index) {
    const Worker__Variable *wire = state->order->variables[index];
    bq_variable *variable = &state->tables->variables[index];
    operand *bound = &state->tables->operands[index];
    *variable = (bq_variable){
        .kind = wire->kind, .stored_name = wire->stored_name, .is_scalar = wire->is_scalar};
    if (wire->number.len == sizeof variable->number)
        memcpy(&variable->number, wire->number.data, sizeof variable->number);
    if (!wire->has_array)
        return true;

    *bound = (operand){.array = {.dtype = wire->dtype, .rank = (int)wire->n_shape, .owner = bound},
                       .variable = index};
    for (size_t d = 0; d < wire->n_shape; d++)
        bound->array.shape[d] = wire->shape[d];
    variable->array = &bound->array;
    if (wire->memory == 0) {
        bound->array.data = state->work->lane->in.address + wire->offset;
        bound->host = state->work->lane->in.host + wire->offset;
        return true;
    }
    if ((bound->memory = mapping_find(state->work, wire->memory)) == NULL)
        return false;
    const bk_mapping *device = &bound->memory->device;
    bound->array.data =
        (char *)(wire->writable ? device->writable : device->readable) + wire->offset;
    if (bound->memory->host != NULL)
        bound->host = (const uint8_t *)bound->memory->host + wire->offset;
    return true;
}

static bool run_query(evaluation *state) {
    static const bq_engine engine = {run,    await_tasks,  scratch,      scratch_free,
                                     create, place_result, before_write, commit};
    const Worker__Evaluate *order = state->order;
    job *work = state->work;
    bq_outcome *outcome = &state->tables->outcome;
    bq_variable *meanings[BQ_MAX_NAMES];
    for (size_t i = 0; i < order->n_variables; i++)
        if (!bind(state, (int)i))
            return false;
    for (size_t i = 0; i < order->n_meanings; i++)
        meanings[i] = &state->tables->variables[order->meanings[i]];
    if (order->output != NULL) {
        if ((state->output = mapping_find(work, order->output_memory)) == NULL)
            return false;
        state->output_used = order->output->offset;
    }
    memcpy(state->work->lane->in.host, work->frame->payload, work->frame->payload_size);
    mappings_budget(work);

    parse *parsed = parse_get(order->text.data, order->text.len, &outcome->error);
    bq_status status = outcome->error.status;
    if (parsed != NULL) {
        const bq_request request = {.query = parsed->query,
                                    .variables = meanings,
                                    .bounds = order->bounds,
                                    .engine = &engine,
                                    .peek = peek,
                                    .context = state,
                                    .mailbox = (bk_cell *)work->lane->mailbox.host,
                                    .repeat_room = order->repeat_room,
                                    .leave_running = work->order->quick};
        status = bq_evaluate(&request, outcome);
        parse_drop(parsed);
    }
    if (status != BQ_OK) /* A failure that the engine has noted comes first. */
        job_fail(work, (error_code)status, "%s", outcome->error.message);
    return work->code == 0;
}

/* Returns false if the variable's name means what it did. */
static bool describe_change(evaluation *state, int index, Worker__Change *change,
                            Bulkhead__Array *created) {
    const bq_variable *variable = &state->tables->variables[index];
    operand *held = variable->array != NULL ? variable->array->owner : NULL;
    if (variable->kind != BQ_STORED || !state->order->variables[index]->writable ||
        (held != NULL && held->variable == index))
        return false;
    worker__change__init(change);
    change->variable = (uint32_t)index;
    if (held != NULL && held->variable >= 0) {
        change->array_case = WORKER__CHANGE__ARRAY_SOURCE;
        change->source = (uint32_t)held->variable;
    } else if (held != NULL) {
        held->kept = true;
        *created = wire_array(&held->array);
        created->place_case = BULKHEAD__ARRAY__PLACE_HANDLE;
        created->handle = held->memory != NULL ? held->memory->id : 0;
        change->array_case = WORKER__CHANGE__ARRAY_CREATED;
        change->created = created;
    }
    return true;
}

static void report_success(evaluation *state) {
    Worker__Change changes[BQ_MAX_NAMES], *change_list[BQ_MAX_NAMES];
    Bulkhead__Array created[BQ_MAX_NAMES], *result_list[BQ_MAX_RESULTS];
    Bulkhead__Result result = BULKHEAD__RESULT__INIT;
    Worker__Done done = WORKER__DONE__INIT;
    for (size_t i = 0; i < state->order->n_variables; i++)
        if (describe_change(state, (int)i, &changes[i], &created[i]))
            change_list[done.n_changes++] = &changes[i];
    for (int i = 0; i < state->result_count; i++)
        result_list[result.n_arrays++] = &state->tables->results[i];
    for (operand *made = state->created; made != NULL; made = made->next)
        if (made->kept && made->memory != NULL)
            mapping_announce(state->work, made->memory, false);
    result.arrays = result_list;
    result.structure = state->tables->outcome.structure;
    done.result = &result;
    done.changes = change_list;
    job_finish(state->work, &done, (size_t)state->payload_size);
    if (done.n_changes > 0)
        journal_await_acceptance(state->work);
}

void evaluate(job *work) {
    static struct tables tables[2]; /* A quick job can run in the middle of an ordinary one. */
    const bool quick = work->order->quick;
    evaluation state = {.work = work, .order = work->order->evaluate, .tables = &tables[quick]};
    const bool ok = run_query(&state);
    if (!ok && !quick)
        journal_roll_back(work);
    if (ok)
        report_success(&state);
    else
        job_finish(work, NULL, 0);
    if (!quick)
        journal_release();
    while (state.created != NULL) {
        operand *made = state.created;
        state.created = made->next;
        if (made->memory != NULL && !(ok && made->kept))
            mapping_detach(made->memory->id);
        free(made);
    }
}
