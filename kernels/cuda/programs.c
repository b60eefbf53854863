/* Lays out the tasks that carry a program on the grid, for either tier. */
#include "kernels/cuda/tiers.h"

enum {
    ENOUGH_CHUNKS = 2048,
    MOST_TOTALS = 1 << 22,
    BLOCK_BYTES = 512 << 10, /* They take a block about 100 us, for which urgent work may wait. */
    LONG_SEGMENT = 4096,     /* A shorter axis is left to whichever threads its segments fall to. */
};

typedef struct {
    const void *function;
    int lanes, unroll; /* Of this function. */
    int signed_lanes;  /* Of the signature. Both tiers fold in the order that these imply. */
} kernel;

/* Completes a job that has its program, and finds what runs it. work is 0 if every point is
 * evaluated, or else about how many are. */
static bk_status prepare(bk_device *device, const bk_task *task, bool across, int64_t work,
                         gpu_job *job, kernel *out) {
    const bk_program *program = &job->program;
    job->signals = &device->page->signals;
    job->points = bk_points(program->shape, 0, program->rank);
    for (int axis = 1; axis < program->rank; axis++)
        job->axes[axis - 1] = gpu_divisor_of(program->shape[axis]);
    gpu_signature signature;
    gpu_sign(task, program, across, &signature);
    const void *generated = NULL;
    const bk_status status =
        gpu_find_kernel(device, &signature, work > 0 ? work : job->points, &generated);
    *out = generated != NULL
               ? (kernel){generated, signature.lanes, signature.unroll, signature.lanes}
               : (kernel){gpu_interpreter(task->kind), 1, 1, signature.lanes};
    return status;
}

static bk_status launch_points(bk_device *device, kernel k, int64_t points, const gpu_job *job) {
    return gpu_launch(device, k.function, bk_divide_up(points, k.lanes * k.unroll * GPU_BLOCK),
                      job);
}

static bk_status launch_map(bk_device *device, gpu_job *job) {
    bk_tile(&job->program, &job->map.output);
    kernel k;
    const bk_status status =
        prepare(device, &(bk_task){.kind = BK_MAP, .map = job->map}, false, 0, job, &k);
    return status != BK_OK ? status : launch_points(device, k, job->points, job);
}

bk_status gpu_map(bk_device *device, const bk_map *map) {
    gpu_job job = {.map = *map, .program = *map->program};
    bk_status status = BK_OK;
    for (int axis; status == BK_OK && (axis = bk_untiled_axis(&job.program)) >= 0;) {
        gpu_job edge = job;
        bk_cut_edge(&job.program, &edge.program, &edge.map.output, axis);
        status = launch_map(device, &edge);
    }
    return status != BK_OK ? status : launch_map(device, &job);
}

bk_status gpu_pack(bk_device *device, const bk_pack *pack) {
    gpu_job job = {.program = *pack->program};
    kernel k;
    bk_status status = prepare(device, &(bk_task){.kind = BK_PACK}, false, 0, &job, &k);
    job.selection = gpu_selection_at(pack->selection, job.points);
    if (status == BK_OK)
        status = launch_points(device, k, job.selection.groups * 1024, &job);
    return status != BK_OK ? status : gpu_count_selection(device, &job.selection);
}

/* One launch, where a fold would take two: a pack that has no selection to write. */
static bk_status check_indices(bk_device *device, const bk_program *program) {
    gpu_job job = {.selection = {0}, .program = *program};
    kernel k;
    const bk_status status = prepare(device, &(bk_task){.kind = BK_PACK}, false, 0, &job, &k);
    return status != BK_OK ? status : launch_points(device, k, job.points, &job);
}

/* How many threads share each of `units` folds of `turns` runs: as many as have work, but fewer if
 * the card is full anyway, since merging their totals takes time. Across outputs, a warp's worth
 * of neighbours must be left in the block. */
static int choose_team_bits(const gpu_fold *fold, int64_t lanes, int64_t units, int64_t turns) {
    const int64_t neighbours = fold->across ? bk_min(32, (int64_t)fold->width.value / lanes) : 1;
    const int64_t most = bk_max(GPU_BLOCK / neighbours, bk_min(GPU_BLOCK, GPU_FULL / 16 / units));
    const int64_t worthwhile = fold->across ? 32 : 8;
    int bits = gpu_bit_length(most / 2);
    for (; bits > 0; bits--)
        if (turns >> bits >= (units << bits > GPU_FULL ? worthwhile : 1))
            return bits;
    return 0;
}

/* The length of a chunk, or 0 if one pass will do. There must be enough to fill the card, and for
 * blocks to yield it often. */
