/* bulkhead checkpoint. */
#include "client/cli/cli.h"

static uint64_t count_at(json_object *report, const char *key) {
    return json_object_get_uint64(json_object_object_get(report, key));
}

static void print_checkpoint(json_object *report) {
    const char *path = json_object_get_string(json_object_object_get(report, "path"));
    const unsigned long long arrays = count_at(report, "arrays"),
                             written = count_at(report, "written");
    char size[SIZE_TEXT_SIZE];
    size_text(size, count_at(report, "bytes"));
    printf("Saved %llu array%s in ", arrays, arrays == 1 ? "" : "s");
    put_text(stdout, path != NULL ? path : "the state directory");
    printf(": %llu had changed, which took %s.\n", written, size);
}

bool command_checkpoint(const invocation *call) {
    json_object *report = ask(bh_send_checkpoint);
    if (report == NULL)
        return false;
    (call->json ? print_json : print_checkpoint)(report);
    json_object_put(report);
    return true;
}
