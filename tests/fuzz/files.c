/* Feeds the array file readers. Any array that they accept must also survive the .npy writer. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "formats/formats.h"

enum { MOST_BYTES = 1 << 16, MOST_ARRAYS = 16 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition) {
    if (!condition)
        abort();
}

static void round_trip(const af_array *array, const uint8_t *bytes) {
    static uint8_t again[MOST_BYTES];
    af_error error;
    const int fd = memfd_create("written", 0);
    require(af_write_npy(fd, array, bytes, &error) && lseek(fd, 0, SEEK_SET) == 0);
    af_reader *reader = af_open(fd, &error);
    require(reader != NULL && af_count(reader) == 1);
    const af_array *copy = af_entry(reader, 0);
    require(copy->dtype == array->dtype && copy->rank == array->rank &&
            copy->fortran == array->fortran && copy->bytes == array->bytes &&
            memcmp(copy->shape, array->shape, array->rank * sizeof(int64_t)) == 0);
    require(af_select(reader, 0, &error) && af_read(reader, again, copy->bytes, &error));
    require(memcmp(again, bytes, copy->bytes) == 0);
    af_close(reader);
    close(fd);
}

static void read_arrays(int fd) {
    static uint8_t bytes[MOST_BYTES];
    af_error error = {0};
    af_reader *reader = af_open(fd, &error);
    bool valid = reader != NULL;
    for (size_t i = 0; valid && i < af_count(reader) && i < MOST_ARRAYS; i++) {
        const af_array *array = af_entry(reader, i);
        const size_t size = array->bytes < MOST_BYTES ? array->bytes : MOST_BYTES;
        valid = af_select(reader, i, &error) && af_read(reader, bytes, size, &error);
        if (valid && size == array->bytes)
            round_trip(array, bytes);
    }
    require(valid || (error.kind != 0 && error.message[0] != '\0'));
    af_close(reader);
    close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const int file = memfd_create("input", 0);
    require(pwrite(file, data, size, 0) == (ssize_t)size);
    read_arrays(file);

    int ends[2];
    if (size <= 4096) { /* No more than any pipe holds. */
        require(pipe(ends) == 0 && write(ends[1], data, size) == (ssize_t)size);
        close(ends[1]);
        read_arrays(ends[0]);
    }
    return 0;
}