static int64_t choose_chunk(const gpu_job *job, int64_t lanes, int64_t units) {
    const gpu_fold *fold = &job->fold;
    if (fold->task.begin != NULL) /* About the root of the length: ends and chunks are both few. */
        return fold->length > LONG_SEGMENT && !fold->task.short_segments
                   ? bk_max(256, ((int64_t)1 << gpu_bit_length(fold->length) / 2) / 2)
                   : 0;
    const int bits = choose_team_bits(fold, lanes, GPU_FULL, fold->length / fold->run);
    const int64_t batch = (int64_t)fold->run << bits;
    const int64_t to_fill = bk_min(ENOUGH_CHUNKS, 4 * GPU_FULL / (units << bits));
    const int64_t outputs = bk_min(units, GPU_BLOCK >> bits) * lanes; /* Of one block. */
    const int64_t cost = outputs * bk_axis_cost(&job->program, job->program.rank - 1);
    const int64_t to_yield =
        bk_min(fold->length * cost / BLOCK_BYTES, MOST_TOTALS / (units * lanes));
    const int64_t chunks = bk_min(bk_max(to_fill, to_yield), fold->length / (16 * batch));
    return chunks > 1 ? bk_divide_up(fold->length, chunks * batch) * batch : 0;
}

static bk_status launch_pass(bk_device *device, kernel k, gpu_job *job, int64_t results,
                             int64_t turns) {
    gpu_fold *fold = &job->fold;
    const int lanes = fold->across ? k.signed_lanes : 1;
    fold->results = results;
    fold->team_bits = choose_team_bits(fold, lanes, results / lanes, turns);
    if (fold->task.begin != NULL && !fold->across) /* Some segments may be far above the mean. */
        fold->team_bits = (int)bk_max(fold->team_bits, 2);
    return gpu_launch(
        device, k.function,
        bk_divide_up(results / (fold->across ? k.lanes : 1), GPU_BLOCK >> fold->team_bits), job);
}

bk_status gpu_reduce(bk_device *device, const bk_reduce *reduce) {
    if (reduce->only_checks)
        return check_indices(device, reduce->program);
    const int64_t *shape = reduce->program->shape;
    const int rank = reduce->program->rank;
    const bool ragged = reduce->begin != NULL, across = bk_reduce_across(reduce);
    const int64_t outputs = bk_points(shape, 0, reduce->kept);
    const int64_t length = bk_points(shape, reduce->kept, rank);
    const int64_t segments = ragged ? reduce->segments : 1, per_segment = outputs / segments;
    gpu_job job = {.program = *reduce->program,
                   .fold = {.task = *reduce,
                            .length = length,
                            .width = gpu_divisor_of(across ? shape[reduce->kept - 1] : 1),
                            .segments = gpu_divisor_of(segments),
                            .segment_stride = gpu_divisor_of(ragged ? reduce->segment_stride : 1),
                            .per_segment = gpu_divisor_of(per_segment),
                            .across = across}};
    gpu_fold *fold = &job.fold;
    if (across)
        bk_move_axis(&job.program, reduce->kept - 1, rank - 1);
    kernel k;
    bk_status status = prepare(device, &(bk_task){.kind = BK_REDUCE, .reduce = *reduce}, across,
                               per_segment * length, &job, &k);
    if (status != BK_OK)
        return status;
    fold->run = across ? 1 : k.signed_lanes;
    const int lanes = across ? k.signed_lanes : 1;
    const int64_t chunk = choose_chunk(&job, lanes, outputs / lanes);
    int64_t turns = length / segments / fold->run;

    void *scratch = NULL;
    if (chunk > 0) {
        const int64_t chunks = bk_divide_up(length, chunk), totals = chunks * per_segment;
        status = bk_scratch(device, totals * (int64_t)sizeof(bk_cell) + chunks * 8, &scratch);
        if (status != BK_OK)
            return status;
        fold->chunk = gpu_divisor_of(chunk);
        fold->totals = scratch;
        if (ragged) {
            fold->owners = (uint64_t *)(fold->totals + totals);
            status = gpu_claim_chunks(device, fold);
        }
        fold->first_pass = true;
        if (status == BK_OK)
            status = launch_pass(device, k, &job, totals, chunk / fold->run);
        fold->first_pass = false;
        turns = ragged ? bk_min(turns, chunk + turns / chunk) : chunks;
    }
    if (status == BK_OK)
        status = launch_pass(device, k, &job, outputs, turns);
    bk_scratch_free(device, scratch);
    return status;
}
