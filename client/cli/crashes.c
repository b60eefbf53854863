/* bulkhead crashes and replay. A report is named by its id, which the daemon looks up, or by its
 * path, which needs no daemon. */
#include "client/cli/cli.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "formats/report.h"

static json_object *ask_for_crashes(const char *id) {
    bh_result *result;
    if (connection() == NULL)
        return NULL;
    bh_send_crashes(connection(), id, &result);
    return answer_of(result);
}

static json_object *find_report(const char *word) {
    af_error error;
    if (report_is_id(word) && access(word, F_OK) != 0)
        return ask_for_crashes(word);
    json_object *found = report_open(word, &error);
    if (found == NULL)
        report_file(word, &error);
    return found;
}

static void print_report(json_object *crash) {
    char *text = must(strdup(report_text(crash, "text")));
    json_object_object_del(crash, "text");
    json_object_object_del(crash, "meanings");
    print_object(crash, 0);
    if (text[0] != '\0')
        putchar('\n');
    put_lines(stdout, text);
    free(text);
}

bool command_crashes(const invocation *call) {
    json_object *answer = call->count > 0 ? find_report(call->words[0]) : ask_for_crashes(NULL);
    if (answer == NULL)
        return false;
    json_object *list = json_object_object_get(answer, "reports");
    if (call->json)
        print_json(call->count > 0 ? answer : list);
    else if (call->count > 0)
        print_report(answer);
    else if (json_object_is_type(list, json_type_array) && json_object_array_length(list) > 0)
        print_table(list, 0);
    json_object_put(answer);
    return true;
}

/* This process becomes the worker, so a debugger that started it goes on to watch that. */
static bool become_worker(const char *path, const char *device) {
    const bool on_cpu = strcmp(device, "cpu") == 0, numbered = strncmp(device, "cuda:", 5) == 0;
    const char *ordinal = numbered ? device + 5 : "0";
    char program[PATH_MAX];
    if ((!on_cpu && !numbered && strcmp(device, "cuda") != 0) || ordinal[0] == '\0' ||
        ordinal[strspn(ordinal, "0123456789")] != '\0')
        return report("ValueError", "the device is cpu, cuda or cuda:N, not '%s'", device);
    if (!find_program(program, on_cpu ? "bulkhead-worker-cpu" : "bulkhead-worker-cuda"))
        return false;
    execl(program, program, "--replay", path, ordinal, NULL);
    return report_errno(program);
}

bool command_replay(const invocation *call) {
    json_object *crash = find_report(call->words[0]);
    if (crash != NULL)
        become_worker(report_text(crash, "path"),
                      call->device != NULL ? call->device : report_text(crash, "device"));
    json_object_put(crash);
    return false;
}
