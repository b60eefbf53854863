#include "daemon/common/parses.h"

static parse *by_text, *by_age;
static size_t total_size;

void parse_drop(parse *parsed) {
    if (parsed != NULL && --parsed->references == 0) {
        bq_query_free(parsed->query);
        free(parsed);
    }
}

static void make_room(size_t size) {
    while (by_age != NULL && by_text != NULL && total_size + size > PARSES_MAX_SIZE) {
        parse *oldest = by_age;
        HASH_DEL(by_text, oldest);
        DL_DELETE(by_age, oldest);
        total_size -= oldest->size;
        parse_drop(oldest);
    }
}

parse *parse_get(const void *text, size_t size, bq_error *error) {
    parse *found;
    if (size == 0)
        text = "";
    HASH_FIND(hh, by_text, text, size, found);
    if (found != NULL) {
        DL_DELETE(by_age, found);
    } else {
        bq_query *query = bq_parse(text, size, error);
        if (query == NULL)
            return NULL;
        found = must_allocate(sizeof *found + size);
        found->query = query;
        found->names = bq_query_names(query, &found->name_count);
        for (int i = 0; i < found->name_count; i++)
            found->writes |= found->names[i].written;
        found->references = 1; /* The cache's. */
        found->size = sizeof *found + size + bq_query_size(query);
        memcpy(found->text, text, size);
        make_room(found->size);
        total_size += found->size;
        HASH_ADD_KEYPTR(hh, by_text, found->text, size, found);
    }
    DL_APPEND(by_age, found);
    found->references++;
    return found;
}
