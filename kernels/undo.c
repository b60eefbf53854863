#include "kernels/support.h"

bk_status bk_save_tiles(bk_device *device, const bk_scatter *scatter) {
    const bk_undo *undo = &scatter->undo;
    const bk_operand *base = &scatter->target.base;
    if (undo->tiles == 0)
        return BK_OK;
    const bk_copy copy = {undo->values, base->data,
                          undo->tiles * BK_UNDO_TILE * bk_dtype_size(base->dtype)};
    const bk_program starts = {.rank = 1,
                               .shape = {undo->tiles},
                               .step_count = 1,
                               .steps = {{.kind = BK_POSITION}},
                               .operand_count = 1,
                               .operands = {{.stride = {BK_UNDO_TILE}}}};
    const bk_map mark = {&starts, {undo->offsets, BK_INT64, {1}}, BK_NONE};
    const bk_status status = bk_run(device, &(bk_task){BK_COPY, .copy = copy});
    return status != BK_OK ? status : bk_run(device, &(bk_task){BK_MAP, .map = mark});
}
